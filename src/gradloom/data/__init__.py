"""Reading data from files, splitting it, and cutting it into batches."""

from gradloom.data.arrays import read_arrays
from gradloom.data.batching import Batches, split
from gradloom.data.images import Images, read_images
from gradloom.data.prefetching import prefetch
from gradloom.data.rows import Rows
from gradloom.data.tables import Table, read_table

__all__ = [
    "Batches",
    "Images",
    "Rows",
    "Table",
    "prefetch",
    "read_arrays",
    "read_images",
    "read_table",
    "split",
]
