"""`fit`, `evaluate` and `predict`."""

import copy
import functools
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rich
import torch

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close


@pytest.fixture
def data(rng):
    x = rng.normal(size=(70, 3))
    return x, (x[:, 0] > x[:, 1]).astype(np.int32)


def test_fit_is_the_plain_loop_with_a_short_last_batch(data):
    model = nn.Linear(3, 2)
    twin = copy.deepcopy(model)
    history = gl.fit(model, nn.cross_entropy, optim.SGD(model, lr=0.5), data, batch_size=32, shuffle=False)
    optimizer, total = optim.SGD(twin, lr=0.5), 0
    for start in (0, 32, 64):
        x, y = data[0][start : start + 32].astype(np.float32), data[1][start : start + 32]
        value, grads = gl.value_and_grad(lambda m, x, y: nn.cross_entropy(m(x), y))(twin, x, y)
        optimizer.step(grads)
        total += value.item() * len(x)
    assert_close(model.weight, twin.weight)
    assert history == {"loss": [pytest.approx(total / 70)]}


def test_fit_learns_validates_and_repeats_from_a_seed(data, capsys):
    histories = []
    for _ in range(2):
        gl.seed(1)
        model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2)).eval()
        optimizer = optim.Adam(model, lr=0.05)
        histories.append(
            gl.fit(
                model,
                nn.cross_entropy,
                optimizer,
                data,
                epochs=12,
                batch_size=35,
                validation=data,
                metrics=["accuracy"],
            )
        )
    assert histories[0] == histories[1]
    assert histories[0]["val_accuracy"][-1] > 0.95
    assert not model.training
    logits = gl.predict(model.train(), data[0], batch_size=32)
    assert (logits.shape, logits.dtype, model.training) == ((70, 2), gl.float32, True)
    assert histories[0]["val_loss"][-1] == pytest.approx(nn.cross_entropy(logits, data[1]).item(), rel=1e-4)
    assert gl.evaluate(model, gl.accuracy, data)["loss"] == pytest.approx(
        (np.argmax(np.asarray(logits), 1) == data[1]).mean()
    )
    assert capsys.readouterr().out.splitlines()[-1].startswith("epoch 12/12  loss 0.")


class Sum(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(0.0)
        self.register_buffer("first", gl.zeros(3))
        self.register_buffer("total", gl.zeros(()))

    def forward(self, a, more):
        self.first, self.total = a[:3], self.total + a.sum()
        return self.weight * (a + more["b"])


def test_inputs_nest_and_each_epoch_sees_every_row_once_in_a_new_order():
    a, model, firsts = np.arange(40.0), Sum(), set()
    for _ in range(3):
        history = gl.fit(
            model,
            nn.mse_loss,
            optim.SGD(model, lr=2e-4),
            ((a, {"b": gl.asarray(a)}), list(6 * a)),
            batch_size=10,
        )
        firsts.add(tuple(model.first.tolist()))
    assert (model.total.item(), len(firsts)) == (3 * a.sum(), 3)
    assert model.weight.item() == pytest.approx(3, abs=0.01)
    assert history["loss"][0] < 0.01


def test_ready_batches_and_an_objective(capsys):
    model = Sum()
    objective = lambda model, batch: ((model.weight - batch["x"]) ** 2).mean()  # noqa: E731
    gl.fit(
        model, None, optim.SGD(model, lr=0.5), [{"x": np.full(2, 4.0)}], objective=objective, progress=False
    )
    assert (model.weight.item(), capsys.readouterr().out) == (4, "")


def test_a_stale_optimiser_a_nan_loss_and_a_meaningless_accuracy_are_refused(data):
    model = nn.Linear(3, 2)
    with pytest.raises(ValueError, match="make a new optimiser"):
        gl.fit(model, nn.cross_entropy, optim.SGD(nn.Linear(3, 2)), data)
    data[0][40] = np.nan
    with pytest.raises(FloatingPointError, match="step 2 of epoch 1"):
        gl.fit(model, nn.cross_entropy, optim.SGD(model), data, shuffle=False)
    with pytest.raises(ValueError, match="two or more classes"):
        gl.accuracy(gl.ones((3, 1)), gl.zeros((3, 1)))


def test_a_frozen_batch_norm_stays_frozen_and_a_short_batch_can_be_dropped(data):
    model = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 2), nn.BatchNorm1d(2))
    gl.fit(model, nn.cross_entropy, optim.SGD(model), data, batch_size=23, drop_last=True)
    assert [model[place].num_batches_tracked.item() for place in (0, 2)] == [0, 3]


