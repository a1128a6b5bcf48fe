"""`torch.compile(backend="gradloom")` gives what PyTorch gives without it."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradloom.aten import compiled as backend
from harness import LENGTH, run_python
from torch_programs import PROGRAMS, Reversal, assert_same, outcome


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Those that the test compiles."""
    made, original = [], backend.compiled
    monkeypatch.setattr(backend, "compiled", lambda *args: made.append(original(*args)) or made[-1])
    monkeypatch.setattr(backend, "_warned", set())
    torch._dynamo.reset()
    torch.manual_seed(0)
    return made


def compiled(function, **options):
    return torch.compile(function, backend="gradloom", **options)


def compilations(graphs):
    return sum(graph._jitted.compilations for graph in graphs)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # Dynamo does so
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name, graphs):
    inputs = [torch.randn(4, 3, requires_grad=True) for _ in range(2)]
    assert_same(outcome(compiled(PROGRAMS[name]), inputs), outcome(PROGRAMS[name], inputs))
    assert compilations(graphs)


def test_a_training_loop_at_any_batch_size(graphs):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 2)
    )
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    runs = [(x, torch.optim.SGD(x.parameters(), 0.1)) for x in (model, compiled(twin))]
    for batch in (4, 5, 9, 2):
        images, labels = torch.randn(batch, 2, 5, 5), torch.randint(2, (batch,))
        for run, optimizer in runs:
            optimizer.zero_grad()
            F.cross_entropy(run(images), labels).backward()
            optimizer.step()
    assert_same(twin.state_dict(), model.state_dict())
    assert compilations(graphs) == 2
    with torch.inference_mode():
        assert_same(runs[1][0].eval()(images), model.eval()(images))


def test_results_lie_as_pytorchs_do():
    x, weight = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last), torch.randn(5, 3, 1, 1)
    assert compiled(F.conv2d)(x, weight).stride() == F.conv2d(x, weight).stride()


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_writes_reach_the_inputs_and_views_stay_views(wants_gradient):
    def function(x, weight):
        x[1:] += weight
        y = x.clone() * weight
        return x.t()[1], y, y[0]

    states = []
    for run in (function, compiled(function)):
        x, weight = torch.arange(8.0).reshape(4, 2)[1:], torch.ones(2, requires_grad=wants_gradient)
        column, y, row = run(x, weight)
        assert x._version
        column += 10
        row *= 2
        states.append([x, y, torch.autograd.grad(y.sum(), weight) if wants_gradient else None])
    assert_same(*states)


def test_what_backward_needs_is_safe_from_the_caller():
    function, x = compiled(lambda x, y: torch.tanh(x * y)), torch.randn(5, requires_grad=True)
    first, second, factor = function(x, torch.ones(5)), function(x, 2 * torch.ones(5)), torch.ones(5)
    first += 1
    (first + second).sum().backward()
    assert_same(x.grad, 1 - x.tanh() ** 2 + 2 * (1 - (2 * x).tanh() ** 2))
    result = function(x, factor)
    factor += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_backward_twice_and_through_some_results():
    table, other = (torch.randn(4, 2, requires_grad=True) for _ in range(2))

    def function(table, other):
        return table[torch.tensor([1, 1, 3])].exp().cumsum(0), other.sin()

    (found, _), (expected, _) = compiled(function)(table, other), function(table, other)
    for seed in torch.randn(2, 3, 2):
        gradients = (
            torch.autograd.grad(y, [table, other], seed, True, allow_unused=True) for y in (found, expected)
        )
        assert_same(*gradients)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(found.sum(), table, create_graph=True)
    found.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        found.sum().backward()


def test_numbers_that_vary_are_compiled_for_once(graphs):
    def function(x, count, rate):
        return x[:count] * rate + count, count * 2

    x, run = torch.randn(9), compiled(function)
    for count in range(2, 7):
        assert_same(run(x, count, count / 7), function(x, count, count / 7))
    assert compilations(graphs) == 2
    assert_same(run(x, -2, 0.5), function(x, -2, 0.5))


