"""Reading data from files, splitting it, and cutting it into batches; and tables as a network's inputs."""

from gradloom.core.namespaces import showing
from gradloom.data.arrays import read_arrays
from gradloom.data.batching import Batches, split
from gradloom.data.columns import read_table_like, table_encoding, table_inputs, table_targets
from gradloom.data.encoding import Encoding
from gradloom.data.images import Images, read_images
from gradloom.data.pipeline import Pipeline
from gradloom.data.prefetching import prefetch
from gradloom.data.rows import Rows
from gradloom.data.tables import Table, read_table

__all__ = [
    "Batches",
    "Encoding",
    "Images",
    "Pipeline",
    "Rows",
    "Table",
    "prefetch",
    "read_arrays",
    "read_images",
    "read_table",
    "read_table_like",
    "split",
    "table_encoding",
    "table_inputs",
    "table_targets",
]
__dir__ = showing(__all__)
