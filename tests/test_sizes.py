"""One compiled variant serves many sizes, and gives what eager mode gives at each."""

import itertools
import json
import math
import re
import warnings

import numpy as np
import pytest
import scipy.sparse

import gradloom as gl
import test_layers
import test_primitives
from gradloom import nn, optim
from gradloom.compiler import splitting
from harness import assert_close, run_python, slow


def agree(function, calls, tolerance=1e-10, dynamic=None, device="cpu"):
    """The jitted function, once each call has given what the plain one gives."""
    jitted = gl.jit(function, dynamic=dynamic)
    for arrays in calls:
        outcomes = []
        for run, place in ((jitted, device), (function, "cpu")):
            gl.seed(1)
            inputs = [
                gl.asarray(x, device=place, copy=True) if isinstance(x, np.ndarray) else x for x in arrays
            ]
            outcomes.append(gl.tree.leaves([run(*inputs), inputs]))
        for ours, expected in zip(*outcomes, strict=True):
            assert type(ours) is type(expected)
            assert_close(ours, expected, tolerance)
    return jitted


def normals(rng, *shapes):
    return [(rng.normal(size=shape),) for shape in shapes]


def with_gradients(function, floats=0):
    def first(*inputs):
        return gl.tree.leaves(function(*inputs))[0]

    def both(*inputs):
        result = first(*inputs)
        has_slope = floats != [] and result.dtype.kind == "f"
        return result, gl.grad(lambda *x: gl.sin(first(*x)).sum(), floats)(*inputs) if has_slope else ()

    return both


# Which axes become symbols


@pytest.mark.parametrize(("dynamic", "compilations"), [(None, 2), (True, 1), (False, 5)])
def test_the_three_modes(dynamic, compilations, rng):
    calls = normals(rng, *((n, 3) for n in (4, 9, 2, 33, 4, 70)))
    assert agree(lambda x: gl.tanh(x).mean(0), calls, dynamic=dynamic).compilations == compilations


def test_dynamic_takes_no_other_value():
    with pytest.raises(TypeError, match="None, True or False, got 'yes'"):
        gl.jit(gl.tanh, dynamic="yes")


def test_only_axes_that_changed_are_symbols_and_explain_names_them(rng):
    calls = [(rng.normal(size=(n, 3)), rng.normal(size=n)) for n in (4, 5)]
    jitted = agree(lambda x, y: x * y[:, None], calls)
    text = gl.explain(jitted, *calls[1])
    assert "s0 is axis 0 of argument 0 and axis 0 of argument 1" in text and "s0×3" in text


def test_axes_that_were_equal_by_chance_come_apart(rng):
    calls = normals(rng, (2, 2), (3, 3), (4, 7), (7, 4), (5, 5))
    assert agree(lambda x: x.sum(0)[None] + x.sum(1)[:, None], calls).compilations == 3


def test_a_size_that_equals_a_width_by_chance_needs_no_variant(rng):
    weight, bias = rng.normal(size=(8, 8)), rng.normal(size=8)
    calls = normals(rng, (8, 8, 8), (3, 8, 8), (8, 5, 8), (4, 4, 8))
    assert agree(lambda x: x @ weight + bias, calls, dynamic=True).compilations == 1


@pytest.mark.filterwarnings("ignore::gradloom.RecompileWarning")
def test_sizes_of_zero_and_one(rng):
    calls = normals(rng, *itertools.product((5, 3, 1, 0, 2), (4, 0, 1)))
    agree(with_gradients(lambda x: gl.concat([x[1:], x @ x.T @ x]).cumsum(0) + x.sum(0)), calls)


@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x.T, lambda x: x[::-1, 1:]])
def test_arguments_that_are_views_share_a_variant(view, rng):
    jitted = gl.jit(lambda x: gl.exp(x).sum(0))
    for shape in (5, 8), (6, 10), (7, 12), (9, 6):
        x = view(rng.normal(size=shape))
        assert_close(jitted(x), np.exp(x).sum(0), 1e-12)
    assert jitted.compilations == 2


