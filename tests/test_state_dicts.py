"""A state dict that contradicts its model or optimiser is refused, and groups load in any order."""

import copy

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim


def _pair():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def _unchanged(model, before):
    return all(np.array_equal(x, before[name]) for name, x in model.state_dict().items())


def test_tied_weights_take_only_equal_values(mode):
    model, untied = _pair(), _pair().state_dict()
    model[1].weight = model[0].weight
    before, load = model.state_dict(), mode(model.load_state_dict)
    with pytest.raises(ValueError, match=r"equal values for 0\.weight and 1\.weight"):
        model.load_state_dict(untied)
    assert _unchanged(model, before)
    with pytest.raises(ValueError, match="one tensor in this model"):
        load(untied)
    untied["0.weight"][0, 0] = np.nan
    load({**untied, "1.weight": np.asarray(untied["0.weight"], np.float64)})
    assert np.array_equal(model[1].weight, untied["0.weight"], equal_nan=True)


def test_a_shared_sparse_weight_takes_only_one_pattern():
    def layer(dense):
        return nn.SparseLinear(gl.sparse.csr(np.float32(dense)), bias=False)

    shared = layer(np.eye(2))
    apart = nn.Sequential(layer(np.eye(2)), layer(np.eye(2)[::-1])).state_dict()
    with pytest.raises(ValueError, match=r"0\.weight\.indices and 1\.weight\.indices"):
        nn.Sequential(shared, shared).load_state_dict(apart)
    assert shared.weight.indices.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("dtype", "taken", "refused"),
    [
        ("int64", np.float32(3), [2.5, np.nan, 1e30, np.uint64(2**63), 1j]),
        ("uint8", 255, [256, -1, np.int8(-1)]),
        ("bool", 1, [2, 0.5]),
        ("float32", np.float64(np.inf), [1e300, 1 + 1j]),
        ("float32", np.float16(0.5), []),
    ],
)
def test_a_value_may_be_rounded_but_not_changed(dtype, taken, refused):
    model = nn.Module()
    model.register_buffer("x", np.zeros((), dtype))
    model.load_state_dict({"x": taken})
    for value in refused:
        with pytest.raises(ValueError, match=f"load_state_dict: x: expected .*{dtype}"):
            model.load_state_dict({"x": value})
    assert (model.x.item(), model.x.dtype) == (taken, dtype)


def _by_name(model):
    return [{"params": {"a": model[0].weight}}, {"params": {"b": model[1].weight}}]


def _by_label(model):
    model[0].weight, model[1].weight = (nn.Parameter(layer.weight) for layer in model)
    return [{"params": [layer.weight], "name": f"layer {n}"} for n, layer in enumerate(model)]


def _by_layer(model):
    return [{"params": layer.parameters()} for layer in model]


def _by_list(model):
    return [{"params": [layer.weight]} for layer in model]


def _optimizer(groups, rates, order=1):
    return optim.SGD([{**group, "lr": lr} for group, lr in zip(groups, rates, strict=True)][::order], 1, 0.5)


def _step(model, optimizer):
    optimizer.step(gl.grad(lambda m: (m(gl.ones(2)) ** 2).sum())(model))


def _as_released(snapshot):
    for group in snapshot["param_groups"].values():
        del group["params"]
    return snapshot


@pytest.mark.parametrize(
    ("groups", "stored"),
    [
        *((groups, dict) for groups in (_by_name, _by_label, _by_layer, _by_list)),
        *((groups, _as_released) for groups in (_by_name, _by_label)),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_groups_are_matched_whatever_their_order(groups, stored, order, tmp_path):
    model, other = _pair(), _pair()
    first, resumed = _optimizer(groups(model), [0.1, 0.001]), _optimizer(groups(other), [7, 7], order)
    _step(model, first)
    gl.save(stored(first.state_dict()), tmp_path / "optimizer")
    resumed.load_state_dict(gl.load(tmp_path / "optimizer"))
    other.load_state_dict(model.state_dict())
    assert [group["lr"] for group in resumed.param_groups] == [0.1, 0.001][::order]
    _step(model, first), _step(other, resumed)
    assert _unchanged(other, model.state_dict())


def test_a_checkpoints_schedules_follow_their_groups(tmp_path):
    model, data = _pair(), (np.ones((2, 2)), np.ones((2, 2)))
    first = _optimizer(_by_layer(model), [optim.Plateau(0.1), optim.Plateau(0.001)])
    gl.fit(model, nn.mse_loss, first, data, checkpoint=tmp_path)
    other, schedules = copy.deepcopy(model), [optim.Plateau(7), optim.Plateau(7)]
    gl.fit(other, nn.mse_loss, _optimizer(_by_layer(other), schedules, -1), data, checkpoint=tmp_path)
    assert [schedule.state_dict()["lr"] for schedule in schedules] == [0.1, 0.001]


def test_other_groups_are_refused_and_further_tensors_are_pointed_out():
    a, b, c = ({name: gl.ones(1)} for name in "abc")
    saved = optim.SGD([{"params": a | b, "lr": 1}, {"params": c}]).state_dict()
    with pytest.raises(ValueError, match="expected tensors grouped as"):
        optim.SGD([{"params": a}, {"params": b | c}]).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"\['b'\], which this optimiser does not train"):
        optim.SGD([{"params": a}, {"params": c}]).load_state_dict(saved)
    larger = optim.SGD([{"params": c | {"d": gl.ones(1)}}, {"params": a | b}])
    with pytest.warns(UserWarning, match=r"did not train \['d'\]"):
        larger.load_state_dict(saved)
    assert [group["lr"] for group in larger.param_groups] == [1e-3, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state"]["w"].pop("exp_avg_sq"), "incomplete"),
        (lambda saved: saved["state"]["w"].update(sum=np.ones(2)), "another optimiser's"),
        (lambda saved: saved["state"]["w"].update(step=1.5), "int64 can hold"),
        (lambda saved: saved["state"]["w"].update(step=-1), "zero or more"),
        (lambda saved: saved["state"]["w"].update(exp_avg=np.ones(2) * 1j), "complex"),
        (lambda saved: saved.update(steps=-3), "zero or more"),
    ],
)
def test_optimiser_state_that_cannot_be_its_own_changes_nothing(damage, message):
    optimizer = optim.Adam({"w": gl.ones(2)})
    optimizer.step({"w": gl.ones(2)})
    saved = optimizer.state_dict()
    optimizer.step({"w": gl.ones(2)})
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["steps"] == optimizer.state_dict()["state"]["w"]["step"].item() == 2


def test_the_same_holds_on_the_gpu(cuda):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)).to_device(cuda)
    model[1].weight = model[0].weight
    saved = {name: x.astype(gl.float64) + 1 for name, x in model.state_dict().items()}
    model.load_state_dict(saved)
    assert (model[1].weight.tolist(), model[1].num_batches_tracked.item()) == ([2, 2], 1)
    for name, message in (("1.weight", "equal values"), ("0.num_batches_tracked", "int64 can hold")):
        with pytest.raises(ValueError, match=message):
            model.load_state_dict({**saved, name: saved[name] + 0.5})
