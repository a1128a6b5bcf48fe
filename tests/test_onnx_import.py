"""Loading ONNX files: control flow, variables, other frameworks' models, and bad files."""

import io
import os
import warnings

import numpy as np
import onnx
import pytest
import torch

import gradloom as gl
from gradloom import nn, optim
from gradloom.graphs.program import DEEPEST_NESTING
from harness import assert_close, plan_of, run_python, slow
from onnx_models import model_of, runtime, saved


def _normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def _agrees(model, mode, *inputs):
    found = gl.tree.leaves(mode(gl.onnx.load(model))(*inputs))
    for result, expected in zip(found, runtime(model, *inputs), strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected, 2e-5)


LAYERS = """g (float[N, 3] x) => (float[N, 2] y) {
    a = MatMul(x, second)
    b = BatchNormalization(a, scale, bias, mean, variance)
    c = Mul(b, factor)
    d = Reshape(c, shape)
    y = Gemm(d, first)
}"""
STORED = {
    "first": _normal(4, 2), "second": _normal(3, 4), "bias": _normal(4), "scale": _normal(4, seed=1),
    "mean": _normal(4, seed=2), "variance": _normal(4) ** 2, "factor": np.float32(2), "shape": [-1, 4],
}  # fmt: skip


def test_weights_are_parameters_in_the_order_of_their_use(mode):
    graph = gl.onnx.load(model_of(LAYERS, **STORED))
    assert list(graph.parameters()) == ["second", "scale", "bias", "first"] and set(graph.variables) == set(
        STORED
    )
    compiled = mode(graph)
    for rows in (1, 5):
        assert_close(compiled(_normal(rows, 3)), runtime(model_of(LAYERS, **STORED), _normal(rows, 3))[0])
    graph.variables["factor"], graph.variables["mean"] = 3, np.zeros(4)
    changed = STORED | {"factor": np.float32(3), "mean": np.zeros(4, np.float32)}
    assert_close(compiled(_normal(5, 3)), runtime(model_of(LAYERS, **changed), _normal(5, 3))[0])


def test_gradients_in_double_precision():
    graph = gl.onnx.load(model_of(LAYERS, **STORED)).astype("float64")
    assert graph(_normal(2, 3)).dtype == "float64"
    gl.check_gradients(lambda graph, x: gl.sin(graph(x)).sum(), (graph, _normal(2, 3).astype("float64")))


def test_saving_keeps_the_nodes_and_takes_the_new_weights(tmp_path):
    graph, x = gl.onnx.load(model_of(LAYERS, opset=15, **STORED)), _normal(7, 3)
    graph.variables["second"][...] *= 2
    path = saved(graph, tmp_path)
    assert [node.op_type for node in onnx.load(path).graph.node] == [
        "MatMul",
        "BatchNormalization",
        "Mul",
        "Reshape",
        "Gemm",
    ]
    assert_close(runtime(path, x)[0], graph(x))
    assert_close(runtime(saved(graph.extract(["b"]), tmp_path), x)[0], graph.run({"x": x}, ["b"])[0])
    assert "first" not in gl.onnx.load(path).variables


def test_half_precision_is_computed_in_single_and_saved_as_it_was(tmp_path):
    weight, x = np.float16([1.5, 2]), np.float16([3, 4])
    graph = gl.onnx.load(model_of("g (float16[2] x) => (float16[2] y) { y = Mul(x, w) }", w=weight))
    assert graph(x).dtype == "float32" and graph(x).tolist() == [4.5, 8]
    assert runtime(saved(graph, tmp_path), x)[0].dtype == "float16"


def test_a_symbol_has_one_size():
    graph = gl.onnx.load(model_of("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"))
    with pytest.raises(ValueError, match="one size for 'N', got 3 in 'a' and 1 in 'b'"):
        graph(np.ones(3), np.ones(1))


