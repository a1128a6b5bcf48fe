"""Every function of the Array API, 2024.12, against array-api-strict; and NumPy's extras against NumPy."""

import inspect
import itertools
import operator
import warnings

import array_api_strict as strict
import numpy as np
import pytest

import gradloom as gl
from harness import assert_close

with warnings.catch_warnings(action="ignore"):
    strict.set_array_api_strict_flags(api_version="2024.12")

DTYPES = list(strict.__array_namespace_info__().dtypes())
LATER_OR_NOT_STANDARD = {"broadcast_shapes", "isin"} | {name for name in strict.__all__ if "strict" in name}
FUNCTIONS = {
    name: inspect.signature(getattr(strict, name))
    for name in strict.__all__
    if inspect.isfunction(getattr(strict, name)) and name not in LATER_OR_NOT_STANDARD
}
ELEMENTWISE = [n for n in FUNCTIONS if "elementwise" in getattr(strict, n).__module__ and n != "clip"]
MODES = ["eager", pytest.param("compiled", marks=pytest.mark.slow)]


def special_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([v for v in (info.min, -7, -1, 0, 1, 2, 5, info.max) if v >= info.min], dtype)
    if dtype.kind == "c":
        parts = (0.0, -0.0, 0.5, -2.5, np.inf, -np.inf, np.nan)
        return np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)
    floats = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, -2.5, 3, 100, 1e-30, np.inf, -np.inf, np.nan]
    return np.array([False, True] if dtype.kind == "b" else floats, dtype)


def as_numpy(result):
    return np.from_dlpack(result) if hasattr(result, "__dlpack__") else result


def agree(call, arrays, mode, same_dtype=True, signed_zeros=False):
    """Whether the standard defines `call(namespace, *arrays)`. Where it does, our result must be its own."""
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = call(strict, *map(strict.asarray, arrays))
    except (TypeError, ValueError, IndexError):
        return False
    run = gl.jit(lambda *x: call(gl, *x)) if mode == "compiled" else lambda *x: call(gl, *x)
    results = run(*map(gl.asarray, arrays))
    assert getattr(results, "_fields", None) == getattr(expected, "_fields", None)
    label = str([f"{array.dtype}{array.shape}" for array in arrays])
    for ours, theirs in zip(*(map(as_numpy, gl.tree.leaves(x)) for x in (results, expected)), strict=True):
        assert (ours.shape, ours.dtype if same_dtype else 0) == (
            theirs.shape,
            theirs.dtype if same_dtype else 0,
        ), label
        if ours.dtype.kind not in "fc":
            np.testing.assert_array_equal(ours, theirs, label)
            continue
        slack = 30 * np.finfo(ours.dtype).eps
        for mine, reference in ((ours.real, theirs.real), (ours.imag, theirs.imag)):
            np.testing.assert_allclose(mine, reference, slack, 0 if signed_zeros else slack, err_msg=label)
            if signed_zeros:
                zero = reference == 0
                np.testing.assert_array_equal(np.signbit(mine[zero]), np.signbit(reference[zero]), label)
    return True


