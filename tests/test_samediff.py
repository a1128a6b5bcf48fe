import json

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom.graphs.program import DEEPEST_NESTING
from gradloom.samediff.numbering import LEGACY, name_hash
from harness import assert_close, reference_data, slow
from onnx_models import runtime, saved
from samediff_files import Writer

F = torch.nn.functional


def _cases(folder):
    root = reference_data("samediff") / folder
    return [(root / case["file"], case) for case in json.loads((root / "cases.json").read_text())["cases"]]


def _overrides(case):
    return {x["name"]: np.full(x["shape"], x["fill"], np.float32) for x in case["overrides"]}


def _check(found, case):
    expected = np.reshape(case["expected"]["data"], case["expected"]["shape"])
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=case["atol"])


@pytest.mark.parametrize("folder", ["", "more"])
def test_reference_cases(folder, mode):
    for path, case in _cases(folder):
        graph, output = gl.samediff.load(path), case["output"]
        by_id = {x["id"]: _overrides(case)[x["name"]] for x in case["overrides"]}
        _check(mode(graph.run)(_overrides(case), [output["name"]])[0], case)
        _check(mode(graph.run)(by_id, [(output["id"], output["index"])])[0], case)


@pytest.mark.parametrize("folder", ["", "more"])
def test_reference_cases_in_onnx_runtime(folder, tmp_path):
    for path, case in _cases(folder):
        converted = saved(gl.samediff.load(path).extract([case["output"]["id"]]), tmp_path)
        _check(runtime(converted, outputs=[case["output"]["name"]], **_overrides(case))[0], case)
        _check(gl.onnx.load(converted).run(_overrides(case), [case["output"]["name"]])[0], case)


def test_the_older_layout_is_refused():
    with pytest.raises(ValueError, match="older layout"):
        gl.samediff.load(reference_data("samediff") / "more/older/simple_while.fb")


def test_hashes_are_those_of_the_specification():
    assert name_hash("identity") == 1117335895801582653
    assert name_hash("add") == -5176033361941572836
    assert name_hash("less_equal") == 8742441915772541318


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
def test_arrays(dtype, big_endian, order, tmp_path):
    writer, array = Writer("B", big_endian, order), (np.arange(24).reshape(2, 3, 4) % 7).astype(dtype)
    writer.node("identity", writer.variable(array))
    found = gl.samediff.load(writer.save(tmp_path))()
    assert found.dtype == dtype.replace("float16", "float32") and np.array_equal(found, array)


def test_bfloat16_and_empty_arrays(tmp_path):
    writer = Writer()
    writer.node(
        "identity_n", writer.variable(np.array([0x3FC0, 0xC000], np.uint16)), writer.variable(np.float32(0))
    )
    writer.variables[0][4][2] = np.int8(17)
    writer.variables[1][4] |= {0: np.array([0, 8, 1, 99]), 1: np.zeros(0, "u1")}
    assert [x.tolist() for x in gl.samediff.load(writer.save(tmp_path))()] == [[1.5, -2], []]


X = np.random.default_rng(1).uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)
IMAGES = np.random.default_rng(2).normal(size=(2, 3, 6, 5)).astype(np.float32)
FILTERS = np.random.default_rng(3).normal(size=(4, 3, 3, 2)).astype(np.float32)
TI, TF = torch.tensor(IMAGES), torch.tensor(FILTERS)
SAME = F.conv2d(F.pad(TI, (0, 1, 0, 1)), TF, stride=2).permute(0, 2, 3, 1)
LAST = IMAGES.transpose(0, 2, 3, 1)
VOLUMES = np.random.default_rng(4).normal(size=(1, 2, 4, 5, 3)).astype(np.float32)
TV = torch.tensor(VOLUMES)
DEEP = np.concatenate([LAST[:, i::2, j:4:2] for i in (0, 1) for j in (0, 1)], -1)


def _phases(rows, columns):
    padded = np.pad(LAST, [(0, 0), (0, 0), (1, 0), (0, 0)])
    return np.concatenate([padded[:, i::rows, j::columns] for i in range(rows) for j in range(columns)])


