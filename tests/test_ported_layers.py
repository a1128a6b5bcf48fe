"""The layers that ports from PyTorch need, against PyTorch: eager, compiled, mapped and on the GPU."""

import copy
import inspect
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn
from harness import assert_close, slow
from test_layers import compare

VOLUME, IMAGE, SIGNAL = (4, 5, 4, 6), (4, 7, 6), (4, 9)


def normal(*shape):
    return lambda rng, batch: rng.normal(size=(batch, *shape))


def tied(*shape):
    return lambda rng, batch: rng.integers(0, 3, (batch, *shape)).astype(float)


def shared(*shape):
    return lambda rng, batch: rng.normal(size=shape)


def uniform(low, high, *shape):
    return lambda rng, batch: rng.uniform(low, high, (batch, *shape))


def whole(low, high, *shape):
    return lambda rng, batch: rng.integers(low, high, (batch, *shape))


def ctc(**options):
    def loss(f, logits, *rest):
        return f.ctc_loss(f.log_softmax(logits.swapaxes(0, 1), 2), *rest, **options)

    return loss


def functions(f):
    """The library's own namespace, with Gradloom's order of arguments."""
    return gl if f is nn.functional else TorchFunctions


class TorchFunctions:
    median, histc, quantile = torch.median, torch.histc, torch.quantile

    def scatter_reduce(x, indices, values, reduce, axis=0, include_self=True):
        if indices.ndim == 1:
            indices = indices[:, None].expand(values.shape)
        return torch.scatter_reduce(x, axis, indices, values, reduce, include_self=include_self)


def top(name, *settings, **options):
    return lambda f, *x: getattr(functions(f), name)(*x, *settings, **options)


def call(name, *settings, **options):
    return lambda f, *x: getattr(f, name)(*x, *settings, **options)


