"""Callbacks, checkpoints, Ctrl-C, and finding where a NaN began."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.formats import files

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


def train(data=(X, Y), width=6, callbacks=(), **options):
    """With every kind of state that a run can have. It gives the weights' bytes and the history."""
    gl.seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 2))
    plateau = optim.Plateau(0.3, patience=0, factor=0.5)
    stopping = gl.EarlyStopping(patience=99, restore_best_weights=True)
    usual = {"epochs": 4, "batch_size": 8, "validation": (X, 1 - Y), "metrics": "accuracy", "progress": False}
    callbacks = [lambda run: plateau.observe(run.scores["val_loss"]), stopping, *callbacks]
    history = gl.fit(
        model,
        nn.cross_entropy,
        optim.Adam(model, optim.Warmup(plateau, 3)),
        data,
        callbacks=callbacks,
        **usual | options,
    )
    return [np.asarray(x).tobytes() for x in (*model.state_dict().values(), gl.random.get_state())], history


class At(gl.Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, run):
        if run.step == self._step:
            self._action()


def _ctrl_c():
    signal.raise_signal(signal.SIGINT)


class Drawn:
    """An iterable whose order comes from Gradloom's generator."""

    def __iter__(self):
        order = np.asarray(gl.random.permutation(40))
        return ((X[rows] + np.asarray(gl.random.normal(())), Y[rows]) for rows in order.reshape(5, 8))


@pytest.mark.parametrize(("step", "data"), [(2, (X, Y)), (10, (X, Y)), (13, Drawn())])
def test_ctrl_c_finishes_the_step_and_saves(step, data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(data, checkpoint=tmp_path / "run.safetensors", callbacks=[At(step, _ctrl_c)])
    assert gl.load(tmp_path / "run.safetensors")["step"] == step
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert train(data, checkpoint=tmp_path / "run.safetensors") == train(data)


def test_ctrl_c_during_validation_and_a_second_one(tmp_path):
    def read(rows):
        if next(reads) == 7:
            _ctrl_c()
        return X[rows]

    reads = itertools.count()
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, validation=(gl.data.Rows(40, read), 1 - Y))
    assert gl.load(tmp_path / "checkpoint.safetensors")["place"]["batches"] == 5
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, callbacks=[At(12, lambda: [_ctrl_c(), _ctrl_c()])])
    assert gl.load(tmp_path / "checkpoint.safetensors")["step"] == 10
    assert train(checkpoint=tmp_path) == train(checkpoint=tmp_path) == train()


def test_a_finished_run_can_be_extended(tmp_path):
    train(checkpoint=tmp_path, epochs=2)
    assert train(checkpoint=tmp_path) == train()


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_moment_resumes_to_the_same_bits(tmp_path, rng):
    script = (
        "import sys, gradloom as gl, test_checkpoints as t; "
        "t.train(width=3000, epochs=300, checkpoint=gl.Checkpoint(sys.argv[1], every_steps=1))"
    )
    path, steps, in_saves = tmp_path / "checkpoint.safetensors", [], 0
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GRADLOOM_NUM_THREADS": "2"}
    while in_saves < 2 or len(steps) < 8:
        before = path.exists() and path.stat().st_mtime_ns
        with subprocess.Popen([sys.executable, "-c", script, tmp_path], env=environment) as child:
            while (path.exists() and path.stat().st_mtime_ns) == before:
                assert child.poll() is None
            time.sleep(rng.uniform(0, 0.05))
            while len(steps) % 2 and child.poll() is None and not any(tmp_path.glob(".*.partial")):
                pass
            child.kill()
        in_saves += any(tmp_path.glob(".*.partial"))
        steps.append((gl.load(path)["step"], gl.load(path)["epoch"]))
    assert steps == sorted(set(steps))
    assert train(width=3000, epochs=300, checkpoint=path) == train(width=3000, epochs=300)
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"No space left .*checkpoint\.safetensors"),
    ):
        train(checkpoint=tmp_path, callbacks=[At(12, lambda: patch.setattr(files.os, "fsync", full))])
    assert [gl.load(path)["epoch"] for path in tmp_path.iterdir()] == [2]
    assert train(checkpoint=tmp_path) == train()