# layouts, op, inputs, settings, result
OPS = [
    (
        "A",
        "conv2d",
        [IMAGES, FILTERS],
        {"integers": [3, 2, 1, 2, 1, 0, 2, 1, 0]},
        F.conv2d(TI, TF, None, (1, 2), (1, 0), (2, 1)),
    ),
    (
        "B",
        "conv2d",
        [IMAGES, FILTERS, X[0, 0]],
        {"integers": [0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1]},
        F.conv2d(TI, TF, torch.tensor(X[0, 0])),
    ),
    (
        "AB",
        "conv2d",
        [LAST, FILTERS.transpose(2, 3, 1, 0)],
        {"integers": [3, 2, 2, 2, 0, 0, 1, 1, 1, 1]},
        SAME,
    ),
    (
        "AB",
        "maxpool2d",
        [IMAGES],
        {"integers": [2, 3, 2, 1, 1, 1, 1, 1, 0]},
        F.max_pool2d(TI, (2, 3), (2, 1), 1),
    ),
    (
        "AB",
        "avgpool2d",
        [LAST],
        {"integers": [3, 3, 1, 1, 0, 0, 1, 1, 1, 0, 1]},
        F.avg_pool2d(TI, 3, 1, 1, False, False).permute(0, 2, 3, 1),
    ),
    ("AB", "avgpool2d", [IMAGES], {"integers": [3, 3, 2, 2, 1, 1, 1, 1, 0, 1]}, F.avg_pool2d(TI, 3, 2, 1)),
    (
        "AB",
        "strided_slice",
        [X, [1, 0, 3], [2, 2, 0], [1, 1, -2]],
        {"integers": [0, 0, 2, 0, 1]},
        X[1, :, 3:0:-2],
    ),
    ("AB", "strided_slice", [X], {"integers": [4, 1, 0, 2, 0, 0, 0, 9, 0, 0, 2, 1, 1, 1]}, X[..., None, :2]),
    ("AB", "slice", [X], {"integers": [0, 1, 1, 1, 2, 2]}, X[:1, 1:, 1:3]),
    ("B", "slice", [X, [1, 0, 2], [1, -1, 1]], {}, X[1:, :, 2:3]),
    ("AB", "pad", [X[0], [[1, 2], [0, 3]]], {"integers": [1]}, np.pad(X[0], [[1, 2], [0, 3]], "reflect")),
    ("AB", "pad", [X[0], [[1, 2], [0, 3]]], {"integers": [2]}, np.pad(X[0], [[1, 2], [0, 3]], "symmetric")),
    ("B", "pad", [X[0, 0], [[1, 0]]], {"integers": [0], "floats": [7]}, [7, *X[0, 0]]),
    ("AB", "matmul", [X[0], X[1]], {"integers": [1, 0], "floats": [2]}, 2 * X[0].T @ X[1]),
    ("A", "mmul", [X[0], X[1]], {"integers": [111, 112]}, X[0] @ X[1].T),
    ("AB", "biasadd", [X, X[0, 0]], {}, X + X[0, 0]),
    ("B", "biasadd", [X, X[0, :, 0]], {"flags": [1]}, X + X[0, :, :1]),
    ("AB", "concat", [X, X[:, :1]], {"integers": [-2]}, np.concatenate([X, X[:, :1]], 1)),
    ("B", "concat", [X, X, 2], {"flags": [1]}, np.concatenate([X, X], 2)),
    ("A", "reshape", [X], {"integers": [99, 4, -1]}, X.reshape(4, 6)),
    ("B", "reshape", [X, [4, 6]], {"integers": [-102]}, X.reshape(4, 6, order="F")),
    ("AB", "permute", [X, [1, 2, 0]], {}, X.transpose(1, 2, 0)),
    ("AB", "transpose", [X], {}, X.T),
    ("AB", "expand_dims", [X], {"integers": [-1]}, X[..., None]),
    ("AB", "squeeze", [X[:1, :, :1]], {"integers": [1, 2]}, X[:1, :, 0]),
    ("AB", "tile", [X, [1, 2, 1]], {}, np.tile(X, (1, 2, 1))),
    ("AB", "stack", [X, X], {"integers": [1]}, np.stack([X, X], 1)),
    ("AB", "gather", [X, [2, 0]], {"integers": [1]}, X[:, [2, 0]]),
    ("AB", "range", [1, 8, 3], {}, [1, 4, 7]),
    ("AB", "range", [], {"integers": [0, 3, 1]}, [0, 1, 2]),
    ("AB", "rank", [X], {}, 3),
    ("AB", "shape_of", [X], {}, [2, 3, 4]),
    ("AB", "size", [X], {}, 24),
    ("AB", "softmax", [X], {"integers": [1]}, torch.tensor(X).softmax(1)),
    ("AB", "log_softmax", [X], {}, torch.tensor(X).log_softmax(-1)),
    ("AB", "lrelu", [IMAGES], {"floats": [0.3]}, F.leaky_relu(TI, 0.3)),
    ("AB", "elu", [IMAGES], {}, F.elu(TI)),
    ("AB", "relu6", [IMAGES * 9], {"floats": [0]}, F.relu6(TI * 9)),
    ("AB", "mergeadd", [X, X, X], {}, 3 * X),
    ("AB", "assign", [X, X[0]], {}, [X[0], X[0]]),
    ("AB", "zeros_as", [X], {}, X * 0),
    ("AB", "ones_as", [X], {}, X**0),
    ("B", "cast", [X * 9], {"integers": [9]}, np.trunc(X * 9)),
    ("B", "divide", [[7, -7], [2, 2]], {}, [3, -3]),
    ("B", "select", [[False, True], X, -X], {}, [-X[0], X[1]]),
    ("B", "scatter_nd_update", [X[0, 0], [[3], [0]], np.float32([5, 6])], {}, [6, *X[0, 0, 1:3], 5]),
    ("B", "reduce_mean", [X, [0, 2]], {"flags": [1]}, X.mean((0, 2), keepdims=True)),
    ("B", (6, 1), [X], {"dimensions": [1], "flags": [1, 1]}, X.max(1, keepdims=True)),
    ("B", (5, 3), [X], {"dimensions": [2**31 - 1]}, np.linalg.norm(X)),
    ("B", (10, 39), [X], {"scalar": 0.5}, np.maximum(X, 0.5)),
    ("B", (10, 5), [X], {"scalar": 2}, 2 - X),
    ("A", (1, 1), [X, 2], {"dimensions": [1]}, X.sum(2, keepdims=True)),
    ("A", (1, 5), [-X], {"dimensions": [1]}, X.sum(1)),
    ("A", (3, 4), [X], {"scalar": 2}, 2 / X),
    ("A", (5, 5), [X, X[0]], {}, np.less(X, X[0])),
    ("A", (0, 8), [[0.5, 1.5, -2.6]], {}, [0, 2, -3]),
    ("AB", "lin_space", [2.0, -1.0, 4], {}, [2, 1, 0, -1]),
    ("AB", "lin_space", [], {"floats": [2, 3], "integers": [1]}, [2]),
    ("B", (20, 4), [0.0, 1.0, 3], {}, [0, 0.5, 1]),
    ("AB", "fill", [[2, 1], 3.0], {}, [[3], [3]]),
    ("AB", "fill", [[2]], {"floats": [4]}, [4, 4]),
    ("AB", "matrix_diag_part", [X], {}, X.diagonal(0, 1, 2)),
    (
        "AB",
        "maxpool3dnew",
        [VOLUMES],
        {"integers": [2, 3, 2, 2, 1, 1, 1, 0, 1, 1, 1, 2, 0, 0, 0]},
        F.max_pool3d(TV, (2, 3, 2), (2, 1, 1), (1, 0, 1), (1, 1, 2)),
    ),
    (
        "AB",
        "avgpool3dnew",
        [np.moveaxis(VOLUMES, 1, -1)],
        {"integers": [3, 3, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 0, 1]},
        F.avg_pool3d(TV, (3, 3, 1), 1, (1, 1, 0), count_include_pad=False).movedim(1, -1),
    ),
    (
        "B",
        "avgpool3dnew",
        [VOLUMES],
        {"integers": [2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 0, 1]},
        F.avg_pool3d(TV, 2, 2, 1),
    ),
    ("AB", "space_to_batch", [LAST, [3, 2], [[0, 0], [1, 0]]], {}, _phases(3, 2)),
    ("B", "space_to_batch", [LAST, [[0, 0], [1, 0]]], {"integers": [2]}, _phases(2, 2)),
    ("AB", "batch_to_space_nd", [_phases(3, 2), [3, 2], [[0, 2], [1, 0]]], {}, LAST[:, :4]),
    ("AB", "space_to_depth", [LAST[:, :, :4]], {"integers": [2, 1]}, DEEP),
    ("AB", "depth_to_space", [DEEP.transpose(0, 3, 1, 2)], {"integers": [2, 0]}, IMAGES[..., :4]),
]