# A function of either library's `functional`, and what makes each of its operands for a size of batch.
CASES = {
    "conv3d": (
        call("conv3d", (2, 1, 2), (1, 0, 1), (2, 1, 1), 2),
        [normal(*VOLUME), shared(6, 2, 2, 3, 2), shared(6)],
    ),
    "conv3d same": (call("conv3d", padding="same"), [normal(*VOLUME), shared(2, 4, 3, 1, 3)]),
    "conv_transpose1d": (call("conv_transpose1d", None, 1, 1, 2, 2, 3), [normal(*SIGNAL), shared(4, 3, 2)]),
    "conv_transpose3d": (
        call("conv_transpose3d", (2, 1, 2), (1, 0, 1), (1, 0, 0), 2, (1, 2, 1)),
        [normal(*VOLUME), shared(4, 1, 3, 2, 2), shared(2)],
    ),
    "max_pool1d": (call("max_pool1d", 3, 2, 1, 2, return_indices=True), [tied(*SIGNAL)]),
    "max_pool2d": (call("max_pool2d", (3, 2), 2, 1, 1, True, True), [tied(*IMAGE)]),
    "max_pool3d": (call("max_pool3d", (2, 3, 2), 2, 1, (2, 1, 1), True), [tied(*VOLUME)]),
    "max_pool3d indices": (call("max_pool3d", 2, (2, 1, 2), 1, return_indices=True), [tied(*VOLUME)]),
    "max_unpool2d": (
        lambda f, x: f.max_unpool2d(*f.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
        [tied(*IMAGE)],
    ),
    "avg_pool3d": (call("avg_pool3d", (3, 2, 3), 2, 1, True, False), [normal(*VOLUME)]),
    "adaptive_avg_pool3d": (call("adaptive_avg_pool3d", (2, None, 3)), [normal(*VOLUME)]),
    "adaptive_max_pool1d": (call("adaptive_max_pool1d", 12), [tied(*SIGNAL)]),
    "adaptive_max_pool3d": (call("adaptive_max_pool3d", (3, 1, 2), True), [tied(*VOLUME)]),
    "bicubic": (call("interpolate", None, (1.7, 0.6), "bicubic"), [normal(*IMAGE)]),
    "aligned bicubic": (call("interpolate", (9, 1), None, "bicubic", True), [normal(*IMAGE)]),
    "antialiased bicubic": (call("interpolate", (3, 8), mode="bicubic", antialias=True), [normal(*IMAGE)]),
    "antialiased and aligned": (call("interpolate", 3, None, "bilinear", True, None, True), [normal(*IMAGE)]),
    "recomputed scale": (call("interpolate", None, 1.7, "linear", None, True), [normal(*SIGNAL)]),
    "nearest-exact": (call("interpolate", (5, 11), mode="nearest-exact"), [normal(*IMAGE)]),
    "area": (call("interpolate", (2, 4), mode="area"), [normal(*IMAGE)]),
    **{
        f"grid_sample {mode} {padding}": (
            call("grid_sample", mode, padding, (row + column) % 2 == 1),
            [normal(*IMAGE), uniform(-2, 2, 3, 5, 2)],
        )
        for row, mode in enumerate(["bilinear", "nearest", "bicubic"])
        for column, padding in enumerate(["zeros", "border", "reflection"])
    },
    "transformed volume": (
        lambda f, x, theta: f.grid_sample(x, f.affine_grid(theta, x.shape, False), align_corners=False),
        [normal(*VOLUME), normal(3, 4)],
    ),
    "affine_grid": (lambda f, theta: f.affine_grid(theta, (theta.shape[0], 1, 3, 4), True), [normal(2, 3)]),
    "unfold": (call("unfold", (2, 3), (2, 1), 1, (1, 2)), [normal(*IMAGE)]),
    "fold": (call("fold", (4, 5), 2, (2, 1), (0, 1), (1, 2)), [normal(8, 6)]),
    "pixel_shuffle": (call("pixel_shuffle", 2), [normal(8, 2, 3)]),
    "pixel_unshuffle": (call("pixel_unshuffle", 2), [normal(3, 2, 4, 6)]),
    "instance_norm": (
        lambda f, x, weight, bias: f.instance_norm(x, None, None, weight, bias),
        [normal(*IMAGE), shared(4), shared(4)],
    ),
    "ctc_loss": (ctc(), [normal(9, 4), whole(1, 3, 3), whole(6, 10), whole(0, 4)]),
    "impossible ctc_loss": (
        ctc(blank=3, reduction="none", zero_infinity=True),
        [normal(5, 4), whole(0, 2, 4), whole(1, 6), whole(2, 5)],
    ),
    "median": (top("median"), [tied(6)]),
    "median along an axis": (top("median", 1, True), [tied(6, 3)]),
    "quantile": (top("quantile", 0.3, 0, True), [normal(5)]),
    "quantiles": (
        lambda f, x, q: functions(f).quantile(x, q, 1),
        [normal(6, 2), lambda rng, batch: rng.random(3)],
    ),
    **{
        f"{way} quantile": (top("quantile", 0.35, None, True, interpolation=way), [normal(5)])
        for way in ("lower", "higher", "nearest", "midpoint")
    },
    **{
        f"scatter {way}": (top("scatter_reduce", way, 1), [tied(4, 2), whole(0, 3, 5, 2), tied(5, 2)])
        for way in ("sum", "mean", "prod", "amax", "amin")
    },
    **{
        f"scatter {way} of rows alone": (
            top("scatter_reduce", way, include_self=False),
            [shared(5, 3), whole(0, 2), normal(3)],
        )
        for way in ("sum", "mean", "prod", "amax", "amin")
    },
}


def operands(case, batch):
    rng = np.random.default_rng(batch)
    return [make(rng, batch) for make in CASES[case][1]]


def is_float(x):
    return np.asarray(x).dtype.kind == "f"


def expected_of(function, arrays):
    """PyTorch's results, then the gradients of the first under a random cotangent, and that cotangent."""
    tensors = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    results = function(F, *tensors)
    results = results if isinstance(results, tuple) else [results]
    cotangent = np.random.default_rng(0).normal(size=results[0].shape)
    wanted = [x for x in tensors if x.requires_grad]
    gradients = torch.autograd.grad(results[0], wanted, torch.tensor(cotangent), materialize_grads=True)
    return [x.detach().numpy() for x in (*results, *gradients)], cotangent


def with_gradients(function):
    def run(cotangent, *arrays):
        def weighted(*x):
            results = gl.tree.leaves(function(nn.functional, *x))
            return (results[0] * cotangent).sum(), results

        floats = [place for place, x in enumerate(arrays) if x.dtype.kind == "f"]
        gradients, results = gl.grad(weighted, floats, has_aux=True)(*arrays)
        return [*results, *gradients]

    return run


def assert_same(found, expected):
    for actual, reference in zip(found, expected, strict=True):
        actual = np.asarray(actual.to_device("cpu"))
        np.testing.assert_allclose(actual, reference, rtol=1e-9, atol=1e-10, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_eager_and_mapped(case):
    function, arrays = CASES[case][0], operands(case, 2)
    expected, cotangent = expected_of(function, arrays)
    assert_same(with_gradients(function)(cotangent, *arrays), expected)
    others = [x * 0.9 if is_float(x) else x for x in arrays]
    both = [np.stack(pair) for pair in zip(arrays, others, strict=True)]
    mapped = gl.vmap(with_gradients(function))(np.stack([cotangent] * 2), *both)
    assert_same(mapped, map(np.stack, zip(expected, expected_of(function, others)[0], strict=True)))


# Compiling takes far longer, so each family sends one case.
COMPILED = ["conv3d", "max_pool1d", "scatter amax of rows alone"]
MORE_COMPILED = ["conv_transpose3d", "avg_pool3d", "adaptive_max_pool1d", "bicubic", "fold", "ctc_loss"]
OTHERS = ["max_pool3d indices", "instance_norm", "grid_sample bilinear zeros", "median", "quantiles"]


@pytest.mark.parametrize("case", [*COMPILED, *slow(*MORE_COMPILED)])
def test_compiled_once_for_any_batch(case):
    function = CASES[case][0]
    run = gl.jit(with_gradients(function))
    for batch in (2, 3, 11):
        expected, cotangent = expected_of(function, operands(case, batch))
        assert_same(run(cotangent, *operands(case, batch)), expected)
    assert run.compilations == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS)
def test_compiled(case):
    function, arrays = CASES[case][0], operands(case, 2)
    expected, cotangent = expected_of(function, arrays)
    assert_same(gl.jit(with_gradients(function))(cotangent, *arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPILED + MORE_COMPILED + OTHERS)
def test_on_the_gpu(case, cuda):
    """Eagerly, where each tensor that a function makes must find the device for itself."""
    function, arrays = CASES[case][0], operands(case, 2)
    expected, cotangent = expected_of(function, arrays)
    moved = [gl.asarray(x, device=cuda) for x in (cotangent, *arrays)]
    assert_same(gl.tree.leaves(function(nn.functional, *moved[1:]))[:1], expected[:1])
    assert_same(with_gradients(function)(*moved), expected)


ROWS, SIGNS = (5, 6), np.array([1.0, -1, -1, 1, -1])
SHARES = np.random.default_rng(3).random(ROWS)
LABELS = np.array([5, 0, 2, 2, 1])
LISTED = np.array(
    [[3, 0, -1, 1, 0, 0], [-1] * 6, [0, 1, 2, 3, 4, 5], [2, 2, -1, 0, 0, 0], [5, -1, 0, 0, 0, 0]]
)
SOURCE, TARGET, FUTURE = (2, 5, 6), (2, 4, 6), np.triu(np.ones((4, 4), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [2]])


def transformer(lib):
    return lib.Transformer(6, 2, 2, 2, 7, 0.0, batch_first=True)


def decoder(lib):
    return lib.TransformerDecoder(
        lib.TransformerDecoderLayer(6, 3, 7, 0.0, "gelu", 1e-3, False, True, False), 2
    )


# A module's name, its settings, and its inputs or their shapes.
MODULES = [
    ("Conv3d", (4, 2, 3, 1, 1, 1, 2, True, "reflect"), [(2, *VOLUME)]),
    ("Conv3d", (4, 2, 2), [VOLUME]),
    ("ConvTranspose1d", (4, 2, 3, 2, 1, 1), [SIGNAL]),
    ("ConvTranspose3d", (4, 2, 2, 2), [VOLUME]),
    ("MaxPool3d", (2, None, 0, 1, False, True), [VOLUME]),
    ("MaxUnpool1d", (3, 2, 1), [(2, 3), np.array([[0, 2, 4], [1, 2, 3]])]),
    ("AvgPool3d", (2, 1, 1, False, True, 3), [VOLUME]),
    ("AdaptiveAvgPool3d", (1,), [VOLUME]),
    ("AdaptiveMaxPool2d", ((3, None),), [IMAGE]),
    ("Upsample", (None, 1.5, "bicubic", None, True), [(2, *IMAGE)]),
    ("Unfold", (2, 2), [IMAGE]),
    ("Fold", (3, 2), [(8, 4)]),
    ("PixelShuffle", (2,), [IMAGE]),
    ("PixelUnshuffle", (2,), [(2, 4, 6)]),
    ("BatchNorm3d", (4,), [(2, *VOLUME)]),
    ("InstanceNorm1d", (4,), [SIGNAL]),
    ("InstanceNorm2d", (4, 1e-3, 0.3, True, True), [(2, *IMAGE)]),
    ("InstanceNorm3d", (4, 1e-3, None, False, True), [VOLUME]),
    ("L1Loss", (None, None, "sum"), [ROWS, ROWS]),
    ("MSELoss", (), [ROWS, ROWS]),
    ("HuberLoss", ("none", 2.5), [ROWS, ROWS]),
    ("SmoothL1Loss", (None, None, "mean", 2.5), [ROWS, ROWS]),
    ("CrossEntropyLoss", (SHARES[0], None, 2, None, "mean", 0.25), [ROWS, LABELS]),
    ("NLLLoss", (SHARES[0], None, 1), [ROWS, LABELS]),
    ("BCELoss", (SHARES[0],), [SHARES, SHARES[::-1].copy()]),
    ("BCEWithLogitsLoss", (SHARES[0], None, None, "sum", SHARES[1]), [ROWS, SHARES]),
    ("KLDivLoss", (None, None, "batchmean", True), [ROWS, ROWS]),
    ("PoissonNLLLoss", (), [ROWS, SHARES[0] * 4]),
    ("PoissonNLLLoss", (False, True, None, 0.1), [SHARES, SHARES * 4]),
    ("GaussianNLLLoss", {"full": True, "eps": 0.5}, [ROWS, ROWS, SHARES[:, 0].copy()]),
    ("SoftMarginLoss", (), [(5,), SIGNS.astype(int)]),
    ("MultiLabelSoftMarginLoss", (SHARES[0], None, None, "none"), [ROWS, SHARES.round()]),
    ("HingeEmbeddingLoss", (2.0,), [(5,), SIGNS.astype(int)]),
    ("MarginRankingLoss", (0.5,), [(5,), (5,), SIGNS]),
    ("CosineEmbeddingLoss", (0.1,), [ROWS, ROWS, SIGNS.astype(int)]),
    ("MultiMarginLoss", (2, 0.5, SHARES[0]), [ROWS, LABELS]),
    ("MultiLabelMarginLoss", (None, None, "none"), [ROWS, LISTED]),
    ("TripletMarginLoss", (2.0, 3, 0.1, True), [ROWS] * 3),
    ("TripletMarginWithDistanceLoss", {"distance_function": lambda a, b: abs(a - b).sum(-1)}, [ROWS] * 3),
]


def built(lib, name, settings):
    if isinstance(settings, dict):
        return getattr(lib, name)(**settings)
    convert = torch.tensor if lib is torch.nn else gl.asarray
    return getattr(lib, name)(*(convert(x) if isinstance(x, np.ndarray) else x for x in settings))


def check_module(ours, theirs, inputs, settings, mode, rng):
    ours, theirs = ours.astype(gl.float64), theirs.double()
    for tensor in theirs.parameters():
        tensor.data.copy_(torch.tensor(rng.normal(size=tensor.shape)))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    compare(ours, theirs, inputs, settings, mode, rng)
    compare(ours.eval(), theirs.eval(), inputs, settings, eagerly, rng)
    for name, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], tensor.numpy(), 1e-12)


