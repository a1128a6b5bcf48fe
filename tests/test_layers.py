"""Every layer and loss against PyTorch: outputs, gradients and buffers, from the same state dict."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn
from harness import assert_close

IMAGES, ROWS, SEQUENCES = (3, 6, 7, 9), (5, 6), (3, 5, 6)
FUTURE = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [2], [4]])
TOKENS = np.array([[1, 4, 4], [0, 2, 1]])

# How to build the layer from either library, its inputs' shapes (or the inputs), and the call's keywords.
LAYERS = {
    **{
        name: (lambda lib, name=name: getattr(lib, name)(), [ROWS], {})
        for name in (
            "ReLU",
            "ReLU6",
            "LeakyReLU",
            "ELU",
            "SiLU",
            "GELU",
            "Softplus",
            "Sigmoid",
            "Tanh",
            "Identity",
            "SELU",
            "Mish",
            "Hardswish",
            "Hardtanh",
            "GLU",
            "PReLU",
        )
    },
    "PReLU by channel": (lambda lib: lib.PReLU(6), [IMAGES], {}),
    "reflecting Conv2d": (lambda lib: lib.Conv2d(6, 2, 3, 2, (1, 2), padding_mode="reflect"), [IMAGES], {}),
    "circular Conv1d": (lambda lib: lib.Conv1d(5, 2, 4, 1, "same", padding_mode="circular"), [SEQUENCES], {}),
    "pooled sequences": (
        lambda lib: lib.Sequential(lib.MaxPool1d(3, 2, 1), lib.AvgPool1d(2, 1), lib.AdaptiveAvgPool1d(3)),
        [(3, 6, 11)],
        {},
    ),
    "GELU by tanh": (lambda lib: lib.GELU("tanh"), [ROWS], {}),
    "sharp Softplus": (lambda lib: lib.Softplus(3, 4), [ROWS], {}),
    "Softmax": (lambda lib: lib.Sequential(lib.Softmax(0), lib.LogSoftmax(1)), [ROWS], {}),
    "Embedding": (lambda lib: lib.Embedding(5, 7, padding_idx=-4), [TOKENS], {}),
    "Conv1d": (lambda lib: lib.Conv1d(6, 4, 3, 2, 1, 2, groups=2), [(3, 6, 11)], {}),
    "unbatched Conv1d": (lambda lib: lib.Conv1d(6, 4, 3, padding="same"), [(6, 11)], {}),
    "ConvTranspose2d": (
        lambda lib: lib.ConvTranspose2d(6, 4, (3, 2), (2, 3), 1, (1, 2), 2, dilation=2),
        [IMAGES],
        {},
    ),
    "AvgPool2d": (lambda lib: lib.AvgPool2d(2), [IMAGES], {}),
    "padded AvgPool2d": (lambda lib: lib.AvgPool2d((4, 3), 2, 1, ceil_mode=True), [IMAGES], {}),
    "AvgPool2d of real places": (lambda lib: lib.AvgPool2d(3, 2, 1, True, False), [IMAGES[1:]], {}),
    "even AdaptiveAvgPool2d": (lambda lib: lib.AdaptiveAvgPool2d((1, 3)), [IMAGES], {}),
    "uneven AdaptiveAvgPool2d": (lambda lib: lib.AdaptiveAvgPool2d((3, None)), [IMAGES], {}),
    "Upsample": (lambda lib: lib.Upsample(scale_factor=(2, 1.7)), [IMAGES], {}),
    "bilinear Upsample": (lambda lib: lib.Upsample((12, 5), mode="bilinear"), [IMAGES], {}),
    "aligned Upsample": (lambda lib: lib.Upsample(None, 2.5, "linear", True), [SEQUENCES], {}),
    "BatchNorm1d": (lambda lib: lib.BatchNorm1d(6, momentum=None), [ROWS], {}),
    "BatchNorm2d": (lambda lib: lib.BatchNorm2d(6), [IMAGES], {}),
    "BatchNorm2d in evaluation": (lambda lib: lib.BatchNorm2d(6).eval(), [IMAGES], {}),
    "bare BatchNorm1d": (
        lambda lib: lib.BatchNorm1d(5, affine=False, track_running_stats=False).eval(),
        [SEQUENCES],
        {},
    ),
    "LayerNorm": (lambda lib: lib.LayerNorm((5, 6)), [SEQUENCES], {}),
    "GroupNorm": (lambda lib: lib.GroupNorm(2, 6), [IMAGES], {}),
    "RMSNorm": (lambda lib: lib.RMSNorm(6), [SEQUENCES], {}),
    "MultiheadAttention": (
        lambda lib: lib.MultiheadAttention(6, 2, batch_first=True),
        [SEQUENCES] * 3,
        {"key_padding_mask": PADDING, "attn_mask": FUTURE, "average_attn_weights": False},
    ),
    "cross MultiheadAttention": (
        lambda lib: lib.MultiheadAttention(6, 3, bias=False, kdim=4, vdim=5),
        [(5, 2, 6), (7, 2, 4), (7, 2, 5)],
        {"attn_mask": np.sin(np.arange(210.0)).reshape(6, 5, 7)},
    ),
    "unbatched MultiheadAttention": (lambda lib: lib.MultiheadAttention(6, 2), [ROWS] * 3, {}),
    "TransformerEncoderLayer": (lambda lib: lib.TransformerEncoderLayer(6, 2, 11, 0.0), [SEQUENCES], {}),
    "causal TransformerEncoderLayer": (
        lambda lib: lib.TransformerEncoderLayer(6, 3, 11, 0.0, "gelu", batch_first=True, norm_first=True),
        [SEQUENCES],
        {"src_mask": FUTURE, "src_key_padding_mask": PADDING, "is_causal": True},
    ),
}


def in_torch(settings):
    return {
        key: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for key, value in settings.items()
    }


def compare(ours, theirs, inputs, settings, mode, rng):
    """Twice, so that what the first call leaves in buffers counts."""
    arrays = [rng.normal(size=x) * 3 if isinstance(x, tuple) else x for x in inputs]
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    parameters = dict(theirs.named_parameters()) if isinstance(theirs, torch.nn.Module) else {}
    floats = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]

    def weighted(module, cotangents, *x):
        outputs = gl.tree.leaves(ours(*x, **settings))
        return sum(
            (output * cotangent).sum() for output, cotangent in zip(outputs, cotangents, strict=True)
        ), outputs

    run = mode(gl.grad(weighted, [0, *(2 + place for place in floats)], has_aux=True))
    for _ in range(2):
        outputs = gl.tree.leaves(theirs(*tensors, **in_torch(settings)))
        cotangents = [rng.normal(size=output.shape) for output in outputs]
        wanted = [*parameters.values(), *(tensors[place] for place in floats)]
        expected = [*outputs, *torch.autograd.grad(outputs, wanted, [torch.tensor(c) for c in cotangents])]
        (by_name, *by_input), results = run(ours if parameters else {}, cotangents, *arrays)
        assert by_name.keys() == parameters.keys()
        for actual, reference in zip(
            [*results, *map(by_name.get, parameters), *by_input], expected, strict=True
        ):
            np.testing.assert_allclose(actual, reference.detach().numpy(), rtol=1e-9, atol=1e-10, strict=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer(layer, mode, rng):
    make, inputs, settings = LAYERS[layer]
    ours, theirs = make(nn).astype(gl.float64), make(torch.nn).double()
    for tensor in theirs.state_dict().values():
        tensor.copy_(torch.tensor(rng.uniform(0.1, 1, tensor.shape)))
    ours.load_state_dict(theirs.state_dict())
    compare(ours, theirs, inputs, settings, mode, rng)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], tensor.numpy(), 1e-12)


SHARES = np.random.default_rng(3).random(ROWS)
FUNCTIONS = [
    ("l1_loss", [ROWS, ROWS], {"reduction": "sum"}),
    ("huber_loss", [ROWS, ROWS], {"delta": 2.5}),
    (
        "binary_cross_entropy_with_logits",
        [ROWS, SHARES],
        {"weight": SHARES[::-1].copy(), "pos_weight": SHARES[0]},
    ),
    ("kl_div", [ROWS, SHARES], {"reduction": "batchmean"}),
    ("kl_div", [ROWS, ROWS], {"reduction": "none", "log_target": True}),
    ("smooth_l1_loss", [ROWS, ROWS], {"beta": 2.5}),
    ("binary_cross_entropy", [SHARES, SHARES[::-1].copy()], {"weight": SHARES}),
    ("nll_loss", [ROWS, np.array([5, 0, 2, 2, 1])], {"weight": SHARES[0], "ignore_index": 1}),
    ("pad", [IMAGES], {"pad": (2, -1, 0, 3, 1, 1), "value": 1.5}),
    ("pad", [IMAGES], {"pad": (2, 0, 1, 3), "mode": "replicate"}),
    ("pad", [IMAGES], {"pad": (2, -1, -3, 1), "mode": "circular"}),
    ("pad", [IMAGES], {"pad": (2, -1, -3, 1), "mode": "reflect"}),
    ("normalize", [SEQUENCES], {"p": 3}),
    ("cosine_similarity", [ROWS, (1, 6)], {}),
    ("logsigmoid", [np.array([-800.0, -1, 0, 1, 800])], {}),
    ("softplus", [np.array([-800.0, -1, 0, 1, 800])], {}),
    ("scaled_dot_product_attention", [(2, 5, 6), (2, 7, 6), (2, 7, 3)], {"is_causal": True, "scale": 0.1}),
    ("scaled_dot_product_attention", [SEQUENCES] * 3, {"attn_mask": FUTURE}),  # the last query sees no key
]


@pytest.mark.parametrize(("name", "inputs", "settings"), FUNCTIONS)
def test_function(name, inputs, settings, mode, rng):
    compare(getattr(nn, name), getattr(F, name), inputs, settings, mode, rng)


def test_hardsigmoid_matches_pytorch(mode):
    """In float32, since PyTorch's slope is a float32 sixth in any dtype."""
    x = torch.linspace(-4, 4, 17, requires_grad=True)
    value, slope = mode(gl.value_and_grad(lambda x: (nn.Hardsigmoid()(x) ** 2).sum()))(x.detach().numpy())
    expected = (F.hardsigmoid(x) ** 2).sum()
    assert_close(value, expected.item())
    assert_close(slope, torch.autograd.grad(expected, x)[0].numpy())