@pytest.mark.parametrize(("layouts", "op", "inputs", "settings", "expected"), OPS)
def test_ops(layouts, op, inputs, settings, expected, tmp_path):
    for layout in layouts:
        writer = Writer(layout)
        writer.node(op, *map(writer.variable, inputs), **settings)
        graph = gl.samediff.load(writer.save(tmp_path))
        for found in (graph(), runtime(saved(graph, tmp_path))[0]):
            assert_close(np.asarray(found, np.float32), np.asarray(expected, np.float32))


def test_every_legacy_number_names_an_op(tmp_path):
    for (layout, type, number), (family, name) in LEGACY.items():
        if name == "lin_space":  # it takes no array, and is among OPS
            continue
        writer, binary = Writer(layout), (layout, type) in (("A", 5), ("B", 14), ("B", 15))
        writer.node((type, number), *map(writer.variable, [X, X[0]][: 1 + binary]), scalar=0.5)
        found = gl.samediff.load(writer.save(tmp_path))()
        assert found.shape == (() if family == "reduce" else X.shape)
        if family == "plain" and hasattr(torch, name):
            assert_close(
                np.float32(found),
                getattr(torch, name)(*map(torch.tensor, [X, X[0]][: 1 + binary])).float().numpy(),
            )


def _nested(writer, rng, depth):
    """A random function of two values, both as nodes and in PyTorch."""
    kind = rng.choice(["ops", "cond", "loop", "both"]) if depth else "ops"
    number = rng.uniform(0.3, 0.9)
    weight = writer.variable(np.float32(number))  # read inside without an Enter or a Switch
    if kind == "ops":
        return (
            lambda x: [writer.node("tanh", writer.node("add", *x)), writer.node("multiply", x[0], weight)],
            lambda x: [torch.tanh(x[0] + x[1]), x[0] * number],
        )
    (first, first_oracle), (second, second_oracle) = (_nested(writer, rng, depth - 1) for _ in range(2))
    if kind == "both":
        return lambda x: second(first(x)), lambda x: second_oracle(first_oracle(x))
    if kind == "cond":
        total = (6, 0) if writer.newer else (1, 1)
        return (
            lambda x: writer.cond(writer.node("less", writer.node(total, x[0]), weight), first, second, x),
            lambda x: first_oracle(x) if x[0].sum() < number else second_oracle(x),
        )
    trips = int(rng.integers(3))
    zero, one, limit = (writer.variable(np.float32(n)) for n in (0, 1, trips))

    def oracle(x):
        for _ in range(trips):
            x = first_oracle(x)
        return x

    return lambda x: writer.while_loop(
        lambda state: writer.node("less", state[0], limit),
        lambda state: [writer.node("add", state[0], one), *first(state[1:])],
        [zero, *x],
    )[1:], oracle


