"""`gl.data.read_table` beside `pandas.read_csv`, on a million rows with either decimal mark."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

SEPARATORS = {".": ",", ",": ";"}  # by decimal mark
# Arrow reads the first. OpenBLAS has no work here, and its idle threads would spin on a core.
THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
MEASURES = ("wall", "cpu", "peak")


def write(path, rows, mark):
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"x{n}": rng.normal(0, 100, rows).round(4) for n in range(8)})
    table.loc[rng.random(rows) < 0.01, "x0"] = np.nan
    table["count"] = rng.integers(5000, size=rows)
    table["colour"] = rng.choice(["red", "green", "blue"], rows)
    table["label"] = rng.choice(["yes", "no"], rows)
    table.to_csv(path, sep=SEPARATORS[mark], decimal=mark, index=False)


def gradloom_reader(mark):
    """It is told nothing about the file."""
    import gradloom.data.delimited  # and so Arrow, as pandas is imported before its call

    return gradloom.data.read_table


def pandas_reader(mark):
    sys.modules["pyarrow"] = None  # as if it were not installed, which saves pandas memory
    import pandas as pd

    return lambda path: pd.read_csv(path, sep=SEPARATORS[mark], decimal=mark)


READERS = {"Gradloom": gradloom_reader, "pandas": pandas_reader}


def peak_mib():
    status = Path("/proc/self/status")  # its peak starts afresh with the program, and getrusage's does not
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def checksum(column):
    values = np.asarray(column)
    if values.dtype.kind == "O":
        return zlib.crc32("\n".join(values).encode())
    return zlib.crc32(np.nan_to_num(values.astype(float), nan=1e9).round(4).tobytes())


def measure(reader, path, mark):
    """The first call in this process."""
    read = READERS[reader](mark)
    wall, cpu = time.perf_counter(), time.process_time()
    table = read(path)
    found = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "peak": peak_mib()}
    print(json.dumps(found | {"columns": {name: checksum(table[name]) for name in table}}))


def in_new_process(reader, path, mark):
    command = [sys.executable, "-m", "benchmarks.tables", "--measure", reader, str(path), mark]
    return json.loads(subprocess.check_output(command, env=os.environ | THREADS))


def compare(path, mark, rounds):
    runs = [{reader: in_new_process(reader, path, mark) for reader in READERS} for _ in range(rounds)]
    if any(run["Gradloom"]["columns"] != run["pandas"]["columns"] for run in runs):
        sys.exit(f"the readers disagree on the table with the decimal mark {mark!r}")
    ours, theirs = (
        [statistics.median(run[reader][name] for run in runs) for name in MEASURES] for reader in READERS
    )
    for reader, (wall, cpu, peak) in zip(READERS, (ours, theirs), strict=True):
        print(f"| `{mark}` | {reader} | {wall:.2f} s | {cpu:.2f} s | {peak:.0f} MiB |")
    ratios = " | ".join(f"{own / other:.2f}×" for own, other in zip(ours, theirs, strict=True))
    print(f"| `{mark}` | Gradloom over pandas | {ratios} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
        return
    print("| Decimal mark | Reader | Time | CPU time | Peak resident size |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for mark in SEPARATORS:
            write(path, options.rows, mark)
            compare(path, mark, options.rounds)


if __name__ == "__main__":
    main()
