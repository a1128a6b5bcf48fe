"""Options of layers, losses and optimisers: the same at run time as eagerly, and refused if meaningless."""

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close

F = torch.nn.functional
X = np.float32([[-2, -0.5, 0, 0.25], [3, 1, 30, -1]])
MASKED, LABELS = np.float32([[0, -np.inf, 1], [2, 0, -np.inf]]), np.array([0, 1])


def _batch_norm(library, x, value):
    mean, variance = x[0] * 0, x[0] * 0 + 1
    return library.batch_norm(x, mean, variance, None, None, True, value) + mean + variance


# name: (a function of the library, the input and the option; values to take; values to refuse)
OPTIONS = {
    "leaky_relu": (lambda f, x, v: f.leaky_relu(x, v), [0.0, 0.2, -1.0], []),
    "elu": (lambda f, x, v: f.elu(x, v), [0.0, 2.0], []),
    "hardtanh": (lambda f, x, v: f.hardtanh(x, v, 0.5), [-1.0, 0.5], [0.75]),
    "softplus beta": (lambda f, x, v: f.softplus(x, v), [2.0, -1.0], [0.0]),
    "softplus threshold": (lambda f, x, v: f.softplus(x, 1.0, v), [0.0, 2.0], []),
    "dropout": (lambda f, x, v: f.dropout(x, v), [0.0, 1.0], [-0.1, 1.5, np.nan]),
    "dropout2d": (lambda f, x, v: f.dropout2d(x[..., None, None], v), [0.0, 1.0], [1.5]),
    "huber_loss": (lambda f, x, v: f.huber_loss(x, x * x, delta=v), [0.5, 2.0], [-1.0, 0.0, np.nan]),
    "smooth_l1_loss": (lambda f, x, v: f.smooth_l1_loss(x, x * x, beta=v), [0.0, 2.0], [-1.0]),
    "layer_norm": (lambda f, x, v: f.layer_norm(x, (4,), eps=v), [0.0, 0.1], [-1.0]),
    "rms_norm": (lambda f, x, v: f.rms_norm(x, (4,), eps=v), [0.0, 0.1], [-1.0]),
    "group_norm": (lambda f, x, v: f.group_norm(x, 2, eps=v), [0.1], [-1.0]),
    "batch_norm eps": (lambda f, x, v: f.batch_norm(x, None, None, training=True, eps=v), [0.1], [-1.0]),
    "batch_norm momentum": (_batch_norm, [0.0, 0.3, 1.0], []),
    "normalize eps": (lambda f, x, v: f.normalize(x, eps=v), [0.0, 5.0], [-1.0]),
    "normalize p": (lambda f, x, v: f.normalize(x, v), [1.0, 2.0, 3.0, np.inf], []),
    "cosine_similarity": (lambda f, x, v: f.cosine_similarity(x, x + 1, eps=v), [0.0, 1e-3], [-1.0]),
    "pad": (lambda f, x, v: f.pad(x, (1, 0), value=v), [0.0, -2.5], []),
    "pad reflect": (lambda f, x, v: f.pad(x, (1, 0), "reflect", v), [0.0], [1.0]),
    "nearest": (lambda f, x, v: f.interpolate(x[None], scale_factor=v), [0.6, 2.0], [0.0]),
    "linear": (lambda f, x, v: f.interpolate(x[None], scale_factor=v, mode="linear"), [1.7, 2.0], [-1.0]),
    "scale": (lambda f, x, v: f.scaled_dot_product_attention(x, x, x, scale=v), [0.0, 0.1], []),
    "dropout_p": (lambda f, x, v: f.scaled_dot_product_attention(x, x, x, dropout_p=v), [0.0, 1.0], [-0.5]),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_float_option_gives_what_pytorch_does_or_is_refused(name, mode):
    function, taken, refused = OPTIONS[name]
    ours = mode(lambda x, value: function(nn, gl.asarray(x), value))
    for value in taken:
        assert_close(ours(X, value), function(F, torch.tensor(X), value).numpy())
    for value in refused:
        with pytest.raises(ValueError, match="expected"):
            ours(X, value)


@pytest.mark.parametrize(
    ("name", "option", "taken", "refused"),
    [
        ("SGD", "lr", [0.0, 0.1], [-0.1]),
        ("SGD", "momentum", [0.0, 0.9], [-0.1]),
        ("AdamW", "weight_decay", [0.0, 0.5], [-0.1]),
        ("Adam", "eps", [0.1], [-0.1]),
        ("RMSprop", "alpha", [0.0, 0.5], [-0.1, 1.5]),
        ("Adagrad", "lr_decay", [0.0, 0.5], [np.float32(-1)]),
    ],
)
def test_so_does_an_optimisers(name, option, taken, refused, mode):
    def ours(weight, value):
        optimizer = getattr(optim, name)(weight, **{option: value})
        optimizer.step(X), optimizer.step(X * X)
        return weight

    for value in taken:
        weight = torch.tensor(X)
        theirs = getattr(torch.optim, name)([weight], **{option: value})
        for weight.grad in (torch.tensor(X), torch.tensor(X * X)):
            theirs.step()
        assert_close(mode(lambda weight, value: ours(weight, value))(gl.Tensor(X), value), weight.numpy())
    for value in refused:
        with pytest.raises(ValueError, match="expected"):
            mode(lambda weight, value: ours(weight, value))(gl.Tensor(X), value)


@pytest.mark.parametrize("target", [LABELS, np.float32([[1, 0, 0], [0, 1, 0]])])
def test_no_label_smoothing_at_run_time_costs_nothing_for_an_impossible_class(target, mode):
    both = mode(gl.value_and_grad(lambda x, share: nn.cross_entropy(x, target, label_smoothing=share)))
    logits = torch.tensor(MASKED, requires_grad=True)
    expected = F.cross_entropy(logits, torch.tensor(LABELS))
    expected.backward()
    value, gradient = both(MASKED, 0.0)
    assert_close(value, expected.detach().numpy())
    assert_close(gradient, logits.grad.numpy())
    assert both(MASKED, 0.1)[0].item() == np.inf
    with pytest.raises(ValueError, match="label_smoothing from 0 to 1"):
        both(MASKED, 1.5)
    assert getattr(both, "compilations", 1) == 1


def test_label_smoothing_keeps_its_own_slope_at_zero_and_can_be_mapped_and_exported(mode, tmp_path):
    def loss(share):
        return nn.cross_entropy(X, LABELS, label_smoothing=share)

    plain, uniform = (
        F.cross_entropy(torch.tensor(X), torch.tensor(LABELS), label_smoothing=s).item() for s in (0.0, 1.0)
    )
    assert_close(mode(gl.grad(loss))(0.0), np.float32(uniform - plain))
    assert_close(mode(gl.vmap(loss))(np.float32([0, 1])), np.float32([plain, uniform]))
    gl.onnx.save(gl.trace(loss, 0.0), tmp_path / "loss.onnx")
    assert_close(gl.onnx.load(tmp_path / "loss.onnx")(np.float32(1)), np.float32(uniform))


def test_a_run_time_option_is_checked_on_the_gpu(cuda):
    x = gl.asarray(X).to_device(cuda)
    loss = gl.jit(lambda x, delta: nn.huber_loss(x, x * x, delta=delta))
    assert loss(x, 2.0).item() == pytest.approx(F.huber_loss(*map(torch.tensor, (X, X * X)), delta=2).item())
    with pytest.raises(ValueError, match="a delta above zero"):
        loss(x, -1.0)


def test_clipping_refuses_a_limit_that_would_reverse_the_gradient(mode):
    for clip in (optim.clip_grad_norm, optim.clip_grad_value):
        assert not np.any(gl.tree.leaves(mode(clip)(X, 0.0))[0])
        with pytest.raises(ValueError, match="zero or more"):
            mode(clip)(X, -1.0)


def _attend(**masks):
    x = gl.ones((3, 2, 2))
    return nn.MultiheadAttention(2, 2)(x, x, x, **masks)


COLUMN, IMAGE = gl.full((3, 1), 0.5), gl.ones((1, 1, 4, 4))
REFUSED = {
    r"key_padding_mask of shape \(batch, keys\), here \(2, 3\)": lambda: _attend(
        key_padding_mask=np.zeros((3, 2), bool)
    ),
    r"attn_mask of shape \(batch \* heads": lambda: _attend(attn_mask=np.zeros((3, 3, 4), bool)),
    r"attn_mask of shape \(queries, keys\)": lambda: _attend(attn_mask=np.zeros((2, 3), bool)),
    "a key and a value of one length": lambda: nn.MultiheadAttention(4, 2)(X, X, X[:1]),
    "an embed_dim of at least 1": lambda: nn.MultiheadAttention(0, 1),
    "dropout from 0 to 1": lambda: nn.MultiheadAttention(2, 1, dropout=2),
    "the same features": lambda: nn.scaled_dot_product_attention(X, X.T, X),
    "divisor_override other than zero": lambda: nn.avg_pool2d(IMAGE, 2, divisor_override=0),
    "divisor_override other": lambda: nn.AvgPool1d(2, divisor_override=0)(X),
    "Hardtanh: expected min_val no greater": lambda: nn.Hardtanh(0.5, -0.5),
    "an even size": lambda: nn.glu(COLUMN, 0),
    "num_groups that divides 10": lambda: nn.GroupNorm(3, 10),
    "eps of zero or more": lambda: nn.BatchNorm1d(4, eps=-1)(X),
    "batch_first as True or False": lambda: nn.LSTM(3, 5, batch_first="False"),
    "bias as True or False": lambda: nn.GRU(3, 5, 2, "relu"),
    "dropout as a probability": lambda: nn.GRU(3, 5, 2, dropout=True),
    "sizes as integers": lambda: nn.RNN(3.0, 5),
    "the mode as True or False": lambda: nn.ReLU().train("eval"),
    r"weight of shape \(outputs, inputs\)": lambda: nn.linear(gl.ones((2, 2)), gl.ones((2, 2, 2))),
    "a padding_idx from -3 to 2": lambda: nn.Embedding(3, 2, padding_idx=3),
    r"a bias of shape \(4,\)": lambda: nn.conv_transpose2d(IMAGE, gl.ones((1, 4, 1, 1)), gl.ones((2, 2))),
    "crop no more than": lambda: nn.pad(X, (-3, -2)),
    "whole sizes": lambda: nn.interpolate(IMAGE, 2.5),
    "a linear mode with align_corners": lambda: nn.interpolate(IMAGE, 2, align_corners=True),
    "a weight that broadcasts": lambda: nn.binary_cross_entropy(COLUMN, COLUMN, gl.ones(3)),
    "a pos_weight that broadcasts": lambda: nn.binary_cross_entropy_with_logits(
        COLUMN, COLUMN, pos_weight=gl.ones(3)
    ),
    "no label to ignore": lambda: nn.cross_entropy(X, X, ignore_index=0),
    "a std of zero or more": lambda: nn.init.normal_(gl.ones(2), std=-1),
    "min_lr of zero or more": lambda: optim.CosineDecay(1, 10, -1),
    "Warmup: expected lr": lambda: optim.Warmup(-1, 10),
    "patience of zero or more": lambda: optim.Plateau(1, patience=-1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_meaningless_is_refused(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        REFUSED[message]()


def test_masks_that_cannot_be_misread_still_serve():
    theirs, ours = torch.nn.MultiheadAttention(2, 2), nn.MultiheadAttention(2, 2)
    ours.load_state_dict(theirs.state_dict())
    x, padding = torch.linspace(-1, 2, 12).reshape(3, 2, 2), np.array([[0, 0, 1], [0, 1, 0]], bool)
    expected = theirs(x, x, x, key_padding_mask=torch.tensor(padding))[0].detach().numpy()
    spread = padding[:, None, None]
    for masks in ({"key_padding_mask": padding}, {"key_padding_mask": spread}, {"attn_mask": spread}):
        assert_close(ours(*[x.numpy()] * 3, **masks)[0], expected)


def test_a_padding_index_keeps_the_shape_of_any_table():
    assert nn.embedding([2, 0], gl.arange(3.0), padding_idx=-1).tolist() == [2, 0]