def _nested_file(seed, depth=3):
    rng, writer = np.random.default_rng(seed), Writer("AB"[seed % 2], big_endian=seed % 3 == 0)
    inputs = rng.normal(size=(2, 3)).astype(np.float32)
    build, oracle = _nested(writer, rng, depth)
    writer.node(
        "add", *build([writer.variable(x, name) for x, name in zip(inputs, "ab", strict=True)]), name="out"
    )
    rng.shuffle(writer.nodes)
    return writer, inputs, oracle


@pytest.mark.parametrize("seed", [*range(6), *slow(*range(6, 40))])
def test_nested_branches_and_loops_run_differentiate_and_export(seed, tmp_path, mode):
    writer, inputs, oracle = _nested_file(seed)
    graph, tensors = (
        gl.samediff.load(writer.save(tmp_path)).extract(["out"]),
        torch.tensor(inputs, requires_grad=True),
    )
    expected = sum(oracle(list(tensors))).square().sum()
    value, grads = mode(gl.value_and_grad(lambda graph: (graph() ** 2).sum()))(graph)
    assert_close(value, expected.detach().numpy())
    assert_close(gl.stack([grads["a"], grads["b"]]), torch.autograd.grad(expected, tensors)[0].numpy())
    # With inputs, because ONNX Runtime 1.32 can crash as it folds nested branches on constants.
    fed = saved(gl.trace(lambda a, b: graph(a=a, b=b), *inputs), tmp_path)
    assert_close(np.square(runtime(fed, *inputs)[0]).sum(), expected.detach().numpy())