def test_what_does_not_fit_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run.safetensors"
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=path, callbacks=[At(2, _ctrl_c)])
    contents, other = path.read_bytes(), nn.Linear(3, 2)
    with pytest.raises(
        ValueError, match=r"0\.weight is \(6, 3\) there and \(7, 3\) here; 0\.bias is \(6,\) there"
    ):
        train(checkpoint=path, width=7)
    with pytest.raises(
        ValueError, match=r"weight is absent there and \(2, 3\) here.* 3\.bias is \(2,\) there and absent"
    ):
        gl.fit(other, nn.cross_entropy, optim.SGD(other), (X, Y), batch_size=8, checkpoint=path)
    with pytest.raises(ValueError, match="batch_size was 8 and is 4"):
        train(checkpoint=path, batch_size=4)
    assert path.read_bytes() == contents
    for state, message in (
        (gl.load(path) | {"checkpoint_version": 2}, "upgrade"),
        (other.state_dict(), "not a checkpoint"),
    ):
        gl.save(state, path)
        with pytest.raises(ValueError, match=message):
            train(checkpoint=path)


def test_weights_that_turned_nan_never_replace_a_good_checkpoint(tmp_path):
    def poison(run):
        if run.epoch == 3:
            run.model[0].bias[0] = np.nan

    with pytest.raises(FloatingPointError, match=r"0\.bias holds NaN"):
        train(checkpoint=tmp_path, callbacks=[poison])
    assert train(checkpoint=tmp_path) == train()


def _fit(model, loss=nn.cross_entropy, data=(X, Y), **options):
    return gl.fit(
        model, loss, optim.SGD(model, 0.5), data, batch_size=20, shuffle=False, progress=False, **options
    )


@pytest.mark.parametrize(
    ("options", "epochs", "best"),
    [
        ({"patience": 2}, 6, 4),
        ({"patience": 0}, 3, 2),
        ({"patience": 2, "min_delta": 0.6}, 4, 2),
        ({"mode": "max"}, 4, 1),
    ],
)
def test_early_stopping(options, epochs, best):
    model, biases = nn.Linear(3, 2), []

    def score(run):
        run.scores["made_up"] = [5, 3, 3.5, 2.5, 2.5, 2.6, 0][run.epoch - 1]
        biases.append(model.bias.tolist())

    stopping = gl.EarlyStopping("made_up", restore_best_weights=True, **options)
    history = _fit(model, epochs=7, callbacks=[score, stopping])
    assert (len(history["made_up"]), stopping.best_epoch, model.bias.tolist()) == (
        epochs,
        best,
        biases[best - 1],
    )


def test_callbacks_are_called_in_order_and_can_stop_within_an_epoch():
    class Log(gl.Callback):
        def on_start(self, run):
            calls.append("start")

        def on_step(self, run):
            calls.append(run.step)
            if run.step == 3:
                run.stop()

        def on_epoch(self, run):
            calls.append(f"epoch {run.epoch}")

        def on_end(self, run):
            calls.append("end")

    calls = []
    _fit(nn.Linear(3, 2), epochs=5, callbacks=Log())
    assert calls == ["start", 1, 2, "epoch 1", 3, "epoch 2", "end"]
    with pytest.raises(ValueError, match="pass validation data"):
        _fit(nn.Linear(3, 2), callbacks=[gl.EarlyStopping()])
    with pytest.raises(TypeError, match="instances"):
        _fit(nn.Linear(3, 2), callbacks=[gl.EarlyStopping])


def _harmless_then_log(prediction, target):
    harmless = gl.where(prediction > 0, gl.sqrt(prediction), 0)
    return gl.log(harmless - 100).mean()