def test_a_replaced_layer_and_outputs_without_rows_are_pointed_out(data):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    optimizer, model[1] = optim.SGD(model), nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="after replacing a layer"):
        gl.fit(model, nn.cross_entropy, optimizer, data)
    with pytest.raises(ValueError, match="one row for each"):
        gl.predict(model.append(gl.sum), data[0])


def test_accuracy_leaves_ignored_labels_out():
    assert gl.accuracy(gl.eye(4), np.array([0, 2, -100, -100])).item() == 0.5


@pytest.mark.parametrize(
    ("width", "pieces"), [(100, ("2/3", "examples/s", "━")), (30, ("epoch 1/1 2/3 loss",))]
)
def test_a_terminal_gets_a_live_bar(width, pieces, data, monkeypatch):
    terminal, model = io.StringIO(), nn.Linear(3, 2)
    terminal.isatty = lambda: True
    rich.reconfigure()  # as after any use of rich while the output was redirected
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr("gradloom.training.progress._SECONDS_BETWEEN_REDRAWS", 0)
    gl.fit(model, nn.cross_entropy, optim.SGD(model), data)
    assert all(piece in terminal.getvalue() for piece in pieces) and "…" not in terminal.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"data": (x, y[:-1])}, "first sizes must be equal"),
        (lambda x, y: {"data": (x, y), "validation": (x[:5], y)}, "first sizes must be equal"),
        (lambda x, y: {"data": (x[:0], y[:0])}, "no examples"),
        (lambda x, y: {"data": (x, y, y)}, r"\(inputs, targets\)"),
        (lambda x, y: {"data": [x, y]}, "as a tuple"),
        (lambda x, y: {"data": (x, y), "batch_size": 0}, "batch_size"),
        (lambda x, y: {"data": (x, y), "batch_size": 99, "drop_last": True}, "drop_last leaves no batch"),
        (lambda x, y: {"data": (x, y), "metrics": ["f1"]}, "'f1'"),
        (lambda x, y: {"data": iter([(x, y)]), "epochs": 2}, "used up"),
    ],
)
def test_mistakes_are_explained(change, message, data):
    model = nn.Linear(3, 2)
    with pytest.raises((ValueError, TypeError), match=message):
        gl.fit(model, nn.cross_entropy, optim.SGD(model), **change(*data))


def test_validation_arrays_in_a_list_are_refused_before_any_step():
    model, x = nn.Linear(1, 1), np.ones((4, 1))
    before = model.weight.item()
    with pytest.raises(TypeError, match="as a tuple, not as a list"):
        gl.fit(model, nn.mse_loss, optim.SGD(model, 0.1), (x, x * 9), validation=[x, x])
    assert model.weight.item() == before


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64])
def test_accuracy_takes_an_index_to_ignore(dtype, mode):
    labels = np.array([0, 1, 3, 3], dtype)
    assert mode(lambda y: gl.accuracy(gl.eye(4), y, ignore_index=0))(labels).item() == pytest.approx(2 / 3)
    assert mode(lambda y: gl.accuracy(gl.eye(4), y, ignore_index=255))(labels).item() == 0.75
    frames = gl.sequence.pack([np.eye(4)[:3], np.eye(4)[3:]]), gl.sequence.pack([labels[:3], labels[3:]])
    assert gl.accuracy(*frames, ignore_index=3).item() == 1


@pytest.fixture
def partly_ignored(rng):
    """In batches of 4, the first has only ignored labels, and the others have 1 and 4 that count."""
    return rng.normal(size=(12, 3)).astype(np.float32), np.array([2, 2, 2, 2, 2, 0, 2, 2, 1, 0, 1, 1])