def eagerly(function):
    return function


@pytest.mark.parametrize(("name", "settings", "inputs"), MODULES, ids=[row[0] for row in MODULES])
def test_module(name, settings, inputs, rng):
    way = gl.jit if name in ("InstanceNorm2d", "CrossEntropyLoss") else eagerly  # these have buffers
    check_module(built(nn, name, settings), built(torch.nn, name, settings), inputs, {}, way, rng)


@pytest.mark.parametrize("way", [eagerly, *slow(gl.jit)], ids=["eager", "compiled"])
def test_transformer(way, rng):
    masks = {"tgt_mask": FUTURE, "src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    check_module(transformer(nn), transformer(torch.nn), [SOURCE, TARGET], masks, way, rng)


def test_a_decoder_that_normalises_first(rng):
    future = nn.Transformer.generate_square_subsequent_mask(4, dtype=gl.float64)
    assert future.tolist() == torch.nn.Transformer.generate_square_subsequent_mask(4).tolist()
    masks = {"tgt_mask": np.array(future), "tgt_is_causal": True, "memory_mask": rng.normal(size=(4, 5))}
    check_module(decoder(nn), decoder(torch.nn), [(4, 2, 6), (5, 2, 6)], masks, eagerly, rng)


def test_a_transposed_convolution_takes_the_size_of_its_result():
    assert nn.ConvTranspose1d(4, 1, 3, 2)(gl.ones(SIGNAL), output_size=[20]).shape == (1, 20)


def test_ctc_loss_takes_targets_end_to_end_and_one_sequence(mode, rng):
    x, targets = F.log_softmax(torch.tensor(rng.normal(size=(6, 3, 4))), 2), torch.tensor([1, 1, 2, 3, 2])
    for lengths in ([3, 0, 2], np.array([3, 0, 2])):
        found = mode(nn.CTCLoss(reduction="none"))(x.numpy(), targets.numpy(), [6, 0, 1], lengths)
        assert_close(found, F.ctc_loss(x, targets, [6, 0, 1], [3, 0, 2], reduction="none"), 1e-12)
    one = F.ctc_loss(x[:, 0], targets, (6,), (5,), reduction="none")
    assert_close(nn.ctc_loss(x[:, 0].numpy(), targets.numpy(), 6, 5, reduction="none"), one, 1e-12)


def test_nan_and_integers_rank_as_in_pytorch(mode):
    x, counts = torch.tensor([[2, np.nan, 1, np.nan], [4, 3, 2, np.inf]]), torch.tensor([[5, -2, 7, 1]])
    places = torch.tensor([[0, 0, 1, 1]])

    def ranked(xp, x, counts, places):
        return [
            xp.median(x),
            *xp.median(x, 1),
            xp.quantile(x, 0.4, 1),
            xp.median(counts),
            xp.scatter_reduce(x[1:], places, x[:1], "amin", 1),
            *(
                xp.scatter_reduce(counts, places, counts, way, 1, include_self=False)
                for way in ("amax", "mean")
            ),
        ]

    found = mode(lambda *given: ranked(gl, *given))(x.numpy(), counts.numpy(), places.numpy())
    for actual, expected in zip(found, ranked(TorchFunctions, x, counts, places), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-6, strict=True)


def test_histc(mode, rng):
    count, x = mode(gl.histc), np.append(rng.normal(size=200), [-1, 0, 1.5]).astype(np.float32)
    for values, limits in [
        (x, (-1.0, 1.5)),
        (x, (0.0, 0.0)),
        (x * 0, (0.0, 0.0)),
        (np.where(x > 0, x, np.nan), (-1.0, 1.5)),
    ]:
        assert_close(count(values, 5, *limits), torch.histc(torch.tensor(values), 5, *limits), 0)
    assert gl.vmap(lambda row: gl.histc(row, 2))(np.array([[0, 1, 4], [0, 3, 4]])).tolist() == [
        [2, 1],
        [1, 2],
    ]
    assert gl.histc(gl.zeros(0), 2).tolist() == [0, 0]


def test_a_scattered_product_has_second_derivatives_at_zeros():
    def product(x):
        return gl.scatter_reduce(gl.ones(1), [0, 0, 0], x, "prod").sum()

    assert gl.hessian(product)(gl.asarray([0.0, 0, 3])).tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]