BY_SHAPE = """g (float[N, M] x) => (y) {
    shape = Shape(x)
    width = Gather(shape, one)
    thin = Equal(width, one)
    y = If(thin) <
        then_branch = t () => (a) { axes = Constant<value_ints = [1]>() a = Squeeze(x, axes) },
        else_branch = e () => (b) { b = Exp(x) }
    >
}"""


@pytest.mark.parametrize("shape", [(3, 1), (3, 2)])
def test_a_branch_on_a_shape_is_decided_before_compiling(shape):
    model = model_of(BY_SHAPE, one=1)
    _agrees(model, gl.jit, _normal(*shape))
    assert len(plan_of(gl.onnx.load(model), _normal(*shape)).kernels) == 1


CONTROL = {
    "a branch on data": """g (float[3] x) => (y) {
        total = ReduceSum(x)
        up = Greater(total, zero)
        y = If(up) <then_branch = t () => (a) <float[3] w = {1, 2, 3}> { a = Mul(x, w) },
                    else_branch = e () => (b) <float[3] w = {4, 5, 6}> { b = Div(x, w) }>
    }""",
    "a loop until done": """g (float[3] x) => (y) {
        y = Loop(, yes, x) <body = b (int64 i, bool c, float[3] v) => (bool more, float[3] w) {
            w = Mul(v, half)
            size = ReduceL2<keepdims = 0>(w)
            more = Greater(size, half)
        }>
    }""",
    "a counted loop that stacks": """g (float[3] x) => (y, all) {
        count = Size(x)
        y, all = Loop(count, , x) <body = b (int64 i, bool c, float[3] v) => (bool more, w, at) {
            more = Identity(c)
            at = Gather(v, i)
            w = Add(v, at)
        }>
    }""",
    "a loop that grows": """g (float[3] x) => (y) {
        count = Size(x)
        y = Loop(count, yes, x) <body = b (int64 i, bool c, float[?] v) => (bool more, float[?] w) {
            more = Identity(c)
            s = Sin(v)
            w = Concat<axis = 0>(v, s)
        }>
    }""",
    "a loop that fills a sequence": """g (float[3] x) => (y) {
        count = Size(x)
        empty = SequenceEmpty()
        items = Loop(count, yes, empty) <body = b (int64 i, bool c, seq(float) v) => (bool more, w) {
            more = Identity(c)
            n = Cast<to = 1>(i)
            item = Mul(x, n)
            w = SequenceInsert(v, item)
        }>
        last = SequenceErase(items)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(last)
    }""",
    "a scan along other axes": """g (float[3] x) => (last, all) {
        parts = SplitToSequence(x)
        start = SequenceAt(parts, first)
        rows = Unsqueeze(x, axes)
        last, all = Scan(start, rows) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[1] s, float[1] r) => (float[1] t, float[1] u) { t = Mul(s, r) u = Sin(t) }>
    }""",
}
CONSTANTS = {"zero": np.float32(0), "half": np.float32(0.5), "yes": True, "first": 0, "axes": [0]}


@pytest.mark.parametrize("name", CONTROL)
def test_control_flow_runs_differentiates_and_exports(name, mode, tmp_path):
    model, x = model_of(CONTROL[name], **CONSTANTS), np.float32([1.5, -0.7, 2.2])
    graph = gl.onnx.load(model)

    def total(x):
        return sum(gl.sin(y).sum() for y in gl.tree.leaves(graph(x)))

    for own in (x, -x):
        _agrees(model, mode, own)
        differences = [
            sum(
                np.sin(a).sum() - np.sin(b).sum()
                for a, b in zip(*(runtime(model, own + s) for s in (h, -h)), strict=True)
            )
            for h in np.eye(3, dtype=np.float32) / 500
        ]
        assert_close(mode(gl.grad(total))(own), np.array(differences) * 250, 1e-2)
        for kept in (graph, gl.trace(graph, x)):
            gl.onnx.save(kept, tmp_path / "again.onnx")
            assert_close(runtime(tmp_path / "again.onnx", own)[-1], runtime(model, own)[-1])


