"""The promise that `jit` changes speed, not results."""

import copy
import dataclasses
import functools
import math
import re
import types
import warnings
from collections import deque, namedtuple

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close

SCALE = 2.0
TABLE = np.ones(3, np.float32)


def scaled(x):
    return x * SCALE


def test_arguments_and_results_keep_their_nesting():
    Pair = namedtuple("Pair", "low high")
    function = gl.jit(lambda tree, *, sign: {"a": [Pair(tree["x"][0] * sign, None)], "n": 3, "s": "text"})
    result = function({"x": (np.arange(2), 5)}, sign=-1)
    assert result["a"][0].low.tolist() == [0, -1]
    assert (result["a"][0].high, result["n"], result["s"]) == (None, 3, "text")


# What the function captures


def test_captured_tensors_and_arrays_are_read_afresh():
    tensor, array = gl.ones(3), np.ones(3, np.float32)
    function = gl.jit(lambda: tensor * array + array[::-1])
    assert function().tolist() == [2, 2, 2]
    tensor[0], array[0] = 5, 10
    assert function().tolist() == [51, 2, 11]
    assert function.compilations == 1


def test_a_captured_name_can_be_rebound_without_compiling(monkeypatch):
    tensors = [gl.ones(3)]
    function = gl.jit(lambda: tensors[0] * TABLE)
    for value in (2, 3):
        tensors = [gl.full(3, float(value))]
        monkeypatch.setitem(globals(), "TABLE", np.full(3, value, np.float32))
        assert function().tolist() == [value**2] * 3
    assert function.compilations == 1
    tensors = [gl.ones((2, 3))]
    assert function().shape == (2, 3)


def test_two_names_for_one_tensor_can_part():
    first = second = gl.ones(2)
    function = gl.jit(lambda: first * 10 + second)
    assert function().tolist() == [11, 11]
    second = gl.zeros(2)
    assert function().tolist() == [10, 10]


def test_numpy_arithmetic_on_a_captured_array_does_not_go_stale():
    array = np.ones(2, np.float32)
    function = gl.jit(lambda x: x * array + array.sum())
    assert function(gl.ones(2)).tolist() == [3, 3]
    array[0] = 5
    assert function(gl.ones(2)).tolist() == [11, 7]


def test_numpy_arithmetic_in_a_helper_or_a_module_does_not_go_stale():
    class Weighted(nn.Module):
        def forward(self, x):
            return (x * self.weights).sum() / self.weights.sum()

    def weighted(x, weights):
        return (x * weights).sum() / (weights * 2)[:1] * 2

    model, array = Weighted(), np.ones(2, np.float32)
    model.weights, functions = array, [gl.jit(model), gl.jit(lambda x: weighted(x, array) / 2)]
    for array[:] in (1, 3):
        assert [function(gl.asarray([1.0, 2.0])).item() for function in functions] == [1.5, 1.5]


def test_a_numpy_array_may_be_reused_inside_the_function(mode):
    def function(x):
        mask, total = np.zeros(2, np.float32), 0
        for mask[:] in (1, 10):
            total += (x * mask).sum()
        mask[:] = 100
        return total

    compiled = mode(function)
    assert [compiled(gl.ones(2)).item() for _ in range(2)] == [22, 22]


def test_writes_reach_arguments_and_captures(mode):
    count, array, column = gl.zeros((), gl.int64), np.zeros(2), np.zeros((2, 2))[:, 1]

    @mode
    def function(x):
        count[...] += 1
        view = gl.asarray(array)
        view += 2
        x += 3

    function(column), function(column)
    assert (count.item(), array.tolist(), column.base.tolist()) == (2, [4, 4], [[0, 6], [0, 6]])


def test_tensors_made_inside_start_afresh_at_each_call(mode):
    @mode
    def function(x):
        made = [gl.zeros(2), gl.asarray([0.0, 0.0]), gl.asarray(np.zeros(2, np.float32))]
        for tensor in made:
            tensor += x
        return sum(made)

    assert [function(gl.ones(2)).tolist() for _ in range(2)] == [[3, 3], [3, 3]]


def test_tensors_can_swap(mode):
    def swap(a, b):
        kept = a.copy()
        a[...], b[...] = b, kept

    a, b = gl.zeros(40), gl.ones(40)
    mode(swap)(a, b)
    assert (a.sum().item(), b.sum().item()) == (40, 0)