def test_a_constant_branch_and_two_branches_on_one_predicate(tmp_path, mode):
    writer = Writer()
    x, ten = writer.placeholder("x", []), writer.variable(np.float32(10))
    flag = writer.node("less", x, ten)
    y = writer.cond(flag, lambda v: [ten], lambda v: [writer.node("neg", *v)], [x])
    writer.cond(flag, lambda v: [writer.node("square", *v)], lambda v: v, y)
    graph = mode(gl.samediff.load(writer.save(tmp_path)))
    assert (graph(1.0).item(), graph(12.0).item()) == (100, -12)


def test_a_branch_between_constants_takes_the_predicate_of_its_name_scope(tmp_path, mode):
    writer = Writer()
    for scope in "ab":
        flag = writer.placeholder(scope, [], "bool")
        writer.node("merge", writer.variable(1.0), writer.variable(2.0), name=f"{scope}/Merge")
        writer.node("switch", flag, flag, name=f"{scope}/Switch")
    graph = mode(gl.samediff.load(writer.save(tmp_path)))
    assert [x.item() for x in graph(np.array(True), np.array(False))] == [2, 1]


def test_placeholders_of_unknown_batch_stay_symbolic(tmp_path):
    writer = Writer()
    writer.node("matmul", writer.placeholder("x", [-1, 3]), writer.variable(X[0], "w"), name="y")
    graph = gl.samediff.load(writer.save(tmp_path))
    assert (graph.inputs, graph.outputs, list(graph.parameters())) == (("x",), ("y",), ["w"])
    assert graph.variables[2] is graph.variables["w"]
    for rows in (X[1].T, X[1].T[:1]):
        assert_close(runtime(saved(graph, tmp_path), rows)[0], rows @ X[0])


def test_a_written_variable_reaches_compiled_code_even_as_an_axis(tmp_path):
    writer = Writer("A")
    writer.node((1, 1), writer.variable(X, "x"), writer.variable([0], "axes"))
    graph = gl.samediff.load(writer.save(tmp_path))
    compiled = gl.jit(graph)
    assert_close(compiled(), X.sum(0))
    graph.variables["axes"], graph.variables["x"][...] = [2], 2 * X
    assert_close(compiled(), 2 * X.sum(2))
    assert list(graph.parameters()) == ["x"]


def test_all_missing_ops_are_listed_together(tmp_path):
    writer = Writer()
    writer.node((119, 20), writer.node("svd", writer.variable(X), name="first"), name="second")
    with pytest.raises(NotImplementedError, match=r"svd .*node 'first'.* number 20 \(node 'second'"):
        gl.samediff.load(writer.save(tmp_path))


def _nest(writer, x, depth):
    flag = writer.node("less", x[0], x[0])
    return writer.cond(flag, lambda v: _nest(writer, v, depth - 1), lambda v: v, x) if depth else x


def _claim(writer, x, size):
    writer.variables[0][4][0] = np.array([1, size, 1, 0, 1, 99])