def check_elementwise(name, dtypes, mode):
    arrays = [special_values(dtype) for dtype in dtypes]
    if len(arrays) == 2:
        arrays[0] = arrays[0][:, None]
        if name.endswith(("shift", "pow")) and arrays[1].dtype.kind == "i":
            arrays[1] = arrays[1][arrays[1] >= 0]  # the standard leaves the others undefined
    if name == "reciprocal":  # the standard's special cases are those of divide(1, x), which NumPy's are not
        return agree(lambda xp, x: xp.reciprocal(x) if xp is gl else 1.0 / x, arrays, mode, signed_zeros=True)
    signed = name not in ("maximum", "minimum")  # and which of two zeros is the larger
    if name == "sign" and arrays[0].dtype.kind == "c":
        # The standard asks for 0 + 0j at every zero, where array-api-strict keeps some signs.
        assert str(gl.sign(complex(-0.0, -0.0)).item()) == "0j"
        arrays[0] = arrays[0][arrays[0] != 0]
    return agree(lambda xp, *x: getattr(xp, name)(*x), arrays, mode, signed_zeros=signed)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_functions_on_special_values(name, mode):
    count = len(FUNCTIONS[name].parameters)
    choices = itertools.product(DTYPES, repeat=count) if mode == "eager" else ([d] * count for d in DTYPES)
    assert sum(check_elementwise(name, dtypes, mode) for dtypes in choices)


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_with_python_scalars(dtype):
    names = "add sub mul truediv floordiv mod pow and or xor lshift rshift eq ne lt le gt ge"
    x, compared = np.array([1, 2, 3]).astype(dtype), 0
    for name, scalar in itertools.product(names.split(), (True, 2, 0.5, 1j)):
        if scalar == 1j and name in ("floordiv", "mod", "lt", "le", "gt", "ge"):
            continue  # the standard leaves these undefined, though array-api-strict lets some through
        apply = getattr(operator, f"__{name}__")
        compared += agree(lambda _, x: [apply(x, scalar), apply(scalar, x)], [x], "eager")  # noqa: B023
    assert compared


def along_each_axis(name, axes=(None, 0, -1), **options):
    return lambda xp, x: [
        getattr(xp, name)(x, axis=axis, **options) for axis in axes if x.ndim or axis is None
    ]


def plain(name, *args, **options):
    return lambda xp, x: getattr(xp, name)(x, *args, **options)


def indices(xp, *values):
    return xp.asarray(values, dtype=xp.int64)