def _root_at_zero(prediction, target):
    return gl.sqrt(prediction * 0).sum()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            _harmless_then_log,
            r"(?s)NaN was first made by log, whose operands run from -100 .*gl\.log\(harmless",
        ),
        (_root_at_zero, r"(?s)infinity was first made by the gradient of sqrt, .* in _root_at_zero"),
        (
            lambda y, _: gl.exp(y + 1e3).sum() * 0,
            r"(?s)NaN was first made by multiply.*Its infinity was first made by exp",
        ),
    ],
)
def test_debugging_names_the_op_and_spares_the_weights(loss, message):
    model = nn.Linear(3, 2)
    with pytest.raises(FloatingPointError, match=message):
        _fit(model, loss, debug=True)
    assert np.isfinite(model.weight).all()
    with pytest.raises(FloatingPointError, match=r"NaN at step \d of epoch 1.*debug=True"):
        _fit(model, loss)


def test_debugging_finds_nan_in_the_data_and_changes_no_sound_run():
    with pytest.raises(FloatingPointError, match=r"step 2 of epoch 1: NaN was already in batch\.0"):
        _fit(nn.Linear(3, 2), data=(np.where(np.arange(40)[:, None] == 25, np.nan, X), Y), debug=True)
    np.testing.assert_allclose(train(debug=True)[1]["loss"], train()[1]["loss"], rtol=1e-3)


def test_the_history_is_plotted(tmp_path):
    figure = train()[1].plot(tmp_path / "curves.png")
    assert [(axes.get_title(), len(axes.lines)) for axes in figure.axes] == [("loss", 2), ("accuracy", 2)]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_long_epoch_gets_plain_lines_where_there_is_no_terminal(capsys, monkeypatch):
    monkeypatch.setattr("gradloom.training.progress._SECONDS_BETWEEN_LINES", 0)
    train(progress=True, epochs=1)
    line = capsys.readouterr().out.splitlines()[2]
    assert line.startswith("epoch 1/1  batch 3/5  loss ") and "examples/s" in line and line.endswith("s left")


def test_an_infinite_loss_stops_and_a_nan_validation_loss_warns_once():
    def infinite(prediction, target):
        return prediction.mean() + np.inf

    with pytest.raises(FloatingPointError, match="infinite at step 1 of epoch 1"):
        _fit(nn.Linear(3, 2), infinite)
    with pytest.raises(FloatingPointError, match=r"infinit.* epoch 1"):
        _fit(nn.Linear(3, 2), infinite, strategy=gl.distributed.ParameterServer(2))
    with pytest.warns(UserWarning, match="validation loss is nan after epoch 1") as caught:
        history = _fit(nn.Linear(3, 2), validation=(X * np.nan, Y), epochs=3)
    assert (len(caught), len(history["loss"])) == (1, 3)


def test_a_finished_checkpoint_of_other_data_warns(tmp_path):
    train(checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="nothing was trained.*rows was 40 and is 32"):
        train((X[:32], Y[:32]), checkpoint=tmp_path)


def test_a_run_that_stopped_early_goes_on_with_more_patience(tmp_path):
    def epochs_done(patience, epochs):
        stopping = gl.EarlyStopping("loss", min_delta=99, patience=patience)
        return len(_fit(nn.Linear(3, 2), epochs=epochs, callbacks=[stopping], checkpoint=tmp_path)["loss"])

    assert epochs_done(1, 9) == epochs_done(1, 9) == 2
    with pytest.warns(UserWarning, match="more patience"):
        assert epochs_done(1, 20) == 2
    assert epochs_done(3, 20) == 4


@pytest.mark.parametrize(
    ("name", "best"),
    [
        *((name, 3) for name in ("val_recall", "Precision", "mIoU", "val_r2", "adjr2")),
        *((name, 1) for name in ("dice_loss", "previous", "layer2_norm", "inaccuracy")),
    ],
)
def test_early_stopping_tells_from_a_name_which_way_is_better(name, best):
    stopping = gl.EarlyStopping(name)
    _fit(nn.Linear(3, 2), epochs=3, callbacks=[lambda run: run.scores.update({name: run.epoch}), stopping])
    assert stopping.best_epoch == best
