"""A stand-in for CuPy, whose "GPU" is this process. It has only what Gradloom uses, and is as strict.

Its arrays do not mix with NumPy's, convert to them or have a `writeable` flag. Each function names the
parameters of CuPy's own, and `test_cuda_setup.py` checks those names against CuPy.
"""

import operator
from types import SimpleNamespace

import numpy as np

from cupy import cuda
from cupy.cuda import memory

# The NumPy functions that CuPy takes over, with the leading parameters that they have there.
FUNCTIONS = {
    "argsort": ("a", "axis", "kind"),
    "broadcast_arrays": ("args",),
    "broadcast_to": ("array", "shape"),
    "clip": ("a", "a_min", "a_max"),
    "concatenate": ("tup", "axis"),
    "cumprod": ("a", "axis", "dtype"),
    "cumsum": ("a", "axis", "dtype"),
    "empty": ("shape", "dtype", "order"),
    "imag": ("val",),
    "lib.stride_tricks.sliding_window_view": ("x", "window_shape", "axis"),
    "max": ("a", "axis"),
    "min": ("a", "axis"),
    "pad": ("array", "pad_width", "mode", "kwargs"),
    "real": ("val",),
    "searchsorted": ("a", "v", "side"),
    "where": ("condition", "x", "y"),
    "zeros": ("shape", "dtype", "order"),
}
METHODS = ("astype", "copy", "flatten", "prod", "ravel", "reshape", "sum", "transpose")
_OPERATORS = "add sub mul truediv and or xor lshift rshift"


def _inner(x):
    if isinstance(x, np.ndarray) and x.ndim:
        raise TypeError(f"Unsupported type {type(x)}")
    if isinstance(x, list | tuple):
        return type(x)(map(_inner, x))
    return x._held if isinstance(x, ndarray) else x


def _outer(x):
    if isinstance(x, list | tuple):
        return [_outer(item) for item in x]
    made = object.__new__(ndarray)
    made._held = memory.register(np.asarray(x))
    return made


def _run(function, *args, **kwargs):
    with np.errstate(all="ignore"):
        return _outer(function(*_inner(args), **{key: _inner(x) for key, x in kwargs.items()}))


class ndarray:
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        dtype = np.dtype(dtype)
        interface = {"shape": shape, "strides": strides, "typestr": dtype.str, "version": 3}
        self._held = np.asarray(
            SimpleNamespace(__array_interface__={**interface, "data": (memptr.ptr, False)})
        )
        memory.check(*np.lib.array_utils.byte_bounds(self._held))

    shape, strides, dtype, size, ndim, itemsize = (
        property(operator.attrgetter(f"_held.{name}"))
        for name in ("shape", "strides", "dtype", "size", "ndim", "itemsize")
    )
    real, imag = (
        property(
            lambda self, name=name: _outer(getattr(self._held, name)),
            lambda self, value, name=name: setattr(self._held, name, _inner(value)),
        )
        for name in ("real", "imag")
    )
    device = cuda.Device()

    @property
    def data(self):
        return SimpleNamespace(ptr=self._held.ctypes.data if self.size else 0)

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._held.flags.c_contiguous)

    @property
    def __cuda_array_interface__(self):
        return self._held.__array_interface__

    def get(self):
        return np.array(self._held, order="C")

    def tobytes(self):
        return self._held.tobytes()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        assert method == "__call__" and not kwargs
        return _run(ufunc, *inputs)

    def __array_function__(self, func, types, args, kwargs):
        parameters = FUNCTIONS[".".join([*func.__module__.split(".")[1:], func.__name__])]
        assert "kwargs" in parameters or set(kwargs) <= set(parameters)
        assert "args" in parameters or len(args) <= len(parameters)
        if func is np.argsort and self.ndim == 1 and self.dtype.kind == "f":  # CuPy sorts a vector by bits
            args = np.where(np.isnan(self._held) & np.signbit(self._held), -np.inf, self._held), *args[1:]
            return _outer(func(*args, **kwargs))
        return _run(func, *args, **kwargs)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        return self._held.__dlpack__(max_version=(1, 0))

    def __len__(self):
        return len(self._held)

    def __bool__(self):
        return bool(self._held)

    def __int__(self):
        return int(self._held)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        is_view = not any(isinstance(x, ndarray) or x is ... for x in index)
        return _outer(self._held[(*_inner(index), ...) if is_view else _inner(index)])

    def __setitem__(self, index, value):
        target, source = self._held, _inner(value)
        if index is ... and isinstance(value, ndarray):
            assert not np.shares_memory(target, source), "CuPy copies in no order"
        target[_inner(index)] = source

    def __iadd__(self, other):
        self._held += _inner(other)
        return self

    __hash__ = None


def _forward(name):
    setattr(ndarray, name, lambda self, *args, **kwargs: _run(getattr(self._held, name), *args, **kwargs))


for _name in METHODS:
    _forward(_name)
for _name in [
    *_OPERATORS.split(),
    *(f"r{x}" for x in _OPERATORS.split()),
    *["eq", "ne", "lt", "le", "gt", "ge", "neg", "invert"],
]:
    _forward(f"__{_name}__")


def empty(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0x7F  # so that a read of it shows
    return _outer(array)


def zeros(shape, dtype=float):
    return _outer(np.zeros(shape, dtype))


def asarray(a, *, blocking=False):
    assert isinstance(a, np.ndarray) and a.dtype.isnative
    assert blocking, "CuPy would read pinned memory after this has returned"
    return _outer(np.array(a) if a.ndim or a else np.zeros_like(a))  # CuPy fills a 0-d zero with zero bits


def broadcast_to(array, shape):
    return _run(np.broadcast_to, array, shape)


def from_dlpack(array):
    lender = SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=lambda: (1, 0))
    return _outer(np.from_dlpack(lender))
