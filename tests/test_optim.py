"""Optimisers, against PyTorch."""

import copy

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close

SETTINGS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("Adam", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.7, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.2, "amsgrad": True, "maximize": True}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_updates_match_pytorch_with_groups_and_skipped_gradients(name, settings, mode, rng):
    ours = {key: gl.asarray(rng.normal(size=11)) for key in "ab"}
    theirs = {key: torch.tensor(np.array(tensor)) for key, tensor in ours.items()}
    groups = [{"params": {"a": ours["a"]}}, {"params": {"b": ours["b"]}, "lr": 0.5}]
    step = mode(getattr(optim, name)(groups, **settings).step)
    reference = getattr(torch.optim, name)(
        [{"params": theirs["a"]}, {"params": theirs["b"], "lr": 0.5}], **settings
    )
    for turn in range(6):
        grads = {"a": rng.normal(size=11), "b": rng.normal(size=11) if turn % 2 else None}
        step({**grads, "extra": np.ones(1)})
        for key, gradient in grads.items():
            theirs[key].grad = None if gradient is None else torch.tensor(gradient)
        reference.step()
    for key in ours:
        assert_close(ours[key], theirs[key].numpy(), 1e-12)


@pytest.mark.parametrize(
    ("select", "moved"),
    [
        (lambda m: m, "0.weight 0.bias 1.weight 1.bias"),
        (lambda m: m.parameters().values(), "0.weight 0.bias 1.weight 1.bias"),
        (lambda m: {"1.bias": m[1].bias}, "1.bias"),
        (lambda m: m[1], "1.weight 1.bias"),
        (lambda m: [{"params": m[1]}, {"params": m[0], "lr": 0.0}], "1.weight 1.bias"),
        (lambda m: [{"params": [m[1].weight]}, {"params": [m[0].bias]}], "0.bias 1.weight"),
    ],
)
def test_any_part_of_a_model_is_trained_by_the_whole_models_gradient(select, moved, mode):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before, optimizer = model.state_dict(), optim.SGD(select(model), lr=1.0)
    grads = mode(gl.grad(lambda m: (m(gl.ones(2)) ** 2).sum()))(model)
    mode(optimizer.step)(grads)
    for name, parameter in model.parameters().items():
        assert_close(parameter, before[name] - grads[name] * (name in moved.split()))


def test_names_that_the_whole_model_also_uses_do_not_mislead():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    before, grads = model.state_dict(), gl.grad(lambda m: (m(gl.ones(2)) ** 2).sum())(model)
    optim.SGD(model[1], lr=1.0).step(grads)
    assert_close(model[1][0].weight, before["1.0.weight"] - grads["1.0.weight"])


def test_layers_listed_in_another_order_get_their_own_gradients():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before, grads = model.state_dict(), gl.grad(lambda m: (m(gl.ones(2)) ** 2).sum())(model)
    gl.grad(lambda m: m.weight.sum())(model[1])
    optim.SGD([model[1], model[0]], lr=1.0).step(grads)
    for name, parameter in model.parameters().items():
        assert_close(parameter, before[name] - grads[name])


def test_a_parameter_that_is_unfrozen_later_is_trained(mode):
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    bias, optimizer = model.bias.item(), optim.SGD(model, lr=1.0)
    step = mode(lambda: optimizer.step(gl.grad(lambda m: m(gl.ones(1)).sum())(model)))
    step(), model.requires_grad_(True), step()
    assert model.bias.item() == pytest.approx(bias - 1)


def test_groups_read_like_dicts_and_take_gradients_in_order():
    a, b = gl.zeros(()), gl.zeros(())
    optimizer = optim.SGD([{"params": [a]}, {"params": [b], "lr": 2.0}], lr=1.0)
    optimizer.step([gl.asarray(1.0), gl.asarray(10.0)])
    group = optimizer.param_groups[1]
    assert (a.item(), b.item(), dict(group)["lr"], "betas" in group, group.get("momentum")) == (
        -1,
        -20,
        2,
        False,
        0,
    )


def test_groups_of_separate_modules_take_the_gradient_of_their_pair():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    before = first.bias.item(), second.bias.item()
    grads = gl.grad(lambda a, b: (a.bias + 2 * b.bias).sum(), (0, 1))(first, second)
    optim.SGD([{"params": second}, {"params": first}], lr=1.0).step(grads)
    assert (first.bias.item(), second.bias.item()) == pytest.approx((before[0] - 1, before[1] - 2))