def test_the_weights_of_branches_are_trained():
    graph = gl.onnx.load(model_of(CONTROL["a branch on data"], **CONSTANTS))
    grads = gl.jit(gl.grad(lambda graph: graph(np.float32([1, 2, 3])).sum()))(graph)
    assert sorted(x.tolist() for x in grads.values()) == [[0, 0, 0], [1, 2, 3]]


def test_loops_compile_as_loops_and_only_once():
    for name, loop in (("a loop until done", "while"), ("a counted loop that stacks", "scan")):
        graph = gl.jit(gl.onnx.load(model_of(CONTROL[name], **CONSTANTS)))
        assert loop in gl.explain(graph, _normal(3))
        graph(_normal(3) * 9)
        assert graph.compilations == 1


def test_a_stack_of_unknown_length_runs_eagerly_and_says_why_it_does_not_compile():
    model = model_of(
        """g (float[1, 1] x) => (y, all) {
        y, all = Loop(, yes, x) <body = b (int64 i, bool c, float[1, 1] v) => (bool more, w, u) {
            w = Mul(v, half)
            u = Identity(w)
            more = Greater(w, half)
        }>}""",
        **CONSTANTS,
    )
    x = np.float32([[9]])
    _agrees(model, lambda graph: graph, x)
    with pytest.raises(gl.TracingError, match=r"\(Loop\): it stacks an output .* outside gl\.jit"):
        gl.jit(gl.onnx.load(model))(x)


@pytest.mark.parametrize(
    ("op", "gates", "settings"),
    [
        ("RNN", 1, 'activations = ["LeakyRelu", "Tanh"], activation_alpha = [0.3]'),
        ("GRU", 3, "linear_before_reset = 1"),
        ("GRU", 3, "clip = 0.7"),
        ("LSTM", 4, "input_forget = 1"),
        ("LSTM", 4, "clip = 0.7"),
    ],
)
def test_recurrent_layers_with_lengths_in_both_directions(op, gates, settings, mode):
    more, stored = ", c, p" * (op == "LSTM"), {"c": _normal(2, 3, 4, seed=1), "p": _normal(2, 12)}
    stored |= {
        "w": _normal(2, 4 * gates, 2),
        "r": _normal(2, 4 * gates, 4),
        "b": _normal(2, 8 * gates),
        "h": _normal(2, 3, 4),
    }
    text = f"""g (float[5, 3, 2] x, int32[3] n) => (y, last) {{
        y, last = {op}<hidden_size = 4, direction = "bidirectional", {settings}>(x, w, r, b, n, h{more}) }}"""
    _agrees(model_of(text, **stored), mode, _normal(5, 3, 2), np.int32([5, 1, 3]))


def test_local_response_norm_takes_an_empty_batch(mode):
    model, x = model_of("g (float[n, 3, 2, 2] x) => (y) { y = LRN <size = 3> (x) }"), _normal(0, 3, 2, 2)
    assert mode(gl.onnx.load(model))(x).shape == runtime(model, x)[0].shape


# opset, the node, and its other inputs
OLDER = [
    (9, "Softmax<axis = 1>(x)", {}),
    (9, "Slice<starts = [1], ends = [9], axes = [2]>(x)", {}),
    (9, "Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 2.0>(x)", {}),
    (9, "Clip<min = -0.5>(x)", {}),
    (9, "Unsqueeze<axes = [0, 5]>(x)", {}),
    (9, 'Upsample<mode = "linear">(x, a)', {"a": np.float32([1, 1, 2, 1.5])}),
    (10, "Resize(x, a)", {"a": np.float32([1, 1, 3, 2])}),
    (11, "ReduceSum<axes = [-1, 1], keepdims = 0>(x)", {}),
    (11, "Hardmax<axis = 2>(x)", {}),
    (
        11,
        "ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 2], output_padding = [1, 1]>(x, a)",
        {"a": _normal(4, 3, 2, 3)},
    ),
    (11, 'ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, a)', {"a": _normal(4, 1, 3, 3)}),
    (16, 'GridSample<mode = "bicubic", padding_mode = "reflection">(x, a)', {"a": _normal(2, 3, 3, 2)}),
    (16, 'GridSample<padding_mode = "border", align_corners = 1>(x, a)', {"a": _normal(2, 3, 3, 2)}),
    (18, "AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1>(x)", {}),
    (18, "Slice(x, a, b, c, d)", {"a": [-99], "b": [-99], "c": [3], "d": [-1]}),
]