# Each is given the namespace and an array.
CALLS = {
    **{
        name: [along_each_axis(name), plain(name, axis=(0, -1), keepdims=True)]
        for name in ("all", "any", "count_nonzero", "max", "min", "mean", "prod", "sum", "std", "var")
    },
    **{name: [along_each_axis(name), plain(name, keepdims=True)] for name in ("argmax", "argmin")},
    **{
        name: [along_each_axis(name, (0, -1), descending=d) for d in (False, True)]
        for name in ("sort", "argsort")
    },
    **{
        name: [plain(name), along_each_axis(name, (0, -1), include_initial=True)]
        for name in ("cumulative_sum", "cumulative_prod")
    },
    **{name: [plain(name)] for name in ("zeros_like", "ones_like", "matrix_transpose", "from_dlpack")},
    **{name: [plain(name), plain(name, k=1), plain(name, k=-2)] for name in ("tril", "triu")},
    "asarray": [lambda xp, x: xp.asarray(x, dtype=xp.complex128, copy=True)],
    "astype": [
        lambda xp, x: xp.astype(x, xp.bool),
        lambda xp, x: xp.astype(x, xp.complex64, device=x.device),
    ],
    "broadcast_arrays": [lambda xp, x: xp.broadcast_arrays(x, xp.ones((2, 1, 1, 1), dtype=xp.int8))],
    "broadcast_to": [lambda xp, x: xp.broadcast_to(x, (2, *x.shape))],
    "clip": [plain("clip"), plain("clip", 1, 2), lambda xp, x: xp.clip(x, max=xp.flip(x))],
    "concat": [lambda xp, x: [xp.concat([x, xp.flip(x)], axis=axis) for axis in (None, 0, -1)]],
    "diff": [plain("diff"), lambda xp, x: xp.diff(x, axis=0, n=2, prepend=x, append=x)],
    "empty_like": [lambda xp, x: xp.zeros_like(xp.empty_like(x))],
    "expand_dims": [plain("expand_dims", axis=0), plain("expand_dims", axis=-1)],
    "flip": [along_each_axis("flip")],
    "full_like": [plain("full_like", 3), lambda xp, x: xp.full_like(x, 2, dtype=xp.int8, device=x.device)],
    "matmul": [lambda xp, x: xp.matmul(x, x.mT), lambda xp, x: xp.matmul(x, x)],
    "meshgrid": [
        lambda xp, x: [xp.meshgrid(x, x[1:], x[2:], indexing=i) for i in ("xy", "ij")] if x.ndim == 1 else []
    ],
    "moveaxis": [plain("moveaxis", 0, -1), plain("moveaxis", (0, 1), (2, 0))],
    "permute_dims": [plain("permute_dims", (2, 0, 1))],
    "repeat": [
        plain("repeat", 2),
        lambda xp, x: xp.repeat(x[None, ...], 3, axis=0),
        lambda xp, x: xp.repeat(x, indices(xp, 0, 2, 1), axis=-1),
    ],
    "reshape": [plain("reshape", (-1, 1), copy=True)],
    "roll": [plain("roll", 4), plain("roll", (1, -5), axis=(0, -1)), plain("roll", 1, axis=(0, 1))],
    "searchsorted": [
        lambda xp, x: xp.searchsorted(xp.sort(xp.reshape(x, (-1,))), x),
        lambda xp, x: xp.searchsorted(x, x, side="right", sorter=xp.argsort(x)),
    ],
    "squeeze": [lambda xp, x: xp.squeeze(x[None, ..., None], axis=(0, -1))],
    "stack": [lambda xp, x: [xp.stack([x, xp.flip(x)], axis=axis) for axis in (0, -1)]],
    "take": [lambda xp, x: xp.take(x, indices(xp, 2, -1, 0, 0), axis=-1)],
    "take_along_axis": [
        lambda xp, x: xp.take_along_axis(x, xp.ones_like(x, dtype=xp.int64)[..., :2], axis=-1)
    ],
    "tensordot": [
        lambda xp, x: [xp.tensordot(x, x, axes=axes) for axes in (0, ((0,), (0,)))],
        lambda xp, x: xp.tensordot(x, x.mT, axes=((1, 2), (2, 1))),
    ],
    "tile": [plain("tile", (2,)), plain("tile", (2, 1, 0, 3)), plain("tile", (3, 2))],
    "unstack": [along_each_axis("unstack", (0, -1))],
    "vecdot": [lambda xp, x: xp.vecdot(x, xp.flip(x)), lambda xp, x: xp.vecdot(x, x[0, ...], axis=-2)],
    "where": [lambda xp, x: xp.where(x == xp.flip(x), x, xp.flip(x)), lambda xp, x: xp.where(x == x, 1, x)],
}
CALLS["var"].append(plain("var", correction=1.5))
CALLS["sum"].append(lambda xp, x: xp.sum(x, dtype=xp.complex128))
DATA_DEPENDENT = {name: [plain(name)] for name in FUNCTIONS if name.startswith(("unique", "nonzero"))}
DATA_DEPENDENT["unique_values"] = [lambda xp, x: xp.sort(xp.real(xp.unique_values(x)))]  # in any order


