"""SameDiff's tensor arrays, partitions and assertions, and libnd4j's own graphs that use them."""

import numpy as np
import pytest
import torch

import gradloom as gl
from harness import assert_close, reference_data
from onnx_models import runtime, saved
from samediff_files import Writer

X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)


def load(writer, folder):
    return gl.samediff.load(writer.save(folder))


class Array:
    """Writes the nodes of one tensor array, as TensorFlow does."""

    def __init__(self, writer, size):
        self.writer, self.handle = writer, writer.node("create_list", size)
        self.flow = (self.handle, 1)

    def __call__(self, op, *inputs, flow=None, **settings):
        return self.writer.node(f"{op}_list", self.handle, *inputs, flow or self.flow, **settings)

    def then(self, op, *inputs):
        self.flow = self(op, *map(self.writer.variable, inputs))
        return self


def counted(writer, count, body, initial):
    """A loop whose body takes its counter first."""
    zero, one = writer.variable(np.int32(0)), writer.variable(np.int32(1))
    return writer.while_loop(
        lambda state: writer.node("less", state[0], count),
        lambda state: [writer.node("add", state[0], one), *body(*state)],
        [zero, *initial],
    )[1:]


def everything(writer, array, flow):
    zero, one = writer.variable(np.int32(0)), writer.variable(np.int32(1))
    return array("gather", writer.node("range", zero, array("size", flow=flow), one), flow=flow, name="all")