def test_buffers_are_saved_unless_told_otherwise(mode):
    model = nn.Module()
    model.kept, model.cache = nn.Buffer(gl.ones(2)), nn.Buffer(gl.ones(2), persistent=False)
    model.register_buffer("table", np.ones(3), persistent=False)

    @mode
    def count():
        model.cache = model.cache + model.kept

    count()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), nn.stack_modules([model])):
        assert list(twin.state_dict()) == ["kept"] and not twin.parameters()
        assert twin.load_state_dict({"kept": twin.kept}) == ([], [])
        assert twin.astype(gl.float64).cache.dtype == gl.float64 and twin.cache.ravel().tolist() == [2, 2]


def test_functional_has_every_function_of_nn():
    import gradloom.nn.functional as ours

    names = [name for name in nn.__all__ if inspect.isfunction(getattr(nn, name)) and name != "stack_modules"]
    assert dir(ours) == sorted(names)
    assert all(getattr(ours, name) is getattr(nn, name) for name in names)


def test_losses_take_pytorchs_arguments_in_its_order():
    for name in nn.__all__:
        if re.search("[lL]oss$|entropy|kl_div", name) and name != "rmse_loss":
            theirs = getattr(torch.nn if name[0].isupper() else F, name)
            ours, expected = (inspect.signature(f).parameters.values() for f in (getattr(nn, name), theirs))
            assert [(p.name, p.kind, p.default) for p in ours] == [
                (p.name, p.kind, p.default) for p in expected
            ]


