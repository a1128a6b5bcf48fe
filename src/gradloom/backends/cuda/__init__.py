"""The CUDA back end: kernels generated as PTX, products in cuBLAS, and CuPy for memory and launches.

Only `device` calls CuPy. Code can be generated without it, and so without a GPU.
"""