def test_a_nesting_of_modules_and_tensors(mode):
    params = (nn.Linear(1, 1), {"scale": gl.ones(())})
    bias, optimizer = params[0].bias.item(), optim.SGD(params, lr=0.5)
    mode(lambda: optimizer.step(gl.grad(lambda p: p[0].bias.sum() + 4 * p[1]["scale"])(params)))()
    assert (params[0].bias.item(), params[1]["scale"].item()) == pytest.approx((bias - 0.5, -1))


def test_a_schedule_runs_inside_the_compiled_step(mode):
    weight = gl.zeros(())
    optimizer = optim.SGD(weight, lr=lambda step: 0.5**step)
    step = mode(optimizer.step)
    for _ in range(3):
        step(gl.ones(()))
    assert weight.item() == -1.75


def rates_applied(schedule, mode, scores):
    weight = gl.zeros((), gl.float64)
    step, rates = mode(optim.SGD(weight, lr=schedule).step), []
    for score in scores:
        weight[...] = 0
        step(gl.asarray(-1.0))
        rates.append(weight.item())
        if isinstance(schedule, optim.Plateau):
            schedule.observe(score)
    assert getattr(step, "compilations", 1) == 1
    return rates


SCHEDULES = [
    (lambda: optim.StepDecay(0.5, 3, 0.2), "StepLR", (3, 0.2)),
    (lambda: optim.ExponentialDecay(0.5, 0.9), "ExponentialLR", (0.9,)),
    (lambda: optim.CosineDecay(0.5, 11, 0.1), "CosineAnnealingLR", (11, 0.1)),
    (lambda: optim.Warmup(0.5, 4), "LinearLR", (0.25, 1.0, 3)),
    (
        lambda: optim.Plateau(0.5, "min", 0.5, 1, min_lr=0.1),
        "ReduceLROnPlateau",
        ("min", 0.5, 1, 1e-4, "rel", 0, 0.1),
    ),
    (lambda: optim.Plateau(0.5, "max", 0.5, 2), "ReduceLROnPlateau", ("max", 0.5, 2)),
]


@pytest.mark.parametrize(("make", "name", "arguments"), SCHEDULES)
def test_schedules_match_pytorch(make, name, arguments, mode):
    scores, expected = [5, 4, 4, 4.5, 3, 3, 3, 6, 3, 3, 3, 3], []
    reference = torch.optim.SGD([torch.zeros(())], lr=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, name)(reference, *arguments)
    for score in scores:
        expected.append(reference.param_groups[0]["lr"])
        reference.step()
        scheduler.step(*[score] * ("Plateau" in name))
    assert rates_applied(make(), mode, scores) == pytest.approx(expected, rel=1e-12)


def test_warm_up_leads_into_a_schedule_and_a_plateau_resumes(mode):
    assert rates_applied(optim.Warmup(optim.CosineDecay(1, 2), 2), mode, range(6)) == pytest.approx(
        [0.5, 1, 1, 0.5, 0, 0]
    )
    first, resumed = optim.Plateau(1.0, patience=1), optim.Plateau(9.0, patience=1)
    first.observe(2), first.observe(2)
    resumed.load_state_dict(first.state_dict())
    assert rates_applied(resumed, mode, [2, 2]) == [1, 0.1]


def test_a_plateau_never_raises_the_rate_to_its_floor():
    reference = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(reference, patience=0, min_lr=1e-2)
    ours = optim.Plateau(1e-4, patience=0, min_lr=1e-2)
    for score in (1.0, 1.0):
        theirs.step(score)
        ours.observe(score)
    assert ours(0).item() == reference.param_groups[0]["lr"]


@pytest.mark.parametrize(("limit", "kind"), [(1.0, 2), (100.0, 2), (1.0, 1), (0.5, np.inf)])
def test_clipping_matches_pytorch(limit, kind, mode, rng):
    grads = {"a": rng.normal(size=(3, 5)).astype(np.float32), "b": rng.normal(size=7).astype(np.float32)}
    theirs = [torch.zeros(gradient.shape) for gradient in grads.values()]
    for tensor, gradient in zip(theirs, grads.values(), strict=True):
        tensor.grad = torch.tensor(gradient)
    clipped, norm = mode(lambda grads: optim.clip_grad_norm(grads, limit, kind))(grads)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, limit, kind).numpy())
    for ours, tensor in zip(clipped.values(), theirs, strict=True):
        assert_close(ours, tensor.grad.numpy())
    assert_close(optim.clip_grad_value(grads, 0.5)["b"], grads["b"].clip(-0.5, 0.5))


