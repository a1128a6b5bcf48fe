import numpy as np

from benchmarks.workloads import normal

VERSION = np.__version__


def reduce():
    x = normal(2048, 1024)
    return lambda: x.sum(0)


def matmul():
    a, b = normal(1024, 1024), normal(1024, 1024, seed=1)
    return lambda: a @ b