def test_draws_follow_pytorchs_seed():
    run, x = (
        compiled(lambda x: checkpoint(F.dropout, x, 0.25, use_reentrant=False)),
        torch.ones(999, requires_grad=True),
    )
    draws = [run(x), run(x), torch.manual_seed(0) and run(x)]
    assert not draws[0].equal(draws[1]) and draws[0].equal(draws[2])
    assert 0.2 < (draws[0] == 0).float().mean() < 0.3
    assert_same(torch.autograd.grad(draws[1].sum(), x)[0], draws[1])


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)), torch.randn(4, 8)
    with torch.autocast("cpu"):
        found, expected = compiled(model)(x), model(x)
    assert found.dtype == torch.bfloat16
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (found, expected)]
    torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]], atol=0.05, rtol=0.05)


def test_it_runs_on_pytorchs_threads(graphs):
    before, x = torch.get_num_threads(), torch.randn(300, 300)
    run = compiled(lambda x: x @ x)
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            assert_same(run(x), x @ x)
    finally:
        torch.set_num_threads(before)
    assert {v.backend.threads for g in graphs for own in g._jitted._variants.values() for v in own} == {1, 3}


def test_an_op_without_a_rule_runs_in_pytorch_with_one_warning(graphs):
    def function(x, y):
        values, places = torch.cummax(x * y, 0)
        return torch.cummax(values.sin() + places, 0)[0], y.cos()

    run = compiled(function)
    with pytest.warns(backend.FallbackWarning, match="aten.cummax has no rule") as warned:
        for rows in (4, 5, 6):
            inputs = [torch.randn(rows, 3, requires_grad=True) for _ in range(2)]
            assert_same(outcome(run, inputs), outcome(function, inputs))
    assert len(warned) == 1 and compilations(graphs) == 2


def test_a_graph_that_cannot_be_recorded_runs_in_pytorch():
    table = nn.Embedding(5, 2, sparse=True)
    with pytest.warns(
        backend.FallbackWarning, match="a whole graph runs in PyTorch, because of a sparse gradient"
    ):
        compiled(table)(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse


def test_options_and_hooks_that_change_only_gradients_are_kept():
    def hooked(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient * 3)
        return y.sum()

    table, x = nn.Embedding(3, 1, padding_idx=0, scale_grad_by_freq=True), torch.ones(1, requires_grad=True)
    with pytest.warns(backend.FallbackWarning, match="embedding|register_hook"):
        (compiled(table)(torch.tensor([0, 1, 1, 2])).sum() + compiled(hooked)(x)).backward()
    assert (table.weight.grad.ravel().tolist(), x.grad.item()) == ([0, 1, 1], 6)


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_a_functions_float_may_vary():
    run, x = compiled(lambda x, rate: Reversal.apply(x * 2, x, rate)[0]), torch.ones(1, requires_grad=True)
    assert [torch.autograd.grad(run(x, rate), x)[0].item() for rate in (0.5, 1.5, 2.5)] == [-1, -3, -5]


def test_a_bad_index_raises_and_the_function_still_works():
    run = compiled(nn.Embedding(3, 2))
    with pytest.raises(IndexError, match="got 3"):
        run(torch.tensor([3]))
    assert run(torch.tensor([2])).shape == (1, 2)


@pytest.mark.slow
def test_the_samples_of_op_db():
    """In a process of its own, since importing those changes PyTorch's settings."""
    script = f"from torch_ops import *; found, errors = survey({LENGTH}); print(errors or len(found[NATIVE]))"
    printed = run_python(script, timeout=900 * LENGTH)
    promised = re.search(
        r"(\d+) run natively and agree", (Path(__file__).parents[1] / "docs/pytorch.md").read_text("utf-8")
    )
    assert printed.strip().isdecimal(), printed
    assert int(printed) >= int(promised[1])