@pytest.mark.parametrize(("opset", "node", "stored"), OLDER)
def test_forms_that_the_node_cases_lack(opset, node, stored, mode):
    _agrees(
        model_of(f"g (float[2, 4, 5, 6] x) => (y) {{ y = {node} }}", opset, **stored),
        mode,
        _normal(2, 4, 5, 6),
    )


def test_a_convolution_in_three_dimensions(mode):
    text = """g (float[2, 4, 5, 6, 4] x) => (y) {
        y = Conv<group = 2, strides = [2, 1, 2], pads = [1, 0, 1, 2, 1, 0]>(x, w) }"""
    _agrees(model_of(text, w=_normal(6, 2, 3, 2, 2)), mode, _normal(2, 4, 5, 6, 4))


FUNCTIONS = """g (float[3] x) => (y) { a = own.Twice<slope = 0.5>(x, w) y = own.Bend(a) }
<domain: "own", opset_import: ["" : 18, "own" : 1]>
Twice <slope> (x, w) => (y) { a = own.Bend<alpha: float = @slope>(x) y = Mul(a, w) }
<domain: "own", opset_import: ["" : 18]>
Bend <alpha: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""


def test_local_functions(mode):
    graph = gl.onnx.load(model_of(FUNCTIONS, domains=', "own" : 1', w=np.float32([1, 2, 3])))
    value, grads = mode(gl.value_and_grad(lambda graph: graph(np.float32([1, -8, -16])).sum()))(graph)
    assert value.item() == 1 - 2 - 6 and grads["w"].tolist() == [1, -1, -2]


class Lstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = torch.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), torch.nn.GRU(8, 3)
        self.norms = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.Tanh(), torch.nn.LayerNorm(3))

    def forward(self, x):
        return self.norms(self.gru(self.lstm(x)[0])[0])


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.step = (torch.nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        h = self.left(x) if bool(x.sum() > 0) else self.right(x)
        for row in range(x.shape[1]):
            h = torch.tanh(self.step(h) + x[:, row].unsqueeze(1))
        while bool(h.abs().max() > 0.1):
            h = h * torch.sigmoid(self.step(h))
        return h


class Functional(Scripted):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.left(x).sin(), lambda x: self.right(x), (self.step(x),))


def _exported(model, x, **options):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if options["dynamo"]:
            return torch.onnx.export(model, (x,), verbose=False, **options).model_proto
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, **options)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize(
    ("kind", "dynamo"),
    [
        (Lstm, False),
        (Scripted, False),
        *(pytest.param(k, True, marks=pytest.mark.slow) for k in (Lstm, Functional)),
    ],
)
def test_pytorchs_models_give_pytorchs_gradients(kind, dynamo, mode):
    torch.manual_seed(0)
    model, x = kind().eval(), _normal(2, 5, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = torch.jit.script(model) if kind is Scripted else model
    options = (
        {"optimize": False} if dynamo else {"do_constant_folding": False}
    )  # so that weights keep their names
    graph = gl.onnx.load(_exported(source, torch.tensor(x), dynamo=dynamo, **options))
    assert set(graph.parameters()) == set(dict(model.named_parameters()))
    gradient = mode(gl.grad(lambda graph, x: gl.sin(3 * graph(x)).sum(), (0, 1)))
    for own in (x, -x):
        inputs = {"x": torch.tensor(own, requires_grad=True), **dict(model.named_parameters())}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = torch.autograd.grad(
                torch.sin(3 * model(inputs["x"])).sum(), [*inputs.values()], materialize_grads=True
            )
        by_name, by_input = gradient(graph, own)
        for name, wanted in zip(inputs, expected, strict=True):
            assert_close((by_name | {"x": by_input})[name], wanted.numpy(), 2e-4)


@pytest.mark.slow
def test_the_scale_that_pytorch_stores_for_attention_is_not_trained():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16).eval()
    graph = gl.onnx.load(_exported(layer, torch.tensor(_normal(5, 2, 8)), dynamo=True))
    assert min(x.size for x in graph.parameters().values()) == 8


def _kernels(plan):
    return [
        kernel for kernel in plan.kernels if any(node.primitive.name == "contract" for node in kernel.nodes)
    ]


def _check_frozen(model, trained, inputs, products):
    """`products` is how many of them the backward pass may add."""
    optimizer, before = optim.AdamW(model, 0.01), model.state_dict()

    def loss(model, *inputs):
        return (model(*inputs) ** 2).mean()

    def step(*inputs):
        optimizer.step(gl.grad(loss)(model, *inputs))

    assert len(_kernels(plan_of(step, *inputs))) == len(_kernels(plan_of(model, *inputs))) + products
    gl.jit(step)(*inputs)
    changed = {
        name
        for name, x in model.state_dict().items()
        if np.asarray(x).tobytes() != np.asarray(before[name]).tobytes()
    }
    assert changed == set(trained)


def test_frozen_variables_keep_their_bits_and_get_no_backward_kernel():
    model = nn.Sequential(gl.onnx.load(model_of(LAYERS, **STORED)).requires_grad_(False), nn.Linear(2, 3))
    model[0].variables["first"].requires_grad_()
    _check_frozen(model, ["0.first", "1.weight", "1.bias"], [_normal(8, 3)], products=3)


@pytest.mark.slow
def test_minilm_matches_onnx_runtime_and_trains_its_last_block_alone():
    from fine_tune_onnx import REPOSITORY, Classifier, encode, hf_hub_download

    model, path = Classifier(), hf_hub_download(REPOSITORY, "onnx/model.onnx")
    encoder = gl.jit(model.encoder)
    for texts in (["One sentence."], ["A rather longer sentence than the other one is.", "Short."]):
        tokens, mask = encode(texts)
        expected = runtime(path, tokens, mask, 0 * tokens)[0]
        np.testing.assert_allclose(encoder(tokens, mask, 0 * tokens), expected, rtol=0, atol=1e-4)
    assert "call-back" not in gl.explain(encoder, tokens, mask, 0 * tokens)
    for length in 7, 19:
        encoder(*np.ones((3, length % 4, length), np.int64))
    assert encoder.compilations == 2
    assert len(model.parameters()) == 16 + 2
    # Seven weights' gradients; the inputs' of four of those layers. Attention has a kernel of its own.
    _check_frozen(model, model.parameters(), [tokens, mask], products=7 + 4)


def test_arithmetic_on_shapes_leaves_sizes_free():
    text = """g (float[batch, past, 4] cache, float[batch, new, 4] x) => (y, grown) {
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        two = Constant<value_ints = [2]>()
        rest = Constant<value_ints = [-1]>()
        grown = Concat<axis = 1>(cache, x)
        shape = Shape(grown)
        total = Gather(shape, one)
        places = Range(zero, total, one)
        floats = Cast<to = 1>(places)
        column = Unsqueeze(floats, rest)
        count = Cast<to = 1>(total)
        scaled = Div(column, count)
        placed = Add(grown, scaled)
        size = ReduceProd<keepdims = 1>(shape)
        half = Div(size, two)
        wanted = Concat<axis = 0>(half, rest)
        unknown = Equal(wanted, rest)
        pairs = Where(unknown, two, wanted)
        y = Reshape(placed, pairs)
    }"""
    model = model_of(text)
    jitted = gl.jit(gl.onnx.load(model))
    for batch, past, new in (2, 3, 4), (3, 7, 2), (5, 2, 9), (2, 30, 3):
        inputs = _normal(batch, past, 4), _normal(batch, new, 4)
        for ours, expected in zip(jitted(*inputs), runtime(model, *inputs), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-6)
    assert jitted.compilations == 2


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_leaves_sizes_free(mode):
    text = f"""g (float[batch, 2, height, width] x) => (y) {{
        scales = Constant<value_floats = [1.0, 1.0, 2.0, 0.5]>()
        scaled = Resize<mode = "{mode}">(x, , scales)
        shape = Shape(x)
        y = Resize<mode = "{mode}">(scaled, , , shape)
    }}"""
    model = model_of(text)
    jitted = gl.jit(gl.onnx.load(model))
    for shape in (2, 2, 4, 8), (3, 2, 7, 6), (5, 2, 3, 12):
        x = _normal(*shape)
        np.testing.assert_allclose(jitted(x), runtime(model, x)[0], atol=1e-5)
    assert jitted.compilations == 2


def test_all_that_is_missing_is_listed_together():
    text = """g (float[3] x, string[1] words) => (y) {
        [first] a = other.Mystery(x)
        [second] b = other.Mystery(a)
        [narrow] c = Cast<to = 17>(b)
        y = If(yes) <then_branch = t () => (d) { [inner] d = StringNormalizer(words) },
                     else_branch = e () => (f) { f = Identity(c) }>
    }"""
    with pytest.raises(NotImplementedError) as caught:
        gl.onnx.load(model := model_of(text, domains=', "other" : 1', yes=True))
    wanted = [
        "other.Mystery (node 'first' and 1 more)",
        "float8e4m3fn (node 'narrow')",
        "StringNormalizer (node 'inner')",
        "'words'",
    ]
    assert all(part in str(caught.value) for part in wanted) and not gl.onnx.backend.is_compatible(model)


def _branches(depth):
    inner = "Identity(x)" if depth == 1 else _branches(depth - 1)
    return f"""If(yes) <then_branch = t () => (a{depth}) {{ a{depth} = {inner} }},
                        else_branch = e () => (b) {{ b = Neg(x) }}>"""


def _functions(count, last):
    calls = [*(f"a = own.F{n + 1}(x) b = own.F{n + 1}(a) y = own.F{n + 1}(b)" for n in range(count)), last]
    head = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    return (
        "y = own.F0(x) }"
        + "".join(f"\n{head} F{n} (x) => (y) {{ {body} }}" for n, body in enumerate(calls))[:-1]
    )


FAULTS = [
    ("cycle", "a = Add(x, y) y = Neg(a)"),
    ("reads 'z'", "y = Neg(z)"),
    ("'y' is defined twice", "y = Neg(x) y = Abs(x)"),
    ("reads 'y'", "a = Neg(x)"),
    ("needs its input 'B'", "y = Add(x)"),
    ("has no attribute 'alpha'", "y = Neg<alpha = 1.0>(x)"),
    ("needs the attribute 'axis' as int", "y = Concat<axis = 1.5>(x)"),
    (f"at most {DEEPEST_NESTING} deep", f"y = {_branches(DEEPEST_NESTING + 1)}"),
    (f"at most {DEEPEST_NESTING} deep", _functions(2, "y = own.F0(x)")),
    ("at most 1,000,000 nodes", _functions(20, "y = Neg(x)")),
]


@pytest.mark.parametrize(("message", "nodes"), FAULTS, ids=range(len(FAULTS)))
def test_inconsistent_graphs(message, nodes):
    with pytest.raises(ValueError, match=message):
        gl.onnx.load(model_of(f"g (float[3] x) => (y) {{ {nodes} }}", domains=', "own" : 1', yes=True))


def test_an_error_while_running_names_the_node():
    graph = gl.onnx.load(model_of("g (float[N] x) => (y) { [joiner] y = Add(x, w) }", w=_normal(3)))
    with pytest.raises(ValueError, match=r"node 'joiner' \(Add\): .*\(4,\) and \(3,\)"):
        graph(_normal(4))


def test_truncated_files_and_sizes_that_a_file_does_not_hold(tmp_path):
    model, path = model_of(LAYERS, **STORED), tmp_path / "model.onnx"
    contents = model.SerializeToString()
    model.graph.initializer[0].dims[0] = 2**40
    for broken in [*(contents[:size] for size in range(len(contents))), model.SerializeToString()]:
        path.write_bytes(broken)
        with pytest.raises(ValueError, match=r"model\.onnx: "):
            gl.onnx.load(path)


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 10))])
def test_mutated_files_load_or_raise_value_error(seed, tmp_path):
    rng, path, outcomes = np.random.default_rng(seed), tmp_path / "model.onnx", set()
    models = [model_of(text, **CONSTANTS) for text in CONTROL.values()]
    for model in [
        *models,
        model_of(LAYERS, **STORED),
        model_of(FUNCTIONS, domains=', "own" : 1', w=_normal(3)),
    ]:
        for _ in range(120):
            contents = bytearray(model.SerializeToString())
            contents[rng.integers(len(contents))] = rng.choice([rng.integers(256), rng.integers(12)])
            path.write_bytes(contents)
            try:
                outcomes.add(bool(str(gl.onnx.load(path))))
            except ValueError:
                outcomes.add(False)
    assert outcomes == {False, True}


@pytest.fixture
def external(tmp_path):
    """Writes a model whose weight has the given entries, in a folder beside a secret."""
    (folder := tmp_path / "model").mkdir()
    for path in (tmp_path / "secret", folder / "weights"):
        path.write_bytes(np.float32([1, 2, 3, 4]).tobytes())

    def write(**entries):
        model = model_of("g (float[2] x) => (y) { y = Add(x, w) }")
        weight = model.graph.initializer.add(name="w", data_type=1, dims=[2], data_location=1)
        for key, value in entries.items():
            weight.external_data.add(key=key, value=str(value))
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    return write


def test_external_data(external, tmp_path):
    path = external(location="weights", offset=4, length=8)
    assert gl.onnx.load(path)(np.zeros(2)).tolist() == [2, 3]
    (cache := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (cache / name).symlink_to(path.with_name(name))
    assert gl.onnx.load(cache / "model.onnx")(np.zeros(2)).tolist() == [2, 3]
    with pytest.raises(ValueError, match="load the model by its path"):
        gl.onnx.load(onnx.load(path, load_external_data=False))


def test_external_data_stays_in_the_models_folder(external, tmp_path):
    (tmp_path / "model" / "link").symlink_to(tmp_path / "secret")
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    for location in ("../secret", tmp_path / "secret", "link", "up/secret"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            gl.onnx.load(external(location=location))
    os.mkfifo(tmp_path / "model" / "pipe")
    for location in ("pipe", "absent", ""):
        with pytest.raises(ValueError, match="no such file"):
            gl.onnx.load(external(location=location))
    for entries in ({"offset": 12}, {"offset": -4}, {"length": 2**40}):
        with pytest.raises(ValueError, match="needs 8 bytes"):
            gl.onnx.load(external(location="weights", **entries))


def test_the_extra_is_imported_only_on_use_and_named_if_absent():
    script = """
        import sys
        import gradloom as gl
        assert "onnx" not in sys.modules
        sys.modules["onnx"] = None
        try:
            gl.onnx
        except ImportError as error:
            print(error)
    """
    assert "pip install 'gradloom[onnx]'" in run_python(script)