def test_one_hot_and_dropout_of_channels(mode):
    assert mode(nn.one_hot)(TOKENS, 6).tolist() == F.one_hot(torch.tensor(TOKENS), 6).tolist()
    assert nn.one_hot(TOKENS).shape == (2, 3, 5)
    channels = np.asarray(mode(nn.Dropout2d(0.75))(gl.ones((9, 40, 2, 3)))).reshape(360, 6)
    assert {tuple(channel) for channel in channels} == {(0,) * 6, (4,) * 6}
    assert 0.8 < channels.mean() < 1.2


def test_binary_cross_entropy_of_certainties_matches_pytorch(mode):
    chances, targets = torch.tensor([0.0, 0, 1, 1], requires_grad=True), torch.tensor([0.0, 1, 0, 1])
    expected = F.binary_cross_entropy(chances, targets)
    value, slope = mode(gl.value_and_grad(nn.binary_cross_entropy))(chances.detach().numpy(), targets.numpy())
    assert_close(value, expected.item())
    assert_close(slope, torch.autograd.grad(expected, chances)[0].numpy())


def test_a_target_of_zero_costs_nothing_in_kl_div(mode):
    value, gradient = mode(gl.value_and_grad(nn.kl_div))(gl.asarray([0, -math.inf]), gl.asarray([1.0, 0]))
    assert (value.item(), gradient.tolist()) == (0, [-0.5, 0])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("xavier_uniform_", [2]),
        ("xavier_normal_", []),
        ("kaiming_uniform_", [0.5]),
        ("kaiming_normal_", [0, "fan_out", "relu"]),
        ("uniform_", [1, 3]),
        ("ones_", []),
    ],
)
def test_initialisers_spread_as_pytorchs_do(name, arguments):
    torch.manual_seed(0)
    ours, theirs = (
        gl.zeros((300, 40, 9)),
        getattr(torch.nn.init, name)(torch.zeros(300, 40, 9), *arguments).numpy(),
    )
    getattr(nn.init, name)(ours, *arguments)
    levels = [0.05, 0.3, 0.8, 0.95]
    assert_close(np.quantile(np.asarray(ours), levels), np.quantile(theirs, levels), 0.02)


