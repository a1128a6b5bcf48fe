"""Modules, layers and losses, against PyTorch."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close


def convolutional(lib):
    return lib.Sequential(
        lib.Conv2d(3, 8, 3, padding="same"),
        lib.ReLU(inplace=True),
        lib.MaxPool2d(2),
        lib.Conv2d(8, 12, (3, 2), stride=2, padding=2, dilation=2, groups=2, bias=False),
        lib.ReLU(),
        lib.Flatten(),
        lib.Linear(12 * 4 * 5, 17),
        lib.ReLU(),
        lib.Linear(17, 5),
    )


def lenet_in_torch():
    stages = [
        (f"conv{n}", torch.nn.Conv2d(*sizes, 5, padding=2)) for n, sizes in ((1, (1, 32)), (2, (32, 64)))
    ]
    model = torch.nn.Sequential()
    for name, layer in stages:
        model.add_module(name, layer)
        model.add_module(f"after_{name}", torch.nn.Sequential(torch.nn.ReLU(), torch.nn.MaxPool2d(2)))
    rest = {
        "flat": torch.nn.Flatten(),
        "fc1": torch.nn.Linear(3136, 512),
        "relu": torch.nn.ReLU(),
        "fc2": torch.nn.Linear(512, 10),
    }
    for name, layer in rest.items():
        model.add_module(name, layer)
    return model


def train_both(ours, our_optimizer, theirs, their_optimizer, batches, mode):
    @mode
    def step(x, y):
        value, gradients = gl.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(ours)
        our_optimizer.step(gradients)
        return value

    for x, y in batches:
        their_optimizer.zero_grad()
        loss = F.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        their_optimizer.step()
        assert step(x, y).item() == pytest.approx(loss.item(), rel=1e-4)
    assert list(ours.parameters()) == list(theirs.state_dict())
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours.parameters()[name], expected.numpy(), rtol=0, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}), ("Adam", {})]
)
def test_ten_steps_of_a_convolutional_network_match_pytorch(name, settings, mode, rng):
    torch.manual_seed(0)
    ours, theirs = convolutional(nn), convolutional(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    batches = [
        (rng.normal(size=(7, 3, 15, 14)).astype(np.float32), rng.integers(5, size=7)) for _ in range(10)
    ]
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), **settings)
    train_both(ours, getattr(optim, name)(ours, **settings), theirs, their_optimizer, batches, mode)


def test_ten_steps_of_lenet_match_pytorch():
    ours, theirs = gl.models.LeNet(dropout=0), lenet_in_torch()
    theirs.load_state_dict({name: torch.tensor(np.asarray(t)) for name, t in ours.state_dict().items()})
    weights, biases = ([p for p in theirs.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": weights, "weight_decay": 5e-4}, {"params": biases}]
    their_optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9, nesterov=True)
    (images, labels), _ = gl.datasets.load_mnist()
    batches = zip(images[:640].reshape(10, 64, 1, 28, 28), labels[:640].reshape(10, 64), strict=True)
    train_both(ours, ours.optimizer(), theirs, their_optimizer, batches, gl.jit)


def test_lenet_starts_as_specified():
    parameters = gl.models.LeNet().parameters()
    assert sum(p.size for p in parameters.values()) == 1_663_370
    for layer, variance in {"conv1": 2 / 25, "conv2": 2 / 800, "fc1": 2 / 3136, "fc2": 1 / 512}.items():
        assert parameters[f"{layer}.weight"].std().item() == pytest.approx(math.sqrt(variance), rel=0.08)
        assert not parameters[f"{layer}.bias"].any()


def test_layers_start_uniform_within_pytorchs_bound():
    for layer, fan_in in ((nn.Linear(100, 300), 100), (nn.Conv2d(8, 300, 5, groups=2), 100)):
        for parameter in layer.parameters().values():
            assert 0.95 < abs(parameter).max().item() * math.sqrt(fan_in) <= 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reduction": "none", "ignore_index": 1},
        {"weight": [1, 2, 0.5], "label_smoothing": 0.1},
        {"reduction": "sum", "label_smoothing": 0.2},
    ],
)
@pytest.mark.parametrize("shape", [(7, 3), (4, 3, 5), (3,)])
@pytest.mark.parametrize("probabilities", [False, True])
def test_cross_entropy_matches_pytorch(settings, shape, probabilities, rng):
    logits = torch.tensor(rng.normal(size=shape) * 30, requires_grad=True)
    if probabilities:
        target, settings = rng.random(shape), {k: v for k, v in settings.items() if k != "ignore_index"}
    else:
        target = rng.integers(3, size=shape[:1] + shape[2:] if len(shape) > 1 else ())
    converted = {k: torch.tensor(v, dtype=torch.float64) if k == "weight" else v for k, v in settings.items()}
    expected = F.cross_entropy(logits, torch.tensor(target), **converted)
    expected.sum().backward()
    loss = lambda x: nn.cross_entropy(x, target, **settings)  # noqa: E731
    x = logits.detach().numpy()
    np.testing.assert_allclose(loss(x), expected.detach().numpy(), atol=1e-12)
    np.testing.assert_allclose(gl.grad(lambda x: loss(x).sum())(x), logits.grad.numpy(), atol=1e-12)


def test_cross_entropy_allows_masked_classes(mode):
    value, gradient = mode(gl.value_and_grad(nn.cross_entropy))(
        gl.asarray([[0, 0, -math.inf]]), np.array([1], np.uint8)
    )
    assert_close(value, math.log(2))
    assert gradient.tolist() == [[0.5, -0.5, 0]]


def test_functions_match_pytorch(mode, rng):
    x = rng.normal(size=(5, 9)) * 20

    def apply(lib, x):
        return (
            lib.softmax(x, dim=0),
            lib.log_softmax(x, 1),
            lib.sigmoid(x),
            lib.mse_loss(x, x * 2),
            lib.linear(x, x, x[:, 0]),
        )

    for ours, theirs in zip(mode(lambda x: apply(nn, x))(x), apply(F, torch.tensor(x)), strict=True):
        assert_close(ours, theirs.numpy(), 1e-13)


def test_dropout_scales_what_it_keeps_and_its_gradient_follows(mode):
    def function(x, p):
        dropped = nn.dropout(x, p)
        return dropped.sum(), dropped

    compiled = mode(gl.grad(function, has_aux=True))
    for p, values in ((0.75, {0, 4}), (0.0, {1}), (1.0, {0})):
        gradient, dropped = compiled(gl.ones(20_000), p)
        assert gradient.tolist() == dropped.tolist()
        assert set(dropped.tolist()) == values
        assert (dropped == 0).mean().item() == pytest.approx(p, abs=0.01)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(2, 2, bias=False), {"head": nn.Linear(2, 1)}]
        self.tied = self.blocks[0].weight
        self.constant = gl.ones(2)
        self.register_buffer("count", gl.zeros((), gl.int64))
        self.blocks[0].owner = self


def test_members_are_found_named_and_copied():
    model = Nested()
    assert list(model.parameters()) == ["blocks.0.weight", "blocks.1.head.weight", "blocks.1.head.bias"]
    assert list(model.state_dict()) == [*model.parameters(), "tied", "count"]
    model.blocks[1]["head"].requires_grad_(False)
    clone = copy.deepcopy(model).eval().astype(gl.float64)
    assert list(clone.parameters()) == ["blocks.0.weight"]
    assert clone.tied is clone.blocks[0].weight is not model.tied
    assert (clone.tied.dtype, clone.count.dtype, model.tied.dtype) == (gl.float64, gl.int64, gl.float32)
    assert [module.training for module in (*clone.modules(), model)] == [False, False, False, True]
    assert "(blocks.1.head): Linear(2, 1)" in repr(model)


def test_a_state_dict_is_a_snapshot_and_loads_in_place_or_not_at_all():
    model = nn.Linear(2, 1)
    weight, before = model.weight, model.state_dict()
    model.weight += 1
    for state, message in (
        ({"weight": before["weight"], "other": 1}, r"missing \['bias'\], unexpected \['other'\]"),
        ({"weight": before["weight"], "bias": np.zeros(2)}, r"bias: expected shape \(1,\), got \(2,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state)
    assert_close(weight, before["weight"] + 1)
    assert model.load_state_dict({"weight": before["weight"]}, strict=False).missing_keys == ["bias"]
    assert model.weight is weight and weight.tolist() == before["weight"].tolist()


def test_sequential_is_a_sequence():
    model = nn.Sequential(nn.Linear(2, 3), gl.tanh).append(nn.Linear(3, 1))
    assert (len(model), list(model[1:].parameters())) == (3, ["2.weight", "2.bias"])
    assert_close(model(gl.ones(2)), model[-1](gl.tanh(model[0](gl.ones(2)))))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(3, 2)(gl.ones((1, 4))), "last size is 3"),
        (lambda: nn.Conv2d(3, 2, 3)(gl.ones((1, 8, 8, 3))), "expects 3 input channels"),
        (lambda: nn.Conv2d(1, 2, 5)(gl.ones((1, 1, 4, 4))), "does not fit"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups that divide"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride as one or two integers of 1 or more"),
        (lambda: nn.max_pool2d(gl.ones((1, 4, 4)), 2, padding=2), "at most half"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.mse_loss(gl.ones((3, 1)), gl.ones(3)), "wrong pairs"),
        (lambda: nn.cross_entropy(gl.ones((3, 2)), gl.ones(3)), r"integer classes of shape \(3,\)"),
        (lambda: setattr(nn.Linear(2, 2), "bias", gl.ones(3)), "Linear.bias: expected shape"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