def samples(dtype, rng, shapes):
    for shape in shapes:
        x = rng.integers(0, 4, shape) + (1j * rng.integers(-1, 2, shape) if "complex" in dtype else 0)
        yield np.array(x * 0.5 - 1 if np.dtype(dtype).kind in "fc" else x).astype(dtype)
    if "float" in dtype:
        yield rng.permuted(np.resize(special_values(dtype)[-6:], (4, 3)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CALLS)
def test_functions_over_dtypes_and_shapes(name, mode, rng):
    eager = mode == "eager"
    shapes = [(), (3,), (0, 3), (2, 4, 3)] if eager else [(3,), (2, 4, 3)]
    arrays = [
        x
        for dtype in (DTYPES if eager else ["float32", "uint8", "complex64"])
        for x in samples(dtype, rng, shapes)
    ]
    for call in CALLS[name]:
        assert sum(agree(call, [x], mode) for x in arrays)


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_functions_whose_shapes_depend_on_the_data(name, rng):
    arrays = [x for dtype in DTYPES for x in samples(dtype, rng, [(), (0,), (2, 4, 3)])]
    assert sum(agree(DATA_DEPENDENT[name][0], [x], "eager") for x in arrays)
    with pytest.raises(gl.TracingError, match="shape depends on the data"):
        gl.jit(getattr(gl, name))(arrays[-1])


CREATION = {
    "arange": [(5,), (9, 2, -3), (1, 2, 0.25), (3, 1)],
    "empty": [((0, 3),)],
    "eye": [(3,), (2, 4), (0,)],
    "full": [((2, 3), 1), (2, True), ((), 2.5), (1, 1j)],
    "linspace": [(0, 1, 7), (2, -3.5, 1), (1, 2, 0), (1j, 2, 3)],
    "ones": [((2, 3),), ((),)],
    "zeros": [((2, 0),), (3,)],
}


@pytest.mark.parametrize("name", CREATION)
def test_creation(name):
    options = {"eye": {"k": 1}, "linspace": {"endpoint": False}}.get(name, {})
    for args, extra in itertools.product(CREATION[name], ({}, options)):
        assert agree(lambda xp: getattr(xp, name)(*args, **extra), [], "eager", same_dtype=False)  # noqa: B023
        default = as_numpy(getattr(strict, name)(*args)).dtype
        assert getattr(gl, name)(*args).dtype == {"f": gl.float32, "c": gl.complex64}.get(
            default.kind, default
        )

    def typed(dtype):
        return lambda xp: getattr(xp, name)(*CREATION[name][0], dtype=getattr(xp, dtype))

    assert sum(agree(typed(dtype), [], "eager") for dtype in DTYPES[1:]) >= 10


DTYPE_FUNCTIONS = {"can_cast", "finfo", "iinfo", "isdtype", "result_type", "__array_namespace_info__"}
KINDS = [
    "bool",
    "signed integer",
    "unsigned integer",
    "integral",
    "real floating",
    "complex floating",
    "numeric",
]


@pytest.mark.parametrize("name", DTYPES)
def test_dtype_functions(name):
    ours, theirs = getattr(gl, name), getattr(strict, name)
    for kind in (*KINDS, tuple(KINDS[::4])):
        assert gl.isdtype(ours, kind) == strict.isdtype(theirs, kind)
    for other in DTYPES:
        try:
            common = strict.result_type(theirs, getattr(strict, other))
        except TypeError:
            continue
        assert getattr(strict, gl.result_type(gl.zeros(1, ours), getattr(gl, other)).name) == common
        assert gl.can_cast(ours, getattr(gl, other)) == strict.can_cast(theirs, getattr(strict, other))
    if name != "bool":
        function = "iinfo" if "int" in name else "finfo"
        info = getattr(gl, function)(ours)._asdict()
        assert info | {"dtype": getattr(strict, info["dtype"].name)} == vars(
            getattr(strict, function)(theirs)
        )
        assert gl.result_type(ours, 1) == ours


def test_inspection():
    ours, theirs, x = gl.__array_namespace_info__(), strict.__array_namespace_info__(), gl.ones((2, 2))
    assert (x.__array_namespace__(api_version="2024.12"), gl.__array_api_version__) == (gl, "2024.12")
    assert ours.capabilities() == theirs.capabilities()
    assert ours.default_device() == x.to_device(x.device, stream=None).device == "cpu"
    assert ours.devices() == ["cpu", "cuda"]  # the stand-in; test_cuda_setup.py has the list without it
    assert ours.default_dtypes().keys() == theirs.default_dtypes().keys()
    assert all(ours.dtypes(kind=kind).keys() == theirs.dtypes(kind=kind).keys() for kind in (None, *KINDS))
    assert complex(gl.asarray(1 + 2j)) == 1 + 2j
    with pytest.raises(ValueError, match="version"):
        x.__array_namespace__(api_version="1999.12")


def test_every_function_is_compared_and_takes_the_standards_keywords():
    assert {*ELEMENTWISE, *CALLS, *DATA_DEPENDENT, *CREATION, *DTYPE_FUNCTIONS} == set(FUNCTIONS)
    for name, signature in FUNCTIONS.items():
        named = {
            key
            for key, p in signature.parameters.items()
            if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)
        }
        assert named <= set(inspect.signature(getattr(gl, name)).parameters), name