def test_containers_name_their_members_as_pytorch_does():
    def build(lib):
        layers = lib.ModuleList([lib.Linear(1, 1)]).extend([lib.ReLU(), lib.Linear(1, 1)])
        return lib.ModuleDict({"all": layers, "tail": layers[1:]})

    ours = build(nn)
    assert list(ours.state_dict()) == list(build(torch.nn).state_dict())
    assert (list(ours), "tail" in ours, ours["tail"][-1] is ours["all"][2]) == (["all", "tail"], True, True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Embedding(3, 2)(gl.asarray([-1])), "from 0 to 2, got -1"),
        (lambda: nn.BatchNorm1d(3)(gl.ones((1, 3))), "several values for each channel"),
        (lambda: nn.BatchNorm2d(3)(gl.ones((2, 4, 2, 2))), "number of features"),
        (lambda: nn.LayerNorm(3)(gl.ones((3, 2))), r"ends in \(3,\)"),
        (lambda: nn.ConvTranspose2d(1, 1, 3, output_padding=1)(gl.ones((1, 3, 3))), "below the stride"),
        (lambda: nn.Upsample(4, mode="bilinear")(gl.ones((1, 1, 3))), "a mode among"),
        (lambda: nn.MultiheadAttention(5, 2), "divides 5"),
        (lambda: nn.binary_cross_entropy(gl.ones(2) * 3, gl.ones(2)), "inputs from 0 to 1"),
        (lambda: nn.l1_loss(gl.ones((3, 1)), gl.ones(3)), "wrong pairs"),
    ],
)
def test_mistakes_are_explained(mistake, message, mode):
    with pytest.raises((ValueError, IndexError), match=message):
        mode(mistake)()


def test_a_one_dimensional_average_takes_its_divisor():
    assert nn.AvgPool1d(2, divisor_override=1)(np.arange(4.0)[None]).tolist() == [[1, 5]]