def test_fit_takes_a_loss_module(rng):
    x, losses = rng.normal(size=(8, 3)).astype(np.float32), []
    for loss in (nn.CrossEntropyLoss(ignore_index=1), partial(nn.cross_entropy, ignore_index=1)):
        gl.seed(0)
        model = nn.Linear(3, 3)
        gl.fit(model, loss, gl.optim.SGD(model, 0.1), (x, np.arange(8) % 3), epochs=2, batch_size=4)
        losses.append(model.weight.tolist())
    assert losses[0] == losses[1]


def test_half_precision_rounds_once(rng):
    x = gl.asarray(rng.normal(size=(2, *VOLUME)), gl.bfloat16)
    for function in (
        lambda x: nn.conv3d(x, x[..., :3, :2, :2]),
        lambda x: nn.conv_transpose3d(x, x.swapaxes(0, 1)[..., :3, :2, :2]),
        lambda x: nn.avg_pool3d(x, 3),
        lambda x: nn.interpolate(x[0], (3, 9), mode="bicubic"),
        lambda x: nn.grid_sample(x[0], x[0, ..., :2]),
        lambda x: nn.instance_norm(x),
        lambda x: gl.quantile(x, 0.3, 1),
        lambda x: nn.ctc_loss(x[0, 0], [[1]] * 4, [5] * 4, [1] * 4),
        lambda x: nn.log_softmax(x, 1, dtype=gl.float32).astype(x.dtype),
    ):
        found = function(x)
        assert found.dtype == gl.bfloat16
        assert found.tolist() == function(x.astype(gl.float32)).astype(gl.bfloat16).tolist()