def test_an_integer_beyond_the_dtype_compares_as_a_number():
    x = gl.asarray([0, 255], gl.uint8)
    assert [t.tolist() for t in (x > -1, x == 256, gl.greater(10**30, x))] == [
        [True] * 2,
        [False] * 2,
        [True] * 2,
    ]


def test_numpys_extras(mode, rng):
    def build(xp, x):
        return [
            *(xp.pad(x, ((0, 1), (4, 2), (9, 0)), how) for how in ("edge", "reflect", "symmetric", "wrap")),
            xp.pad(x, 1, constant_values=7), *xp.split(x, [1, 3], axis=2), *xp.split(x, 2),
            xp.outer(x[0], x[1, 1]), xp.dot(x, x.mT), xp.diag(x[0, 0], -1), xp.diag(x[0], 2),
            x.diagonal(-1, 2, 0), x.round(1), x.cumsum(), x.var(ddof=1),
            xp.nan_to_num(xp.where(x > 0, x, xp.nan)), xp.isclose(x, x.round(), atol=0.2),
            *(xp.linalg.vector_norm(x, axis=(0, 2), ord=p) for p in (0, 1, 2, 0.5, -1, xp.inf, -xp.inf)),
        ]  # fmt: skip

    x = rng.normal(size=(2, 3, 4))
    for ours, theirs in zip(mode(lambda x: build(gl, x))(gl.asarray(x)), build(np, x), strict=True):
        assert_close(ours, theirs, 1e-13)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("ba", [(3, 4)]),
        ("ii", [(3, 3)]),
        ("iji,j->ji", [(3, 4, 3), (4,)]),
        ("iii->i", [(3, 3, 3)]),
        ("...ij, ...jk -> ...ki", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i", [(3, 2, 4), (1,)]),
        ("ab,cd,bc,ea->ed", [(2, 3), (4, 5), (3, 4), (6, 2)]),
        ("bi,bj,b->ij", [(5, 2), (5, 3), (5,)]),
        (",ij,k->", [(), (2, 3), (4,)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_einsum(subscripts, shapes, mode, rng):
    arrays = [rng.normal(size=shape) for shape in shapes]
    assert_close(mode(gl.einsum)(subscripts, *arrays), np.einsum(subscripts, *arrays), 1e-13)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_isclose_tells_large_integers_apart(dtype, mode):
    x = np.array([2**24, 2**24 + 1, 2**24 + 2, 0], dtype)
    for other in (x[::-1], x.astype(np.float32), 2**24 + 1, -1, 0.5):
        found = mode(lambda a, b: gl.isclose(a, b, rtol=0, atol=0.5))(x, other)
        assert found.tolist() == np.isclose(x, other, rtol=0, atol=0.5).tolist()
    assert not gl.isclose(2**24, 2**24 + 1, rtol=0)


@pytest.mark.parametrize("bounds", [(-1, 100), (5, 300), (-(2**70), 2**70)])
def test_clip_takes_bounds_beyond_the_dtype(bounds, mode):
    x = np.array([0, 7, 255], np.uint8)
    found = mode(lambda x: gl.clip(x, *bounds))(x)
    assert (found.dtype, found.tolist()) == (
        gl.uint8,
        [min(max(n, bounds[0]), bounds[1]) for n in x.tolist()],
    )