FAULTS = {
    "cycle": lambda w, x: w.node("add", x, w.node("neg", 9), id=9),
    "does not exist": lambda w, x: w.node("neg", (x, 1)),
    "used twice": lambda w, x: w.node("neg", x, id=x),
    "cannot take 3 inputs": lambda w, x: w.node("add", x, x, x),
    "two sides of one Switch": lambda w, x: w.node("merge", x, w.node("neg", x)),
    "false side": lambda w, x: w.node("exit", x),
    "no LoopCond": lambda w, x: w.node(
        "next_iteration", w.node("merge", w.node("enter", x, integers=[1]), 9), id=9
    ),
    "cannot broadcast": lambda w, x: w.node("add", x, w.variable(X.T)),
    "has 96 bytes": lambda w, x: _claim(w, x, 2**40),
    "over and over": lambda w, x: w.variables.extend(w.variables * 1000),
    f"at most {DEEPEST_NESTING} deep": lambda w, x: _nest(
        w, [w.variable(np.float32(1))], DEEPEST_NESTING + 1
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_inconsistent_files(message, tmp_path):
    writer = Writer()
    x = writer.variable(X)
    writer.node("neg", x, id=100_000)
    FAULTS[message](writer, x)
    with pytest.raises(ValueError, match=message):
        gl.samediff.load(writer.save(tmp_path))


def test_the_deepest_nesting_and_a_long_chain_compile(tmp_path):
    writer = Writer()
    (x,) = _nest(writer, [writer.placeholder("x", [])], DEEPEST_NESTING)
    for _ in range(2001):
        x = writer.node("identity", x)
    graph = gl.samediff.load(writer.save(tmp_path)).extract([x])
    assert [found.item() for found in gl.jit(gl.value_and_grad(graph))(gl.asarray(3.0))] == [3, 1]


def _mutated(contents, rng):
    changed = bytearray(contents)
    if rng.random() < 0.1:
        return changed[: rng.integers(len(changed))]
    for place in rng.integers(len(changed) // 4, size=rng.integers(1, 4)) * 4:
        word = rng.choice(
            [0, 1, 2, 30, 60, 80, 90, 100, rng.integers(60), 2**31 - 1, 2**32 - 4, rng.integers(2**32)]
        )
        width = rng.choice([1, 2, 4])
        changed[place : place + width] = int(word).to_bytes(4, "little")[:width]
    return changed


def _rewired(seed, rng):
    writer = _nested_file(seed, 2)[0]
    for node in rng.choice(writer.nodes, 2):
        rng.choice(node[6])[0] = rng.choice(writer.nodes)[0]
    return writer.contents()


def _survey(files, path):
    """Any error but ValueError ends the test."""
    refused = []
    for contents in files:
        path.write_bytes(contents)
        try:
            refused.append(not str(gl.samediff.load(path)))
        except ValueError as error:
            refused.append(str(path) in str(error))
    return np.mean(refused)


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 20))])
def test_mutated_files_load_or_raise_value_error(seed, tmp_path):
    rng, writers = np.random.default_rng(seed), [_nested_file(seed, 2)[0], Writer("AB"[seed % 2])]
    for layouts, op, inputs, settings, _ in OPS[seed % 6 :: 6]:
        if "AB"[seed % 2] in layouts:
            writers[1].node(op, *map(writers[1].variable, inputs), **settings)
    mutants = [_mutated(contents, rng) for contents in map(Writer.contents, writers) for _ in range(150)]
    assert 0.2 < _survey([*mutants, *(_rewired(seed, rng) for _ in range(60))], tmp_path / "mutant.fb") < 1


@pytest.mark.slow
def test_mutated_reference_files_load_or_raise_value_error(tmp_path, rng):
    files = [path.read_bytes() for path in sorted(reference_data("samediff").rglob("*.fb"))]
    files += [path.read_bytes() for path in sorted(reference_data("samediff-ops").glob("*.fb"))]
    assert (
        0.2 < _survey((_mutated(file, rng) for file in files for _ in range(200)), tmp_path / "mutant.fb") < 1
    )
