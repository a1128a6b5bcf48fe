import numpy as np

from benchmarks.workloads import columns_inputs, normal

VERSION = np.__version__


def columns():
    a, b, c = columns_inputs()

    def by_columns():
        for j in range(c.shape[1]):
            c[:, j] += a @ b[:, j].copy()
        return c

    return by_columns


def reduce():
    x = normal(2048, 1024)
    return lambda: x.sum(0)


def matmul(sizes):
    a, b = normal(*sizes[:2]), normal(*sizes[1:], seed=1)
    return lambda: a @ b