@pytest.mark.parametrize("weight", [None, np.float32([1, 5, 2])])
@pytest.mark.parametrize("factor", [None, 2])
def test_ignored_labels_have_no_weight_in_the_mean(weight, factor, partly_ignored):
    def loss(logits, target):
        mean = nn.cross_entropy(logits, target, weight, ignore_index=2)
        return mean if factor is None else factor * mean

    (x, y), model = partly_ignored, nn.Linear(3, 3)
    logits, weights = np.asarray(model(x)), None if weight is None else torch.tensor(weight)
    whole = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(y), weights, ignore_index=2)
    expected = {"loss": whole.item() * (factor or 1), "accuracy": (logits.argmax(1) == y)[y != 2].mean()}
    options = {"batch_size": 4, "metrics": [functools.partial(gl.accuracy, ignore_index=2)]}
    assert gl.evaluate(model, loss, (x, y), **options) == pytest.approx(expected)
    history = gl.fit(model, loss, optim.SGD(model, 0), (x, y), validation=(x, y), shuffle=False, **options)
    for name, score in expected.items():
        assert history[name] == history[f"val_{name}"] == [pytest.approx(score)]


@pytest.mark.parametrize("options", [{}, {"debug": True}, {"strategy": gl.distributed.ParameterServer(1)}])
def test_a_batch_of_only_ignored_labels_teaches_nothing(options, partly_ignored):
    (x, y), model = partly_ignored, nn.Linear(3, 3)
    twin, loss = copy.deepcopy(model), functools.partial(nn.cross_entropy, ignore_index=2)
    plain = gl.fit(twin, loss, optim.SGD(twin, 0.5), (x[4:], y[4:]), batch_size=4, shuffle=False)
    history = gl.fit(model, loss, optim.SGD(model, 0.5), (x, y), batch_size=4, shuffle=False, **options)
    assert history["loss"] == pytest.approx(plain["loss"])
    assert_close(model.weight, twin.weight)
    with pytest.raises(FloatingPointError, match="only ignored labels"):
        gl.fit(model, loss, optim.SGD(model), (x[:4], y[:4]), **options)


def test_threads_predict_and_evaluate_with_one_model(data):
    model, together = nn.Sequential(nn.Linear(3, 2), nn.Dropout()), threading.Barrier(4, timeout=60)
    x, y = data[0].astype(np.float32), data[1]
    expected = model[0](x)

    def batches():
        for start in (0, 35):
            together.wait()
            yield x[start : start + 35], y[start : start + 35]

    def work(_):
        return [(gl.predict(model, batches()), gl.evaluate(model, nn.cross_entropy, batches())) for _ in "ab"]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(work, range(4)):
            for logits, scores in results:
                assert_close(logits, expected)
                assert scores["loss"] == pytest.approx(nn.cross_entropy(expected, y).item())
    assert all(module.training for module in model.modules())


def test_another_thread_goes_on_training_during_a_prediction():
    dropout, x, seen = nn.Dropout(1.0), np.ones((2, 3), np.float32), []

    def let_another_thread_in(batch):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: dropout(x).sum().item()).result())
        return batch

    assert gl.predict(nn.Sequential(let_another_thread_in, dropout), x).sum().item() == 6
    assert seen == [0]


def test_prediction_honours_a_models_own_train_and_reaches_copies_made_on_the_way():
    class Ensemble(nn.Module):
        training = True

        def __init__(self):
            self.members = nn.stack_modules([nn.Sequential(nn.PReLU(), nn.Dropout(1.0))] * 2)
            self.always = nn.Dropout(1.0)

        def train(self, mode=True):
            super().train(mode)
            self.always.train()
            return self

        def forward(self, x):
            return gl.vmap(lambda member: member(x))(self.members).sum(0), self.always(x)

    model = Ensemble()
    assert [x.tolist() for x in gl.predict(model, np.ones(2))] == [[2, 2], [0, 0]]
    assert all(module.training for module in model.modules())