@pytest.mark.filterwarnings("ignore::gradloom.RecompileWarning")
def test_writes_reach_arguments_of_any_size_and_layout():
    @gl.jit
    def shift(x, y):
        x[1:] += y[:-1]

    for size, (first, second) in itertools.product((3, 5, 9), [(0, 10), (2, 1), (0, 0)]):
        for step in 1, 2:
            memory, expected = np.arange(40.0), np.arange(40.0)
            shift(*(memory[start::step][:size] for start in (first, second)))
            expected[first::step][1:size] += expected[second::step][: size - 1].copy()
            assert memory.tolist() == expected.tolist()


# What Python does with a size

FREE = {
    "a root": lambda x: x / x.shape[0] ** 0.5,
    "arithmetic": lambda x: x * (x.shape[0] // 2 - x.shape[0] % 3) + 0.5 * x.size - 2 / x.shape[0],
    "results": lambda x: (x, x.shape, x.shape[0] / 4, x.shape[0] > 0),
    "a type test": lambda x: x + 1 if isinstance(x.shape[0], int) else x,
    "a tensor": lambda x: gl.asarray(x.shape) + gl.full(2, x.shape[0]),
    "ranges": lambda x: x[:, 0] * gl.arange(x.shape[0]) + gl.linspace(0, 1, x.shape[0], dtype=gl.float64),
    "halves": lambda x: gl.concat([x[x.shape[0] // 2 :], x[: x.shape[0] // 2], x[None, -1]]),
    "a mask": lambda x: gl.tril(gl.ones((x.shape[0], x.shape[0]), x.dtype)) @ x,
    "padding": lambda x: gl.pad(x, [(1, x.shape[0]), (0, 0)], "edge"),
    "draws": lambda x: nn.dropout(x, 0.5) + gl.random.permutation(x) + gl.random.randint((), x.shape[0]),
    "a bound on a loop": lambda x: gl.while_loop(
        lambda c: c[0] < x.shape[0], lambda c: (c[0] + 1, c[1] / 2), (0, x)
    ),
    "a carry": lambda x: gl.while_loop(lambda count: count > 1, lambda count: count // 2, x.shape[0]),
    "a rate": lambda x: nn.dropout(x, 1 / x.shape[0]),
    "a branch for each row": gl.vmap(lambda row: gl.cond(row.sum() > 0, gl.sin, gl.cos, row)),
    "padding to a multiple": lambda x: nn.pad(x, (0, 0, x.shape[0] % 2, 0)),
    "in a loop": lambda x: gl.scan(lambda c, row: (c / x.shape[0] + row, c), x[0], x),
}
PINNED = {
    "len": lambda x: x / len(x),
    "range": lambda x: sum(x[row] for row in range(x.shape[0])),
    "int": lambda x: x[: int(0.7 * x.shape[0])],
    "math": lambda x: x * math.log(x.shape[0]),
    "NumPy": lambda x: x * np.sqrt(x.shape[0]) + np.ones(x.shape),
    "a hash": lambda x: x * {5: 1, 6: 2}.get(x.shape[0], 3),
    "text": lambda x: x * len(f"{x.shape[0] + 3}"),
    "bits": lambda x: x * (x.shape[0] & 5) * x.shape[0].bit_length(),
    "a list": lambda x: gl.stack([x] * x.shape[0]),
    "its type": lambda x: x + 1 if type(x.shape[0]) is int else x,
    "a library that wants an int": lambda x: x * len(json.dumps(x.shape)),
}
SIZES = (5, 6, 13, 7, 20)


@pytest.mark.parametrize("name", FREE)
def test_arithmetic_leaves_a_size_free(name, rng):
    assert agree(FREE[name], normals(rng, *((n, 3) for n in SIZES))).compilations == 2


@pytest.mark.parametrize("name", PINNED)
def test_a_number_pins_it_and_results_stay_right(name, rng):
    assert agree(PINNED[name], normals(rng, *((n, 3) for n in SIZES))).compilations == len(SIZES)


def test_arithmetic_beyond_64_bits_does_not_wrap(rng):
    def scrambled(x):
        return x * (x.shape[0] * 6364136223846793005 % 1000)

    assert agree(scrambled, normals(rng, *((n, 3) for n in SIZES))).compilations > 2


def test_a_comparison_gives_a_variant_for_each_side(rng):
    calls = normals(rng, *((n,) for n in (3, 4, 20, 9, 10, 11, 2, 30, 12, 13)))
    assert agree(lambda x: x if x.shape[0] < 10 else -x, calls).compilations == 3
    assert agree(lambda x: -x if x.shape[0] % 2 else x, calls).compilations == 3
    assert agree(lambda x: x[:10] + x[-4:].sum(), calls).compilations <= 5


def test_one_pinned_axis_leaves_the_others_free_and_is_named(rng):
    def rows(x):
        return x.reshape(len(x), -1)

    calls = normals(rng, (2, 3), (4, 5), (4, 6), (4, 9))
    jitted = agree(rows, calls)
    assert jitted.compilations == 2
    line = r"axis 0 of argument 0 is pinned to 4 at .*test_sizes.py, line \d+: return x.reshape\(len"
    assert re.search(line, gl.explain(jitted, *calls[-1]))
    with pytest.warns(gl.RecompileWarning, match=r"is pinned to \d+ at .*return x.reshape\(len"):
        for size in range(5, 12):
            jitted(gl.ones((size, 7), gl.float64))


def test_a_pinned_expression_is_named_too(rng):
    calls = normals(rng, (8,), (10,), (11,))
    jitted = agree(lambda x: x * len(x[1::2]), calls)
    assert jitted.compilations == 2
    assert re.search(r"the size \(s0//2\) is pinned to 5 at .*test_sizes.py", gl.explain(jitted, *calls[1]))


def test_what_one_variant_assumes_reaches_no_kernel_that_others_share(target, tune, rng):
    lanes = target.lanes(gl.float32)

    def pooled(x):
        return gl.tanh(x), x[: x.shape[0] // lanes * lanes].reshape(-1, lanes).mean(1)

    calls = normals(rng, *((n,) for n in (3 * lanes, lanes + 1, 5 * lanes + 2)))
    agree(pooled, calls)
    agree(gl.tanh, calls)


def test_the_gradient_of_a_loop_over_an_empty_batch(rng):
    def loss(x):
        return gl.scan(lambda c, _: (gl.tanh(c * x), None), x, length=3)[0].sum()

    agree(gl.grad(loss), normals(rng, (0, 3), (2, 3), (0, 5)), dynamic=True)


def test_a_size_in_an_object_that_is_returned_is_the_calls_own():
    class Box:
        def __init__(self, size):
            self.size = size

    jitted = gl.jit(lambda x: ({x.shape[0]: x}, Box(x.shape[0])))
    for size in 2, 3, 4:
        named, box = jitted(gl.ones(size))
        assert (list(named), box.size, type(box.size)) == ([size], size, int)


def test_a_size_that_outlives_its_trace_acts_as_an_int():
    seen = []
    gl.jit(lambda x: seen.append(x.shape[0]), dynamic=True)(gl.ones(6))
    size = seen[-1]
    assert (size, size + 1, size / 4, f"{size}", {6: "found"}[size]) == (6, 7, 1.5, "6", "found")
    assert gl.jit(lambda x: x + gl.ones(size) * size)(gl.ones(6)).tolist() == [7] * 6


def test_arithmetic_that_python_refuses_is_refused_at_any_size():
    jitted = gl.jit(lambda x: (x * (1 / (x.shape[0] - 4)), x.astype(gl.int8) + x.shape[0]), dynamic=True)
    assert jitted(gl.ones(6))[1].tolist() == [7] * 6
    with pytest.raises(ZeroDivisionError):
        jitted(gl.ones(4))
    with pytest.raises(OverflowError):
        jitted(gl.ones(200))


# Errors


@pytest.mark.parametrize(
    "function",
    [
        gl.add,
        gl.matmul,
        lambda x, y: gl.stack([x, y]),
        lambda x, y: x.reshape(y.shape),
        lambda x, y: x[y.size - 1],
    ],
)
def test_sizes_that_do_not_fit_raise_the_eager_error(function):
    jitted = gl.jit(function)
    for size in 3, 4, 5:
        jitted(gl.ones(size), gl.ones(size))
    with pytest.raises((ValueError, IndexError)) as eager:
        function(gl.ones(6), gl.ones(9))
    with pytest.raises(eager.type, match=re.escape(str(eager.value))):
        jitted(gl.ones(6), gl.ones(9))


def test_an_index_is_checked_against_the_calls_own_size(cuda):
    for device in "cpu", cuda:
        jitted = gl.jit(lambda x, index: x[index], dynamic=True)
        assert jitted(gl.arange(9, device=device), np.array([8, -9])).tolist() == [8, 0]
        with pytest.raises(IndexError, match="index 8 is out of range for axis 0, whose size is 5"):
            jitted(gl.arange(5, device=device), np.array([1, 8, 2]))
        assert jitted.compilations == 1


def test_a_size_too_large_for_memory_is_refused():
    jitted = gl.jit(lambda x: x[:, None] * x, dynamic=True)
    jitted(gl.ones(4))
    with pytest.raises(MemoryError, match="GiB"):
        jitted(gl.ones(3_000_000))


# Ops, transforms and schedules


@pytest.mark.slow
@pytest.mark.parametrize("case", test_primitives.CASES)
def test_every_primitive_with_all_axes_free(case):
    function, _, arrays = test_primitives.CASES[case]
    floats = [place for place, x in enumerate(arrays) if x.dtype.kind == "f"]
    jitted = agree(with_gradients(function, floats), [arrays], dynamic=True)
    assert not re.search("raised|something else|a kernel needs", gl.explain(jitted, *arrays))


@pytest.mark.slow
@pytest.mark.parametrize("name", test_layers.LAYERS)
def test_every_layer_with_all_axes_free(name, rng):
    make, inputs, settings = test_layers.LAYERS[name]
    layer = make(nn).astype(gl.float64)
    arrays = [rng.normal(size=x) if isinstance(x, tuple) else x for x in inputs]
    floats = [place for place, x in enumerate(arrays) if x.dtype.kind == "f"]
    jitted = agree(with_gradients(lambda *x: layer(*x, **settings), floats), [arrays], dynamic=True)
    assert not re.search("raised|something else|a kernel needs", gl.explain(jitted, *arrays))


def _attention(x):
    x = x[..., :13]  # a head's width is part of the code
    return nn.scaled_dot_product_attention(x, gl.tanh(x), x, is_causal=True)


def _network(x):
    """Down and up again, as far as the input reaches."""
    small = nn.max_pool2d(
        nn.conv2d(x[None], np.linspace(-1, 1, 108).reshape(4, 3, 3, 3), None, 2, 1), 2, 2, 1
    )
    return nn.interpolate(
        nn.avg_pool2d(small, 3, 1, 1, count_include_pad=False), x.shape[1:], mode="bilinear"
    )


SCHEDULES = {
    "reductions": lambda x: x.sum(2)[..., None] * x.max(1, keepdims=True) + x.mean((0, 1)) + x.std(),
    "transposes": lambda x: gl.exp(x.mT).copy() + x.mT[:, ::-1],
    "attention": _attention,
    "ranking": lambda x: gl.topk(x, 4).values.sum(-1) + gl.sort(x, 1)[..., 0] + x.argmax(2),
    "running sums": lambda x: x.cumsum(1) + x.cumsum(2),
    "lookups": lambda x: gl.take_along_axis(x, gl.argsort(-x, 1), 1),
    "images": _network,
    "vmap": lambda x: gl.vmap(gl.vmap(lambda row: gl.searchsorted(gl.sort(row), row * 0.9) * row))(x),
    "jvp of grad": lambda x: gl.jvp(gl.grad(lambda y: gl.logsumexp(y @ y.mT)), (x / 9,), (x,))[1],
    "branches and loops": lambda x: gl.cond(
        x.sum() > 0,
        lambda: gl.scan(lambda c, r: (gl.tanh(c + r), c), x[:, 0], x.swapaxes(0, 1))[0],
        lambda: x[:, 1],
    ),
}


@pytest.mark.parametrize("device", ["cpu", *slow("cuda")])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_over_lengths_that_leave_any_tail(name, device, cuda, rng):
    calls = normals(rng, (3, 21, 35), (3, 32, 64), (3, 9, 17), (3, 130, 15), (3, 10, 300))
    assert agree(with_gradients(SCHEDULES[name]), calls, 1e-9, True, device).compilations == 1


@pytest.mark.parametrize(
    "free", slow(*(axes for n in (1, 2, 3) for axes in itertools.combinations(range(3), n)))
)
def test_products_with_any_sizes_free(free, target, rng):
    """Each operand is read both ways, and the sizes lie on both sides of every block's."""
    fixed, sizes = rng.choice([3, 40, 150, 700], 3), [2, 7, 33, 300, 1300]
    calls = []
    for _ in range(6):
        m, k, n = (int(rng.choice(sizes) if axis in free else fixed[axis]) for axis in range(3))
        calls.append([rng.normal(size=shape) for shape in ((m, k), (k, n), (n,))])
    agree(lambda a, b, c: (gl.tanh(a @ b / 40 + c), (b.T.copy() @ a.T.copy()).T * c), calls)


@pytest.mark.parametrize("window", [3, *slow(5, (3, 3))])
def test_winograd_at_odd_and_even_lengths(window, rng):
    layer = (nn.Conv1d if isinstance(window, int) else nn.Conv2d)(64, 64, window, padding=1, dtype=gl.float64)
    shapes = [
        (batch, 64, n, n - 3)[: layer.weight.ndim]
        for batch, n in ((3, 9), (2, 12), (5, 11), (2, 40), (4, 15))
    ]
    calls = normals(rng, *shapes)
    calls[-1][0][-1, 0, -1] = np.inf
    jitted = agree(
        lambda x: gl.grad(lambda layer, x: gl.sin(layer(x)).sum(), (0, 1))(layer, x), calls[:-1], 1e-9
    )
    assert gl.explain(jitted, *calls[1]).count("Winograd") == 3 and jitted.compilations == 2
    with np.errstate(all="ignore"):
        agree(lambda x: gl.grad(lambda layer: layer(x).sum())(layer), [calls[1], calls[-1]], 1e-9, True)
        agree(layer, [calls[1], calls[-1]], 1e-9, True)


@pytest.mark.parametrize("threads", [2, *slow(3, 8)])
def test_a_scan_is_split_among_threads_at_any_number_of_rows(threads, tune, rng):
    tune(splitting, "_LEAST_LOOP_WORK", 0)
    gl.set_num_threads(threads)
    lstm, calls = nn.LSTM(3, 20, dtype=gl.float64), normals(rng, (4, 6, 3), (7, 5, 3), (2, 2, 3), (3, 19, 3))
    jitted = agree(lambda x: gl.grad(lambda lstm: gl.sin(lstm(x)[0]).sum())(lstm), calls, dynamic=True)
    assert gl.explain(jitted, *calls[0]).count(f"{threads} parts side by side") == 2
    assert jitted.compilations == 1
    if threads == 2:
        assert gl.profile(jitted, *calls[1]).seconds > 0


def test_a_small_loop_of_any_length_is_still_one_function(rng):
    calls = normals(rng, (5,), (200,), (2,))
    total = gl.grad(lambda x: gl.scan(lambda v, r: (0.9 * v + gl.log1p(r * r), None), x[0], x)[0])
    jitted = agree(total, calls, dynamic=True)
    assert "inlined" in gl.explain(jitted, *calls[0]) and jitted.compilations == 1


def test_nothing_is_touched_beyond_an_array():
    """Each operand ends where a page begins that may not be read, and then starts where such a page ends."""
    script = """
        import ctypes, mmap
        import numpy as np
        import gradloom as gl
        from gradloom import nn

        def fenced(shape, at_end):
            count = int(np.prod(shape))
            pages = -(-4 * count // mmap.PAGESIZE)
            memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
            for page in 0, pages + 1:
                start = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
                assert not ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(mmap.PAGESIZE), 0)
            inside = memory[mmap.PAGESIZE : -mmap.PAGESIZE].view(np.float32)
            return (inside[-count:] if at_end else inside[:count]).reshape(shape)

        layer = nn.Conv1d(64, 64, 3)

        def touch(x, y, image, cotangent):
            x += y
            slopes = gl.grad(lambda layer: (layer(image.mT) * cotangent.mT).sum())(layer)
            return x.sum(0), x.max(1), x.T + 1, x.cumsum(0), x @ y.T, x.T @ y, layer(image.mT), slopes

        jitted = gl.jit(touch, dynamic=True)
        for at_end in True, False:
            for rows in range(2, 20, 3):
                for columns in range(4, 40):
                    shapes = (rows, columns), (rows, columns), (rows, columns, 64), (rows, columns - 2, 64)
                    jitted(*(fenced(shape, at_end) for shape in shapes))
        print(jitted.compilations)
    """
    assert run_python(script).split() == ["1"]


# Packed sequences and sparse matrices


def test_packed_sequences_of_any_steps_streams_and_count(rng):
    lstm = nn.LSTM(3, 5, bidirectional=True, dtype=gl.float64)

    def loss(lstm, packed):
        frames = lstm(gl.sequence.past_value(packed))[0].map(lambda rows: rows - rows.sum(0) / rows.shape[0])
        return gl.sin(gl.sequence.mean(frames) + gl.sequence.max(frames) + frames.padded().sum(1)).sum()

    batches = [
        [rng.normal(size=(n, 3)) for n in rng.integers(2, top, count)]
        for top, count in ((5, 5), (12, 9), (30, 4))
    ]
    calls = [(gl.sequence.pack(batch, streams=2 + place),) for place, batch in enumerate(batches)]
    assert agree(lambda packed: gl.grad(loss)(lstm, packed), calls, 1e-9, True).compilations == 1


def _graph(rng, nodes, edges):
    return rng.normal(size=edges), *rng.integers(nodes, size=(2, edges)), rng.normal(size=(nodes, 40))


@pytest.mark.parametrize("device", ["cpu", *slow("cuda")])
def test_a_matrix_made_from_traced_indices(device, cuda, rng):
    def product(values, rows, columns, x):
        return gl.sparse.CSR.from_coo(values, rows, columns, (x.shape[0], x.shape[0])) @ x

    calls = [_graph(rng, *sizes) for sizes in ((5, 9), (8, 30), (50, 20), (3, 400))]
    jitted = agree(with_gradients(product, [0, 3]), calls, device=device)
    values, rows, columns, x = calls[2]
    expected = scipy.sparse.coo_array((values, (rows, columns)), (50, 50)) @ x
    assert_close(jitted(*(gl.asarray(array, device=device) for array in calls[2]))[0], expected, 1e-12)
    assert jitted.compilations == 2


def test_a_matrix_as_an_argument_has_free_rows_and_entries(rng):
    graphs = [_graph(rng, *sizes) for sizes in ((5, 9), (8, 30), (50, 20), (3, 400))]
    calls = [(gl.sparse.CSR.from_coo(*coo, (len(x), len(x))), x) for *coo, x in graphs]
    jitted = agree(gl.grad(lambda a, x: gl.sin(a.T @ (a @ x)).sum() / a.shape[0], (0, 1)), calls)
    assert jitted.compilations == 2


@pytest.mark.parametrize(
    ("indices", "indptr", "message"),
    [
        ([0, 3], [0, 1, 2], "column indices is 3, out of range for a size of 3"),
        ([0, 1], [0, 3, 2], "row pointers decrease"),
        ([0, 1], [0, 1, 1], "row pointers from 0 to 2"),
        ([0, 1], [0, 2], "lengths disagree"),
    ],
)
def test_traced_indices_are_checked(indices, indptr, message):
    dense = gl.jit(lambda i, p: gl.sparse.CSR(gl.ones(2), i, p, (2, 3)).to_dense(), dynamic=True)
    assert dense(np.array([2, 0]), np.array([0, 0, 2])).tolist() == [[0, 0, 0], [1, 0, 1]]
    with pytest.raises(ValueError, match=message):
        dense(np.array(indices), np.array(indptr))


# Training


class _Tagger(nn.Module):
    def __init__(self, kind):
        self.tokens, self.kind, self.head = nn.Embedding(11, 16), kind, nn.Linear(16, 11)
        self.body = {
            "transformer": nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
            "LSTM": nn.LSTM(16, 16, batch_first=True),
            "convolution": nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU()),
        }[kind]

    def forward(self, texts):
        x = self.tokens(texts)
        y = self.body(x.mT).mT if self.kind == "convolution" else gl.tree.leaves(self.body(x))[0]
        return self.head(y.mean(1))


def _texts(rng, count, least=1):
    shapes = zip(rng.integers(least, 20, count), rng.integers(4, 40, count), strict=True)
    return [(rng.integers(11, size=shape), rng.integers(11, size=shape[0])) for shape in shapes]


@pytest.mark.parametrize("kind", slow("transformer", "LSTM", "convolution"))
def test_training_over_200_random_shapes_compiles_at_most_four_times(kind, rng):
    batches, losses = _texts(rng, 200), []
    for wrap in gl.jit, lambda step: step:
        gl.seed(0)
        model = _Tagger(kind).astype(gl.float64)
        optimizer = optim.SGD(model, 0.01, momentum=0.9)

        @wrap
        def step(texts, labels, model=model, optimizer=optimizer):
            loss, slopes = gl.value_and_grad(lambda model: nn.cross_entropy(model(texts), labels))(model)
            optimizer.step(slopes)
            return loss

        losses.append([step(*batch).item() for batch in batches])
        assert getattr(step, "compilations", 0) <= 4
    assert_close(*losses, 1e-8)


def test_a_run_on_changing_shapes_resumes_with_the_same_bits(tmp_path, rng):
    batches = _texts(rng, 6, least=2)

    def trained(stop_after=None, **settings):
        def interrupt(run):
            if run.step == stop_after:
                raise KeyboardInterrupt

        gl.seed(0)
        model, callback = _Tagger("convolution"), gl.Callback()
        callback.on_step = interrupt
        with warnings.catch_warnings():
            warnings.simplefilter("error", gl.RecompileWarning)
            gl.fit(
                model,
                nn.cross_entropy,
                optim.Adam(model),
                batches,
                epochs=2,
                callbacks=[callback],
                **settings,
            )
        return [np.asarray(x).tobytes() for x in model.state_dict().values()]

    checkpoint = gl.Checkpoint(tmp_path / "run", every_steps=1)
    with pytest.raises(KeyboardInterrupt):
        trained(3, checkpoint=checkpoint)
    assert trained(checkpoint=checkpoint) == trained()


@pytest.mark.slow
def test_a_stored_program_serves_a_process_that_starts_at_other_sizes(tmp_path):
    script = """
        import sys
        import numpy as np
        import gradloom as gl
        from gradloom.backends import driver

        if sys.argv[2] == "warm":
            driver.make_plan = None
        weight = gl.ones((2, 1, 3, 3))
        slope = gl.grad(lambda x: gl.sin(gl.nn.conv2d(x, weight, stride=3, padding=1)).sum())
        x = np.random.default_rng(0).normal(size=(2, 1, 7, int(sys.argv[1]))).astype("f")
        print(float(abs(gl.jit(slope, dynamic=True)(x) - slope(x)).max()) < 1e-4)
    """
    for arguments in ("20", "cold"), ("33", "warm"), ("2", "cold"):
        assert run_python(script, *arguments, GRADLOOM_CACHE_DIR=str(tmp_path)).split() == ["True"]