X, PLACES = gl.ones((2, *IMAGE)), gl.zeros(2, gl.int64)
MISTAKES = {
    "CrossEntropyLoss: size_average is not supported": lambda: nn.CrossEntropyLoss(size_average=False),
    "mse_loss: size_average.*by keyword": lambda: nn.mse_loss(X, X, "sum"),
    "l1_loss: weight is not supported": lambda: nn.l1_loss(X, X, weight=X),
    "add_zero_attn is not supported": lambda: nn.MultiheadAttention(4, 2, add_zero_attn=True),
    r"conv3d: .*\(batch, channels, depth, height, width\)": lambda: nn.Conv3d(4, 1, 1)(X[0]),
    "conv3d: .*expects 3 input channels": lambda: nn.Conv3d(3, 1, 1)(X),
    "max_pool3d: .*does not fit": lambda: nn.max_pool3d(X, 5),
    "avg_pool3d: .*one or 3 integers": lambda: nn.avg_pool3d(X, (2, 2)),
    "adaptive_max_pool2d: .*one for each": lambda: nn.adaptive_max_pool2d(X, (1, 1, 1)),
    r"output_size of \[19\]": lambda: nn.ConvTranspose1d(4, 1, 3, 2)(gl.ones(SIGNAL), [21]),
    "with antialias=True, got 'nearest'": lambda: nn.interpolate(X, 2, antialias=True),
    "grid_sample: expected images": lambda: nn.grid_sample(X, X),
    "affine_grid: expected matrices": lambda: nn.affine_grid(X[0], X.shape),
    r"fold: .*\(batch, channels \* 4, 4\)": lambda: nn.fold(X[0], 3, 2),
    "square divides the channels": lambda: nn.pixel_shuffle(X, 3),
    "divides the height and the width": lambda: nn.pixel_unshuffle(X, 2),
    "several values in each channel": lambda: nn.InstanceNorm1d(4)(gl.ones((4, 1))),
    "one batch size": lambda: transformer(nn)(gl.ones(SOURCE), gl.ones((3, 4, 6))),
    "input_lengths from 0 to 4, got 5": lambda: nn.ctc_loss(X[0, :, :1], [[1]], [5], [1]),
    "targets from 0 to 5, got 6": lambda: nn.ctc_loss(X[0, :, :1], [[6]], [4], [1]),
    "add up to the length": lambda: nn.ctc_loss(X[0, :, :1], [1, 2], [4], [1]),
    "time comes first": lambda: nn.ctc_loss(X[0], [[1]] * 4, [4], [1]),
    "median: expected at least one element": lambda: gl.median(X[:0]),
    "q from 0 to 1": lambda: gl.quantile(X, 50),
    "histc: expected a finite range": lambda: gl.histc(X / 0),
    "a reduce among.*got 'max'": lambda: gl.scatter_reduce(X, PLACES, X, "max"),
    "scatter_reduce: index 2 is out of range": lambda: gl.scatter_reduce(X, PLACES + 2, X, "amax"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message, mode):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mode(MISTAKES[message])()