def test_clipping_survives_squares_that_overflow(mode):
    clipped, norm = mode(optim.clip_grad_norm)([gl.asarray([3e30, 4e30])], 5.0)
    assert (clipped[0].tolist(), norm.item()) == (pytest.approx([3, 4]), pytest.approx(5e30))


def test_a_schedule_counts_the_optimisers_steps_and_survives_loading():
    early, late = gl.zeros(()), gl.zeros(())
    first, resumed = (optim.SGD([early, late], lr) for lr in (1.0, optim.ExponentialDecay(1.0, 0.5)))
    first.step([1.0, None]), first.step([1.0, None])
    resumed.load_state_dict(first.state_dict())
    resumed.step([1.0, 1.0])
    assert (early.item(), late.item()) == (-2.25, -0.25)


def test_a_bad_gradient_changes_nothing():
    model = nn.Linear(2, 1)
    before, optimizer = model.weight.tolist(), optim.Adam(model)
    with pytest.raises(KeyError, match=r"no gradient for \['bias'\]"):
        optimizer.step({"weight": gl.ones((1, 2))})
    with pytest.raises(ValueError, match=r"shape \(1,\) for 'bias', got \(2,\)"):
        optimizer.step({"weight": gl.ones((1, 2)), "bias": gl.ones(2)})
    assert model.weight.tolist() == before


def test_saved_state_resumes_to_the_same_bits_without_compiling_again(tmp_path):
    model = nn.Linear(3, 2)
    optimizer = optim.Adam(model, lr=0.1)
    step = gl.jit(lambda: optimizer.step(gl.grad(lambda m: (m(gl.ones(3)) ** 2).sum())(model)))
    for earlier in (0, 2):
        for _ in range(earlier):
            step()
        gl.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run")
        outcomes = []
        for _ in range(2):
            step(), step()
            outcomes.append(model.weight.tolist())
            optimizer.lr = 5
            model.load_state_dict(gl.load(tmp_path / "run")["model"])
            optimizer.load_state_dict(gl.load(tmp_path / "run")["optimizer"])
        assert outcomes[0] == outcomes[1]
    assert step.compilations == 1
    with pytest.raises(ValueError, match="another optimiser's"):
        optim.SGD(model).load_state_dict(optimizer.state_dict())


def test_it_follows_a_model_that_is_converted_or_copied_with_it():
    model = nn.Linear(1, 1, bias=False)
    model.weight = [[0.0]]
    optimizer, grads = optim.SGD(model, lr=1.0, momentum=0.5), {"weight": np.ones((1, 1))}
    optimizer.step(grads)
    model, optimizer = copy.deepcopy((model, optimizer))
    step = gl.jit(optimizer.step)
    step(grads)
    model.astype(gl.float64)
    step(grads)
    assert (model.weight.item(), optimizer.state_dict()["state"]["weight"]["momentum_buffer"].dtype) == (
        -4.25,
        gl.float64,
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.SGD(m, lr=-1), "learning rate of zero or more"),
        (lambda m: optim.SGD(m, nesterov=True), "momentum"),
        (lambda m: optim.RMSprop(m, eps=-1), "eps of zero or more"),
        (lambda m: optim.Adam(m, betas=(0.9, 1)), "betas"),
        (lambda m: optim.SGD(nn.ReLU()), "no trainable tensors"),
        (lambda m: optim.SGD([{"params": m}, {"params": [m.bias]}]), "in several"),
        (lambda m: optim.SGD([{"params": m, "decay": 1}]), "decay"),
        (lambda m: optim.SGD([np.ones(2)]), "got ndarray"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.6}),
        ("Adam", {"betas": (0.6, 0.6)}),
        ("RMSprop", {"alpha": 0.6, "momentum": 0.6}),
    ],
)
def test_state_does_not_stay_among_the_subnormals(name, settings):
    weight = gl.ones(3)
    optimizer = getattr(optim, name)({"w": weight}, **settings)
    step = gl.jit(lambda gradient: optimizer.step({"w": gradient}))
    for count in range(250):
        step(gl.full(3, float(count == 0)))
    memories = [x for x in gl.tree.leaves(optimizer.state_dict()) if np.shape(x) == (3,)]
    assert memories and not np.any(memories)