@pytest.mark.parametrize("layout", "AB")
def test_arrays_are_written_and_read_in_every_way(layout, tmp_path, mode):
    writer = Writer(layout)
    array = Array(writer, writer.variable(4)).then("scatter", [2, 0], X[:2]).then("write", 5, X[2])
    array("read", writer.variable(2)), array("size"), array("gather", writer.variable([5, 1, 0]))
    array("stack")
    ragged = Array(writer, writer.variable(0)).then("split", X, [1, 3]).then("write", 2, X[:2])
    joined = ragged("stack")
    ragged("read", writer.variable(1)), writer.node("identity", (joined, 1))
    blank = X[0] * 0
    expected = [X[0], 6, [X[2], blank, X[1]], np.concat([X[1], blank, X[0], blank, blank, X[2]]), [2] * 6]
    expected += [np.concat([X, X[:2]]), X[1:], [1, 3, 2]]
    for found, wanted in zip(mode(load(writer, tmp_path))(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=False)
        assert found.shape == np.shape(wanted)


def dynamic_rnn(weight):
    """As `tf.nn.dynamic_rnn` makes it, with a number of steps that the data decide."""
    writer = Writer()
    x, steps = writer.placeholder("x", [-1, 2, 3]), writer.placeholder("steps", [1, 1], "int32")
    zero, one, w = writer.variable(np.int32(0)), writer.variable(np.int32(1)), writer.variable(weight, "w")
    length = writer.node("gather", writer.node("shape_of", x), zero)
    frames, states = Array(writer, length), Array(writer, length)
    frames.flow = frames("scatter", writer.node("range", zero, length, one), x)

    def step(time, state, flow):
        entered = writer.node("enter", frames.flow, integers=[0])
        both = writer.node("concat", frames("read", time, flow=entered), state, integers=[1])
        gates = writer.node("split", one, writer.node("matmul", both, w), integers=[2])
        state = writer.node("multiply", writer.node("sigmoid", gates), writer.node("tanh", (gates, 1)))
        return state, writer.node("identity", states("write", time, state, flow=flow))

    start = writer.node("fill", writer.variable([2, 3]), writer.variable(np.float32(0)))
    everything(writer, states, counted(writer, steps, step, [start, states.flow])[1])
    return writer


def rnn_in_torch(weight, x, steps):
    states = [torch.zeros(2, 3)]
    for frame in x[:steps]:
        gate, value = (torch.cat([frame, states[-1]], 1) @ weight).chunk(2, 1)
        states.append(gate.sigmoid() * value.tanh())
    return torch.stack(states[1:] + states[:1] * (len(x) - steps))


def test_a_dynamic_rnn_runs_and_differentiates(tmp_path, mode, rng):
    weight = torch.tensor(rng.normal(size=(6, 6)).astype(np.float32), requires_grad=True)
    graph = load(dynamic_rnn(weight.detach().numpy()), tmp_path).extract(["all"])
    both = mode(gl.grad(lambda g, *inputs: (gl.sin(y := g(*inputs)).sum(), y), (0, 1), has_aux=True))
    for steps in (4, 2):
        x = torch.tensor(X, requires_grad=True)
        expected = rnn_in_torch(weight, x, steps)
        (by_name, by_x), found = both(graph, X, np.int32([[steps]]))
        assert_close(found, expected.detach().numpy())
        slopes = torch.autograd.grad(expected.sin().sum(), (weight, x))
        assert_close(by_name["w"], slopes[0].numpy()), assert_close(by_x, slopes[1].numpy())
    assert_close(both(graph, X, np.int32([[0]]))[1], X * 0)
    assert mode(graph)(X[:0], np.int32([[0]])).shape == (0, 2, 3)
    with pytest.raises(IndexError, match="index 4 is out of range for a tensor array of size 4"):
        both(graph, X, np.int32([[5]]))


def test_a_dynamic_rnn_compiles_and_exports_once_for_all_lengths(tmp_path, rng):
    weight = rng.normal(size=(6, 6)).astype(np.float32)
    graph = load(dynamic_rnn(weight), tmp_path).extract(["all"])
    compiled, exported = gl.jit(graph, dynamic=True), saved(graph, tmp_path)
    for length in (5, 9):
        x, steps = rng.normal(size=(length, 2, 3)).astype(np.float32), np.int32([[length - 1]])
        expected = rnn_in_torch(torch.tensor(weight), torch.tensor(x), length - 1).numpy()
        assert_close(compiled(x, steps), expected), assert_close(runtime(exported, x, steps)[0], expected)
    assert compiled.compilations == 1


def test_an_array_is_first_written_in_a_branch_of_a_nested_loop(tmp_path, mode):
    writer = Writer()
    x, three = writer.placeholder("x", [2, 3]), writer.variable(np.int32(3))
    array, zero = Array(writer, writer.variable(6)), writer.variable(np.float32(0))

    def element(row, column, flow):
        place = writer.node("add", writer.node("multiply", row, three), column)
        value = writer.node("gather", writer.node("gather", x, row), column)
        return writer.cond(
            writer.node("greater", value, zero),
            lambda v: [array("write", v[0], v[1], flow=v[2])],
            lambda v: v[2:],
            [place, value, flow],
        )

    def row(place, flow):
        return counted(writer, three, lambda *state: element(place, *state), [flow])

    everything(writer, array, *counted(writer, writer.variable(np.int32(2)), row, [array.flow]))
    graph = load(writer, tmp_path)
    assert graph.outputs[-1] == "all"
    assert_close(mode(graph.extract(["all"]))(X[0]), np.maximum(X[0], 0).ravel())


@pytest.mark.parametrize("size", [0, 2])
def test_a_loop_grows_an_array_unless_it_is_compiled_as_a_loop(size, tmp_path):
    writer = Writer()
    array = Array(writer, writer.variable(size))
    count = writer.placeholder("count", [], "int32")
    (flow,) = counted(writer, count, lambda n, flow: [array("write", n, n, flow=flow)], [array.flow])
    everything(writer, array, flow)
    graph = load(writer, tmp_path).extract(["all"])
    assert (graph(3).tolist(), graph(0).tolist()) == ([0, 1, 2], [0] * size)
    if size:
        with pytest.raises(IndexError, match="cannot grow"):
            gl.jit(graph)(np.array(3, np.int32))
    else:
        assert gl.jit(graph)(np.array(3, np.int32)).tolist() == [0, 1, 2]


def test_a_loop_writes_elements_of_several_shapes(tmp_path, mode):
    writer = Writer()
    three, x = writer.variable(np.int32(3)), writer.placeholder("x", [1, 1])
    array = Array(writer, three)

    def trip(place, x, flow):
        return writer.node("concat", x, x, integers=[0]), array("write", place, x, flow=flow)

    joined = array("stack", flow=counted(writer, three, trip, [x, array.flow])[1])
    values, lengths = mode(load(writer, tmp_path).run)({"x": np.float32([[5]])}, [joined, (joined, 1)])
    assert (values.tolist(), lengths.tolist()) == ([[5]] * 7, [1, 2, 4])


def test_a_first_write_that_lies_too_deep_runs_only_eagerly(tmp_path):
    writer = Writer()
    x, zero = writer.placeholder("x", [1, 1]), writer.variable(0)
    array = Array(writer, writer.variable(1))

    def nested(depth, flow):
        if not depth:
            return [array("write", zero, x, flow=flow)]
        return writer.cond(writer.node("greater", x, zero), lambda v: nested(depth - 1, *v), list, [flow])

    everything(writer, array, *nested(9, array.flow))
    graph = load(writer, tmp_path)
    assert graph(np.float32([[2]])).tolist() == [[[2]]]
    with pytest.raises(gl.TracingError, match="at most 8 deep"):
        gl.jit(graph)(np.float32([[2]]))


ARRAY_FAULTS = {
    "before anything is written": lambda w, a: a("read", w.variable(0)),
    "index -1 is out of range": lambda w, a: a.then("write", -1, X)("size"),
    "index 2 is out of range": lambda w, a: a.then("write", 0, X)("read", w.variable(2)),
    "nothing was written at index 2": lambda w, a: a.then("split", X, [1, 3]).then("write", 3, X)("stack"),
    "lengths that add up": lambda w, a: a.then("split", X, [1, 2])("size"),
    "a row for each of 1 indices": lambda w, a: a.then("scatter", [0], X)("size"),
    "got a tensor array": lambda w, a: w.node("neg", a.flow),
    "expected the flow": lambda w, a: a("size", flow=w.variable(0.0)),
    "size of zero or more": lambda w, a: Array(w, w.variable(-1))("size"),
    "partitions from 0 to 1": lambda w, a: w.node(
        "dynamic_partition", w.variable(X), w.variable([0, 1, 2, 0]), integers=[2]
    ),
    "1 to 10,000 outputs": lambda w, a: w.node("split", w.variable(X), integers=[2**40]),
    "as many tensors of data": lambda w, a: w.node("dynamic_stitch", w.variable([0])),
    "starts with its indices": lambda w, a: w.node("dynamic_stitch", w.variable([0]), w.variable(X)),
    "computes with strings": lambda w, a: w.node("neg", w.node("identity", w.text("a"))),
    "whole blocks": lambda w, a: w.node("batch_to_space", *map(w.variable, (X, [3], [[0, 0]]))),
    "input of 5 axes": lambda w, a: w.node("maxpool3dnew", w.variable(X), integers=[1] * 15),
}


@pytest.mark.parametrize("message", ARRAY_FAULTS)
def test_mistakes_in_a_file_are_explained(message, tmp_path):
    writer = Writer()
    ARRAY_FAULTS[message](writer, Array(writer, writer.variable(2)))
    with pytest.raises((ValueError, IndexError), match=message):
        load(writer, tmp_path)()


@pytest.mark.parametrize("layout", "AB")
def test_stitching_undoes_partitioning(layout, tmp_path, mode, rng):
    writer, x, labels = Writer(layout), np.float32(rng.normal(size=(9, 10, 2))), rng.integers(2, size=(9, 10))
    parts, places = (
        writer.node("dynamic_partition", writer.variable(data, name), writer.variable(labels), integers=[3])
        for data, name in ((x, "x"), (np.arange(90).reshape(9, 10), "places"))
    )
    changed = [parts, writer.node("square", (parts, 1)), (parts, 2)]
    stitched = writer.node("dynamic_stitch", *[(places, n) for n in range(3)], *changed)
    graph, chosen = load(writer, tmp_path), labels[..., None] == 1

    def loss(graph):
        found = graph.run({}, [parts, (parts, 2), stitched])
        return found[2].sum(), found

    slopes, (first, empty, whole) = mode(gl.grad(loss, has_aux=True))(graph)
    assert_close(first, x[labels == 0]), assert_close(whole, np.where(chosen, x * x, x).reshape(90, 2))
    assert_close(slopes["x"], np.where(chosen, 2 * x, 1))
    assert empty.shape == (0, 2)


def test_repeats_and_gaps_in_a_stitch_and_a_difference(tmp_path, mode):
    writer = Writer()
    writer.node("dynamic_stitch", *map(writer.variable, ([3, 0], 3, [1.0, 2.0], 5.0)))
    writer.node("listdiff", writer.variable([4, 1, 4, 2, 7]), writer.variable([2, 9, 1]))
    assert [x.tolist() for x in mode(load(writer, tmp_path))()] == [[2, 0, 0, 5], [4, 4, 7], [0, 2, 4]]


def test_a_partition_by_data_runs_only_eagerly(tmp_path):
    writer = Writer()
    x = writer.placeholder("x", [2, 3])
    writer.node("dynamic_partition", x, writer.node("less", x, writer.variable(np.float32(0))), integers=[2])
    graph = load(writer, tmp_path)
    assert [part.tolist() for part in graph(X[0])] == [X[0][X[0] >= 0].tolist(), X[0][X[0] < 0].tolist()]
    with pytest.raises(gl.TracingError, match="depends on data"):
        gl.jit(graph)(X[0])


@pytest.mark.parametrize("encoding", [{}, {"counted": False, "order": "<"}])
def test_an_assertion_raises_with_its_strings(encoding, tmp_path, mode):
    writer = Writer()
    x, texts = writer.placeholder("x", [2, 3]), writer.text("{=x} must", "be {small}:", **encoding)
    small = writer.node((8, 1), writer.node("less", x, writer.variable(np.float32(9))))
    writer.node("Assert", *(writer.node("switch", port, small) for port in (small, texts, x)))
    writer.node("neg", x)
    graph = load(writer, tmp_path)
    total = mode(gl.grad(lambda x: graph(x).sum()))
    assert_close(total(X[0]), -np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"assertion failed: \{=x\} must be \{small\}: <x>$"):
        total(X[0] + 99)
    assert_close(runtime(saved(graph, tmp_path), X[0])[0], -X[0])


def test_an_assertion_holds_only_where_its_branches_and_loop_run(tmp_path, mode):
    writer = Writer()
    x, three = writer.placeholder("x", [1, 3]), writer.variable(np.int32(3))
    zero, limit = writer.variable(np.float32(0)), writer.variable(np.float32(5))

    def checked(values):
        writer.node("Assert", writer.node("less", *values, limit), writer.text("too large"))
        return values

    def trip(place, total):
        value = writer.node("gather", writer.node("squeeze", x), place)
        writer.cond(writer.node("greater", total, zero), checked, lambda v: v, [value])
        return [writer.node("add", total, value)]

    flag = writer.node("greater", writer.node((6, 0), x), zero)
    (total,) = writer.cond(flag, lambda v: counted(writer, three, trip, v), lambda v: v, [zero])
    graph = mode(load(writer, tmp_path).extract([total]))
    assert (graph(np.float32([[9, 1, 2]])).item(), graph(np.float32([[1, 9, -20]])).item()) == (12, 0)
    with pytest.raises(ValueError, match="too large"):
        graph(np.float32([[1, 1, 9]]))


def upstream(pattern):
    (path,) = reference_data("samediff-ops").glob(f"{pattern}*.fb")
    graph = gl.samediff.load(path)
    return graph, {name: np.asarray(x) for name, x in graph.variables.items()}


def test_upstreams_arrays_and_branch(mode):
    first = [[0.77878559, 0.80119777, 0.72437465], [0.23089433, 0.72714126, 0.18039072]]
    assert_close(mode(upstream("tensor_array_close")[0].run)({}, [5])[0], first)
    (found,) = mode(upstream("tensor_array_unstack")[0].run)({}, [11])
    assert (found.tolist(), found.dtype) == ([[4, 3, 1], [1, 1, 0]], np.int64)
    branch = mode(upstream("cond_true")[0])
    assert (branch().tolist(), branch(in_0=np.array(False)).tolist()) == ([1, 2, 3, 4, 5], [1] * 5)


@pytest.mark.parametrize("name", ["assertsomething", "scalar_float32"])
def test_upstreams_assertions(name, mode):
    graph, stored = upstream(name)
    run, x = mode(graph.extract(["Add"])), stored["in_0"]
    assert_close(run(in_1=np.array(x)), 2 * x)
    with pytest.raises(ValueError, match=r"x == y did not hold element-wise: x \(in_0/read:0\) = <in_0> y"):
        run(in_1=np.array(x + 1))


def test_upstreams_pooling(mode):
    graph, stored = upstream("avg_pooling3d")
    padded = np.pad(stored["in_0"], [(0, 0)] * 2 + [(0, 1)] * 3, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 2, 2), (2, 3, 4))
    assert_close(mode(graph)(), np.nanmean(windows, (-3, -2, -1)))


