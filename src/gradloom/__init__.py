"""Deep learning that compiles a whole training step to native code, with no compiler to install."""

# fmt: off
# isort: skip_file
from math import e, inf, nan, pi
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from gradloom import datasets, debug, fft, linalg, models, nn, ops, optim, random, sequence, sparse, special
from gradloom.backends.cpu import get_num_threads, set_num_threads
from gradloom.core import tree
from gradloom.core.narrow import autocast
from gradloom.core.errors import TracingError, missing_in as _missing_in
from gradloom.core.tensor import Tensor
from gradloom.formats.weights import load, save
from gradloom.ir.primitive import mark_built_ins as _mark_built_ins
from gradloom.ir.types import (
    bfloat16, bool_ as bool, complex64, complex128, float16, float32, float64, int8, int16, int32, int64,
    set_default_dtype, uint8, uint16, uint32, uint64,
)
from gradloom.ops.arithmetic import (
    abs, add, ceil, clip, copysign, divide, floor, floor_divide, maximum, minimum, multiply, nan_to_num,
    negative, nextafter, positive, pow, reciprocal, remainder, round, sign, signbit, square, subtract, trunc,
)
from gradloom.ops.callback import pure_callback
from gradloom.ops.complex_parts import conj, imag, real
from gradloom.ops.products import matmul
from gradloom.ops.creation import (
    arange, asarray, astype, copy, empty, empty_like, eye, from_dlpack, full, full_like, linspace, meshgrid,
    ones, ones_like, stop_gradient, zeros, zeros_like,
)
from gradloom.ops.cumulative import cumprod, cumsum, cumulative_prod, cumulative_sum, diff
from gradloom.ops.dtypes import (
    Inspection as __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type,
)
from gradloom.ops.elementary import (
    acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, erf, erfc, erfinv, exp, expm1, hypot, log, log10,
    log1p, log2, logaddexp, rsqrt, sigmoid, sin, sinh, sqrt, tan, tanh,
)
from gradloom.ops.elementwise import where
from gradloom.ops.gather import scatter_add, take, take_along_axis
from gradloom.ops.logic import (
    bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, equal,
    greater, greater_equal, isclose, isfinite, isinf, isnan, less, less_equal, logical_and, logical_not,
    logical_or, logical_xor, not_equal,
)
from gradloom.ops.manipulation import (
    broadcast_arrays, broadcast_shapes, broadcast_to, concat, expand_dims, flip, matrix_transpose, moveaxis,
    permute_dims, ravel, reshape, split, squeeze, stack, swapaxes, unstack,
)
from gradloom.ops.patterns import diag, diagonal, pad, roll, tile, tril, triu
from gradloom.ops.products import dot, einsum, gemm, outer, tensordot, vecdot
from gradloom.ops.reduction import (
    all, any, argmax, argmin, count_nonzero, logsumexp, max, mean, min, prod, std, sum, var,
)
from gradloom.ops.scatter import scatter_reduce
from gradloom.ops.selection import nonzero, repeat, unique_all, unique_counts, unique_inverse, unique_values
from gradloom.ops.sorting import argsort, searchsorted, sort, topk
from gradloom.ops.statistics import histc, median, quantile
from gradloom.random import seed
from gradloom.transforms.check import check_gradients
from gradloom.transforms.checkpoint import checkpoint
from gradloom.transforms.control import cond, scan, switch, while_loop
from gradloom.transforms.custom import custom_vjp
from gradloom.transforms.custom_tangents import custom_jvp
from gradloom.transforms.grad import grad, jvp, value_and_grad, vjp
from gradloom.transforms.jacobians import hessian, jacobian
from gradloom.transforms.jit import RecompileWarning, explain, jit
from gradloom.transforms.vmap import vmap
from gradloom.version import __version__

_mark_built_ins()

__array_api_version__ = "2024.12"
newaxis = None

# Imported when first used, so that `import gradloom` is quick and needs no extra.
_PACKAGES = ("data", "distributed", "onnx", "samediff", "spatial")
_LAZY = {
    "from_jax": "jaxpr",
    "from_torch": "aten",
    "profile": "transforms.jit.profile",
    **dict.fromkeys(("Graph", "trace"), "graphs"),
    **dict.fromkeys(("Callback", "Checkpoint", "EarlyStopping", "History", "Run"), "training"),
    **dict.fromkeys(("accuracy", "evaluate", "fit", "predict"), "training"),
}

if TYPE_CHECKING:
    from gradloom import data, distributed, onnx as onnx, samediff as samediff, spatial
    from gradloom.aten import from_torch
    from gradloom.graphs import Graph, trace
    from gradloom.jaxpr import from_jax
    from gradloom.training import (
        Callback, Checkpoint, EarlyStopping, History, Run, accuracy, evaluate, fit, predict,
    )
    from gradloom.transforms.jit.profile import profile
else:  # type checkers should still catch a wrong name

    def __getattr__(name):
        if name in _PACKAGES:
            return _import_module(f"{__name__}.{name}")
        if name in _LAZY:
            return getattr(_import_module(f"{__name__}.{_LAZY[name]}"), name)
        return _missing_in(__name__)(name)

    def __dir__():
        return list(__all__)

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "Graph",
    "History",
    "RecompileWarning",
    "Run",
    "Tensor",
    "TracingError",
    "__array_api_version__",
    "__array_namespace_info__",
    "__version__",
    "abs",
    "accuracy",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "autocast",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "check_gradients",
    "checkpoint",
    "clip",
    "complex64",
    "complex128",
    "concat",
    "cond",
    "conj",
    "copy",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "custom_jvp",
    "custom_vjp",
    "data",
    "datasets",
    "debug",
    "diag",
    "diagonal",
    "diff",
    "distributed",
    "divide",
    "dot",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "erfc",
    "erfinv",
    "evaluate",
    "exp",
    "expand_dims",
    "explain",
    "expm1",
    "eye",
    "fft",
    "finfo",
    "fit",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "from_jax",
    "from_torch",
    "full",
    "full_like",
    "gemm",
    "get_num_threads",
    "grad",
    "greater",
    "greater_equal",
    "hessian",
    "histc",
    "hypot",
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isclose",
    "isdtype",
    "isfinite",
    "isinf",
    "isnan",
    "jacobian",
    "jit",
    "jvp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "min",
    "minimum",
    "models",
    "moveaxis",
    "multiply",
    "nan",
    "nan_to_num",
    "negative",
    "newaxis",
    "nextafter",
    "nn",
    "nonzero",
    "not_equal",
    "ones",
    "ones_like",
    "ops",
    "optim",
    "outer",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "predict",
    "prod",
    "profile",
    "pure_callback",
    "quantile",
    "random",
    "ravel",
    "real",
    "reciprocal",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scan",
    "scatter_add",
    "scatter_reduce",
    "searchsorted",
    "seed",
    "sequence",
    "set_default_dtype",
    "set_num_threads",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sort",
    "sparse",
    "spatial",
    "special",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "switch",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "topk",
    "trace",
    "tree",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "value_and_grad",
    "var",
    "vecdot",
    "vjp",
    "vmap",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]