def test_sharing_among_arguments_and_captures_is_respected():
    def shift(target, source):
        target += source
        return source.sum() + whole.sum()

    compiled = gl.jit(shift)
    cuts = [np.s_[:4], np.s_[4:], np.s_[1:5], np.s_[::2], np.s_[3::-1]]
    for target, source in [(0, 1), (0, 0), (2, 0), (0, 2), (3, 0), (0, 4), (0, 1)]:
        whole = np.arange(8.0)
        expected, after = shift(whole[cuts[target]], whole[cuts[source]]), whole
        whole = gl.arange(8.0, dtype=gl.float64)
        assert compiled(whole[cuts[target]], whole[cuts[source]]).item() == expected
        assert whole.tolist() == after.tolist()


def test_an_argument_may_be_the_tensor_that_the_function_writes():
    state = gl.ones(40)

    @gl.jit
    def function(x):
        state[...] += 1
        return x.sum()

    assert [function(x).item() for x in (gl.ones(40), state, gl.ones(40))] == [40, 120, 40]


class Counting(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter([2.0])
        self.register_buffer("calls", gl.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return (self.weight * x).sum()


def test_assigning_to_a_parameter_or_buffer_writes_it_in_place(mode):
    model = Counting()
    weight, calls = model.weight, model.calls

    @mode
    def step(x):
        model.weight = model.weight - gl.grad(lambda m: m(x))(model)["weight"]

    step(gl.ones(1)), step(gl.ones(1))
    assert model.weight is weight and model.calls is calls
    assert (weight.item(), calls.item()) == (0, 2)


# Python numbers and flags


def test_a_changed_argument_takes_effect():
    function = gl.jit(lambda x, times, negate: -x * times if negate else x * times)
    assert [function(gl.ones(()), n, flag).item() for n, flag in [(2, True), (3, True), (3, False)]] == [
        -2,
        -3,
        3,
    ]
    identity = gl.jit(lambda x: gl.asarray(x))
    assert [identity(x).dtype for x in (1, True, 1.0)] == [gl.int64, gl.bool, gl.float32]


def test_float_arguments_are_run_time_values_that_take_the_tensors_dtype():
    function = gl.jit(lambda x, rate: (x * (1 - rate / 3), rate * 2))
    for rate in (0.1, np.float64(0.2), 0.3):
        for dtype in (np.float32, np.float64):
            result, doubled = function(np.ones(2, dtype), rate)
            assert (result.dtype, result[0].item(), doubled) == (dtype, dtype(1 - rate / 3), rate * 2)
    assert function.compilations == 2


def test_python_code_may_look_at_a_float_argument():
    function = gl.jit(lambda x, scale: x * math.sqrt(scale) if scale > 1 else x)
    assert [function(gl.ones(()), scale).item() for scale in (4.0, 0.5, 9.0, 4.0)] == [2, 1, 3, 2]
    assert function.compilations == 3


def test_static_arguments_arrive_as_they_are():
    function = gl.jit(lambda x, power: x * np.exp2(power) * isinstance(power, float), static_argnames="power")
    assert (function(gl.ones(()), 2.0).item(), function(gl.ones(()), power=3.0).item()) == (4, 8)


def test_a_changed_global_takes_effect_through_helpers(monkeypatch):
    function = gl.jit(gl.grad(lambda x: functools.partial(scaled)(x)))
    assert function(1.0).item() == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert function(1.0).item() == 5


@dataclasses.dataclass
class Config:
    beta: float = 1.0
    step: int = 0

    @property
    def doubled(self):
        return 2 * self.beta


def test_changed_cells_attributes_and_items_take_effect():
    scale, config, options, nested = 1.0, Config(), {"beta": 1.0}, types.SimpleNamespace(inner=[{"k": 1.0}])
    whole, by_method, by_property = Config(), {"beta": 1.0}, Config()

    def beta_of(anything):
        return anything.beta

    @gl.jit
    def function(x):
        numbers = (
            scale,
            config.beta,
            options["beta"],
            nested.inner[0]["k"],
            beta_of(whole),
            by_method.get("beta"),
        )
        return x * math.prod(numbers) * by_property.doubled

    results = [function(gl.ones(())).item()]
    scale = 2.0
    results.append(function(gl.ones(())).item())
    with pytest.warns(gl.RecompileWarning):
        for holder in (vars(config), options, vars(whole), by_method, vars(by_property), nested.inner[0]):
            holder.update(beta=2.0, k=2.0)
            results.append(function(gl.ones(())).item())
    assert results == [2**n for n in range(1, 9)]


def test_state_that_the_function_does_not_read_causes_no_compiling():
    config, options, model = Config(), {"beta": 1.0, "step": 0}, nn.Linear(2, 2)
    function = gl.jit(lambda x: model(x) * config.beta * options["beta"])
    for step in range(3):
        config.step = options["step"] = model.steps_taken = step
        function(gl.ones(2))
    assert function.compilations == 1


@pytest.mark.parametrize("base", [object, nn.Module])
def test_state_is_followed_through_super_and_constructors(base):
    options = {"base": 1.0, "built": 1.0}

    class Helper:
        def __init__(self):
            self.factor = options["built"]

    class Parent(base):
        def apply(self, x):
            return x * options["base"] * self.own * Helper().factor

    class Child(Parent):
        def apply(self, x):
            return super().apply(x)

    child = Child()
    child.own, function = 1.0, gl.jit(lambda x: child.apply(x))
    results = [function(gl.ones(())).item()]
    for change in (
        lambda: options.update(base=2.0),
        lambda: options.update(built=3.0),
        lambda: setattr(child, "own", 5.0),
    ):
        change()
        results.append(function(gl.ones(())).item())
    assert results == [1, 2, 6, 30]


def test_other_containers_and_the_sign_of_zero_are_followed():
    queue, memo, zero = deque([1.0]), {"beta": 1.0, "epoch": 0}, 0.0

    @gl.jit
    def function(x):
        memo.setdefault("seen", True)
        return x * queue[0] * memo.get("beta"), x / zero

    function(gl.ones(()))
    queue[0] = 2.0
    assert function(gl.ones(()))[0].item() == 2
    memo["beta"] = 3.0
    assert function(gl.ones(()))[0].item() == 6
    zero = -0.0
    assert function(gl.ones(()))[1].item() == -math.inf


def test_large_tables_are_followed_with_few_guards():
    table, rows, seen, key = dict.fromkeys(range(5000), 1.0), [object() for _ in range(5000)], set(), 7

    @gl.jit
    def function(x):
        seen.add(len(seen))
        return x * table[key] * len(rows)

    assert [function(gl.ones(())).item() for _ in range(2)] == [5000, 5000]
    table[key] = 2.0
    assert function(gl.ones(())).item() == 10_000
    rows.pop()
    assert (function(gl.ones(())).item(), function.compilations) == (9998, 3)
    assert len(function.prepare((gl.ones(()),), {})[0]._guards._all) < 10


def test_the_length_of_an_item_is_followed():
    groups, chosen = [[0], [0]], 1
    function = gl.jit(lambda x: x * len(groups[chosen]))
    function(gl.ones(()))
    groups[1].append(0)
    assert function(gl.ones(())).item() == 2


def test_the_items_of_a_list_that_len_is_mapped_over_are_followed():
    rows = [[0], [0, 0]]
    function = gl.jit(lambda x: x * sum(map(len, rows)))
    function(gl.ones(()))
    rows[0].append(0)
    assert function(gl.ones(())).item() == 4


def test_the_length_of_a_set_or_an_object_is_followed():
    class Dataset:
        def __init__(self):
            self.rows = [0]

        def __len__(self):
            return len(self.rows)

    words, dataset = {"a"}, Dataset()
    function = gl.jit(lambda x: x * len(words) * len(dataset))
    function(gl.ones(()))
    words.add("b")
    assert function(gl.ones(())).item() == 2
    dataset.rows += [0, 0]
    assert [function(gl.ones(())).item() for _ in range(2)] == [6, 6]
    assert function.compilations == 3


def test_an_object_argument_is_guarded_only_where_it_is_read():
    class Trainer(Config):
        @gl.jit
        def run(self, x, options):
            return x * self.beta * options.doubled

    trainer, options = Trainer(), Config()
    for trainer.step in range(3):
        options.step += 1
        trainer.run(gl.ones(()), options=options)
    assert Trainer.run.compilations == 1
    trainer.beta, options.beta = 3.0, 5.0
    assert trainer.run(gl.ones(()), options=options).item() == 30


def test_a_bound_method_follows_its_object():
    class Trainer:
        def __init__(self):
            self.gain, self.log, self.step = 1.0, [], gl.jit(self._step)

        def _step(self, x):
            return self._apply(x)

        def _apply(self, x):
            return x * self.gain

    trainer = Trainer()
    for trainer.gain in (1.0, 1.0, 3.0):
        trainer.log.append(trainer.step(gl.ones(())).item())
    assert (trainer.log, trainer.step.compilations) == ([1, 1, 3], 2)


class Tuned(nn.Module):
    shift = 0.0

    def __init__(self):
        self.gain, self.options, self.layers = 1.0, {"power": 1}, []

    @gl.jit
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return (x * self.gain * SCALE + self.shift) ** self.options["power"] * getattr(self, "extra", 1)


def test_whatever_a_module_reads_takes_effect(monkeypatch):
    model, x = Tuned(), gl.asarray(-1.0)
    results = [model(x).item()]
    changes = [
        lambda: setattr(model, "gain", 2.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: monkeypatch.setattr(Tuned, "shift", 1.0),
        lambda: model.options.update(power=2),
        lambda: setattr(model, "extra", 2),
        lambda: model.layers.append(nn.ReLU()),
    ]
    for change in changes:
        change()
        results.append(model(x).item())
    assert results == [-2, -4, -6, -5, 25, 50, 2]


def test_each_variant_stays_cached():
    model = nn.Sequential(nn.Dropout(0.5))
    function = gl.jit(lambda x: model(x))
    for _ in range(3):
        for size in (100, 50):
            for training in (True, False):
                model.train(training)
                assert (function(gl.ones(size)) == 1).all().item() is not training
    assert function.compilations == 4


def test_freezing_replacing_and_converting_parameters_take_effect():
    model = nn.Linear(2, 1)
    function = gl.jit(lambda x: gl.value_and_grad(lambda m: m(x).sum())(model))
    assert list(function(gl.ones(2))[1]) == ["weight", "bias"]
    model.bias.requires_grad_(False)
    assert list(function(gl.ones(2))[1]) == ["weight"]
    model.weight, model.bias = nn.Parameter([[1.0, 2.0]]), None
    assert function(gl.ones(2))[0].item() == 3
    model.astype(gl.float64)
    assert function(gl.ones(2))[0].dtype == gl.float64


def test_modules_as_arguments_are_told_apart():
    first = nn.Linear(2, 1)
    second, function = copy.deepcopy(first), gl.jit(lambda model: model(gl.ones(2)))
    second.bias += 1
    assert_close(function(second) - function(first), [1])


def test_learning_rates_change_without_compiling_and_other_settings_take_effect():
    weight = gl.zeros(1)
    optimizer = optim.SGD([weight], lr=1.0)
    step = gl.jit(lambda: optimizer.step([gl.ones(1)]))
    step()
    optimizer.lr = 10
    step()
    optimizer.param_groups[0]["lr"] = 100.0
    step()
    assert (weight.item(), step.compilations) == (-111, 1)
    optimizer.maximize = True
    step()
    assert weight.item() == -11


def test_a_mode_set_inside_the_function_is_no_reason_to_compile():
    model = nn.Dropout()

    @gl.jit
    def predict(x):
        result = model.eval()(x)
        model.train()
        return result

    assert [predict(gl.ones(9)).sum().item() for _ in range(3)] == [9, 9, 9]
    assert predict.compilations == 1


def test_repeated_recompiling_warns_once_and_names_the_cause():
    size = 0
    by_cell, by_shape = gl.jit(lambda x: x + size), gl.jit(lambda x: x + len(x))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(1, 12):
            by_cell(gl.ones(())), by_shape(gl.ones(size))
    assert [warning.category for warning in caught] == [gl.RecompileWarning] * 2
    assert "a change in size" in str(caught[0].message)
    assert "argument 0 (from float32 of shape (7,) to float32 of shape (8,))" in str(caught[1].message)
    assert re.search(r"pinned at .*test_jit.py, line \d+: by_cell, by_shape = ", str(caught[1].message))
    assert caught[0].filename == __file__


# Effects, escapes and errors


def test_python_effects_happen_only_while_tracing(capsys):
    calls, seen = 0, []

    @gl.jit
    def function(x):
        nonlocal calls
        calls += 1
        seen.append(1)
        print("tracing")
        return x + np.random.rand()

    results = {function(gl.ones(size))[0].item() for size in (1, 2) * 3}
    assert (calls, len(seen), len(results), capsys.readouterr().out) == (2, 2, 2, "tracing\n" * 2)


def test_an_escaped_value_raises_when_used():
    leaked = []
    gl.jit(lambda x: leaked.append(x + 1))(gl.ones(2))
    assert repr(leaked[0]) == "Tensor(traced float32[2])"
    for use in (np.asarray, gl.sum, gl.jit(gl.sum), gl.jit(lambda x: leaked[0] * 2), gl.grad(gl.sum)):
        with pytest.raises(gl.TracingError, match="return it from the function"):
            use(leaked[0])


def test_rebinding_a_captured_tensor_raises_at_the_next_call():
    state = gl.zeros(())

    @gl.jit
    def advance():
        nonlocal state
        state = state + 1

    advance()
    with pytest.raises(gl.TracingError, match="write it into an existing tensor"):
        advance()


def test_random_draws_are_fresh_and_replayed_by_the_seed():
    def draw():
        return gl.random.uniform(5), gl.random.randint(5, 100), gl.random.permutation(5)

    runs = []
    for function in (draw, gl.jit(draw), gl.jit(draw)):
        gl.seed(7)
        runs.append([[t.tolist() for t in function()] for _ in range(2)])
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]


def test_results_never_alias_what_a_later_call_overwrites():
    state, constant = gl.zeros(2), [1.0, 2.0]

    @gl.jit
    def function(x):
        state[...] += x
        return state, state[:1], x * 2, gl.asarray(constant)

    first = function(gl.ones(2))
    first[3][...] = 0
    assert function(gl.full(2, 5.0))[3].tolist() == constant
    assert [t.tolist() for t in first[:3]] == [[1, 1], [1], [2, 2]]


def test_a_python_if_on_a_traced_value_shows_the_line_and_names_cond():
    def function(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(gl.TracingError, match=r"(?s)test_jit.py.*return x if x.sum\(\) > 0 else -x.*gl.cond"):
        gl.jit(function)(gl.ones(2))
    assert gl.grad(function)(-3.0).item() == -1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + gl.ones(4),
        lambda x: x @ x,
        lambda x: x.sum(axis=2),
        lambda x: x.reshape(4),
        lambda x: x[2],
        lambda x: x[gl.asarray([0, 5])],
        lambda x: (x[:, (x[0] * 3).astype(gl.int32)], x)[1],
        lambda x: x.astype(gl.int32).__iadd__(x),
        lambda x: gl.broadcast_to(x, (2, 2, 3)).__iadd__(1),
        lambda x: x[:0].max(),
        lambda x: nn.cross_entropy(x, x.sum(1).astype(gl.int64)),
    ],
)
def test_errors_are_the_same_eager_and_compiled(mistake):
    errors = []
    for function in (mistake, gl.jit(mistake)):
        with pytest.raises((ValueError, TypeError, IndexError)) as caught:
            function(gl.ones((2, 3)))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_jit_and_grad_nest_in_any_order():
    cube = gl.jit(lambda x: x**3)
    assert [f(2.0).item() for f in (gl.grad(cube), gl.jit(gl.grad(gl.jit(gl.grad(cube)))))] == [12, 12]


def test_a_tensor_that_gives_topk_its_k_is_followed():
    k = gl.asarray(1)
    captured, passed = gl.jit(lambda x: gl.topk(x, k).indices), gl.jit(lambda x, k: gl.topk(x, k).indices)
    for k[...], expected in ((1, [3]), (3, [3, 2, 1]), (1, [3])):
        assert captured(gl.arange(4)).tolist() == passed(gl.arange(4), k).tolist() == expected
    assert captured.compilations == passed.compilations == 2


def test_a_parameter_that_is_converted_and_back_is_still_the_one_written():
    model = nn.Linear(1, 1)
    model.bias = [0.0]
    bump = gl.jit(lambda: model.bias.__iadd__(1))
    bump()
    model.astype(gl.float64).astype(gl.float32)
    bump()
    assert model.bias.item() == 2


def test_a_profile_counts_each_kernels_runs_and_work_and_writes_nothing():
    weight, state = gl.ones((16, 16)), gl.random.get_state()

    def step(x):
        y = gl.scan(lambda y, _: (gl.tanh(y @ weight), None), x, length=7)[0]
        weight[...] += gl.random.normal(()) * y.sum()

    found = gl.profile(step, gl.ones((40, 16)))
    (product,) = (kernel for kernel in found.kernels if kernel.flops)
    assert (product.runs, product.flops) == (7, 7 * 2 * 40 * 16 * 16)
    assert product.nbytes == 7 * 4 * (640 + 256 + 640)
    assert product.description in repr(found) and min(product.seconds, found.peak_flops, found.peak_bytes) > 0
    assert (weight == 1).all() and (gl.random.get_state() == state).all()