def test_upstreams_partitions(mode, rng):
    graph, stored = upstream("partition_stitch")
    feeds = {f"input_{n}": np.float32(rng.uniform(1, 2, stored[f"input_{n}"].shape)) for n in range(3)}
    whole = np.zeros((11, 5, 4))
    for n in range(3):
        whole[stored[f"DynamicStitch/indices_{n}"].astype(int)] = feeds[f"input_{n}"]
    a, b, c, d = (whole.transpose(1, 2, 0)[stored["DynamicPartition/partitions"] == n] for n in range(4))
    total, last = mode(graph.run)(feeds, ["add", *graph.outputs])
    assert_close(total, np.trace(a / b) + c / d), assert_close(last, stored["Variable"] + 55)


def test_upstreams_tensordot(mode, rng):
    graph, stored = upstream("tensor_dot")
    a, b = (np.float32(rng.integers(-3, 4, stored[name].shape)) for name in ("input_a", "input_b"))
    y = np.tensordot(a, b, ([3, 1], [1, 2])).transpose(0, 1, 3, 2)
    for (rows, columns), kept in (((1, 4), np.s_[:, :, 1:-2]), ((3, 3), np.s_[:, 1:-5, 4:-3])):
        spread = np.zeros((len(y) // (rows * columns), y.shape[1] * rows, y.shape[2] * columns, 5))
        for (i, j), part in zip(np.ndindex(rows, columns), np.split(y, rows * columns), strict=True):
            spread[:, i::rows, j::columns] = part
        y = spread[kept]
    y = np.concat([y[:, i::2, j::2] for i, j in np.ndindex(2, 2)], -1)
    assert_close(mode(graph)(input_a=a, input_b=b), np.round(y + stored["Variable"]))
