"""The CUDA back end: kernels generated as PTX, products in cuBLAS, and CuPy for memory and launches.

`api` is what the layers below reach through `ir.devices.gpu`. Code can be generated without it, and so
without a GPU.
"""
