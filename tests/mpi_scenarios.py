"""What each rank runs in the tests of `AllReduce`. Most share one job, since starting it takes longest."""

import contextlib
import io
import os
import re
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import gpu
import gradloom as gl
from gradloom import nn, optim
from gradloom.distributed import AllReduce

gpu.start()

X = np.random.default_rng(0).normal(size=(37, 3))
Y = X @ [[1], [-2], [0.5]]
CLASSES = np.where(np.arange(37) % 3 == 1, -100, X.argmax(1))  # of three ranks, one has none to learn from
CLASSES[[0, 12, 14, *range(24, 36)]] = -100  # the others have unequal counts, and one step has none at all


def _linear(outputs=1, seed=0):
    gl.seed(seed)
    return nn.Linear(3, outputs).astype(gl.float64)


def _weights(model):
    return np.concat([np.asarray(x).ravel() for x in model.state_dict().values()])


def _fit(model, data=(X, Y), loss=nn.mse_loss, optimizer=None, **options):
    optimizer = optimizer or optim.SGD(model, 0.1, momentum=0.5)
    return gl.fit(model, loss, optimizer, data, **{"epochs": 2, "batch_size": 4, "progress": False} | options)


def _everyones(value):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def _assert_same_bits_on_all(model):
    assert len(set(_everyones(_weights(model).tobytes()))) == 1


def _assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-13)


class _AtStep(gl.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action(run)


def _descent_on_numpy(batches, epochs):
    start = _linear()
    weights, velocity, losses = _weights(start), 0, []
    inputs = np.column_stack([X, np.ones(len(X))])
    for _ in range(epochs):
        squares = []
        for rows in batches:
            errors = inputs[rows] @ weights - Y[rows, 0]
            velocity = 0.5 * velocity + 2 * errors @ inputs[rows] / len(errors)
            weights = weights - 0.1 * velocity
            squares.extend(errors**2)
        losses.append(np.mean(squares))
    return weights, losses, np.mean((inputs[:14] @ weights - Y[:14, 0]) ** 2)


def equals_descent_on_numpy(team, folder):
    """The last step has one row, so two ranks have none. Each rank starts with other weights."""
    steps = [slice(first, first + 12) for first in range(0, 37, 12)]
    ready = [(X[first : first + 4], Y[first : first + 4]) for first in range(0, 37, 4)]
    lazy = gl.data.Rows(37, X.__getitem__), Y
    cases = [((X, Y), False, steps), ((X, Y), True, steps[:3]), (ready, False, steps), (lazy, False, steps)]
    for data, drop_last, batches in cases:
        model = _linear(seed=team.rank)
        options = {"shuffle": False, "drop_last": drop_last, "validation": (X[:14], Y[:14])}
        history = _fit(model, data, strategy=team, **options)
        weights, losses, held_out = _descent_on_numpy(batches, 2)
        _assert_close(_weights(model), weights)
        _assert_close([*history["loss"], history["val_loss"][-1]], [*losses, held_out])
        _assert_same_bits_on_all(model)


def takes_every_third_row(team, folder):
    seen = []
    _fit(
        _linear(),
        (gl.data.Rows(37, lambda rows: seen.extend(rows) or X[rows]), Y),
        shuffle=False,
        strategy=team,
    )
    assert seen == 2 * list(range(team.rank, 37, 3))


def equals_one_process(team, folder):
    """With ignored labels, a metric, shuffling, and a callback that freezes a parameter."""

    def freeze(run):
        run.model.bias.requires_grad = False

    def outcome(**options):
        model = _linear(3)
        options |= {"metrics": "accuracy", "validation": (X, CLASSES), "callbacks": [freeze]}
        history = _fit(model, (X, CLASSES), nn.cross_entropy, **options)
        return [*_weights(model), *np.ravel(list(history.values()))]

    for shuffle in (False, True):
        # A batch's accuracy is a float32.
        found, expected = outcome(shuffle=shuffle, strategy=team), outcome(shuffle=shuffle, batch_size=12)
        _assert_close(found[:14], expected[:14])
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def weighs_sequences_by_their_frames(team, folder):
    def outcome(**options):
        model, ends = _linear(), [1, 5, 7, 14, 17, 22, 30]
        history = _fit(model, (np.split(X, ends), np.split(Y, ends)), **options)
        return [*_weights(model), *history["loss"]]

    _assert_close(outcome(batch_size=2, strategy=team), outcome(batch_size=6))


def adds_gradients_of_several_dtypes(team, folder):
    def outcome(**options):
        gl.seed(0)
        model = nn.Module()
        model.single, model.double = nn.Parameter(gl.ones(3)), nn.Parameter(gl.ones((), gl.float64))
        model.pair = nn.Parameter(np.array([1 + 2j, 3j, 1], np.complex64))

        def objective(model, batch):
            return (abs(batch[0] * model.pair + model.single * model.double) ** 2).mean()

        _fit(model, (X[:24],), None, objective=objective, epochs=1, **options)
        return _weights(model)

    np.testing.assert_allclose(outcome(strategy=team), outcome(batch_size=12), rtol=1e-5)


def averages_statistics_and_keeps_constants(team, folder):
    model = nn.BatchNorm1d(3).astype(gl.float64)
    model.register_buffer("constant", np.array([0.1, np.inf, np.nan]))
    _fit(model, (X[:11], X[:11]), epochs=1, strategy=team)
    _assert_close(model.running_mean, 0.1 * X[:11].mean(0))
    assert model.num_batches_tracked.item() == 1
    np.testing.assert_array_equal(model.constant, [0.1, np.inf, np.nan])


def draws_other_numbers_on_each_rank(team, folder):
    """Each rank's gradient is its draw, in an element of its own."""
    model, draws = _linear(), []

    def objective(model, batch):
        return (model.weight * batch[0] * gl.random.uniform(())).sum()

    def note(run):
        draws.extend(np.asarray(model.weight)[0].tolist())
        model.weight[...] = 0

    for _ in range(2):
        model.weight[...] = 0
        options = {"objective": objective, "shuffle": False, "callbacks": [note], "batch_size": 1}
        _fit(model, (np.eye(3),), None, optim.SGD(model, 3.0), strategy=team, **options)
    assert len(set(draws)) == 12 and all(-1 < draw < 0 for draw in draws)


def trains_on_a_gpu(team, folder):
    model = _linear().to_device("cuda")
    _fit(model, (X[:24], Y[:24]), shuffle=False, strategy=team)
    _assert_close(_weights(model), _descent_on_numpy([slice(0, 12), slice(12, 24)], 2)[0])


def only_rank_0_prints_and_writes(team, folder):
    own = folder / str(team.rank)  # as on machines that share no disk
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _fit(_linear(), epochs=1, strategy=team, checkpoint=own / "run", progress=True)
        history = _fit(model := _linear(), strategy=team, checkpoint=own / "run", progress=True)
    assert own.exists() == (team.rank == 0)
    assert len(printed.getvalue().splitlines()) == (3 if team.rank == 0 else 0)
    assert history == _fit(undisturbed := _linear(), strategy=team)
    assert np.array_equal(_weights(model), _weights(undisturbed))


def goes_on_from_a_checkpoint_of_one_process(team, folder):
    path = folder / str(team.rank)
    _fit(_linear(), epochs=1, batch_size=12, checkpoint=path)
    _fit(_linear(), strategy=team, checkpoint=path)
    if team.rank == 0:
        _fit(model := _linear(), epochs=3, batch_size=12, checkpoint=path)
        _fit(expected := _linear(), epochs=3, batch_size=12)
        _assert_close(_weights(model), _weights(expected))


def stops_early(team, folder):
    def outcome(is_watching, **options):
        model = _linear()
        callbacks = [gl.EarlyStopping(patience=2, restore_best_weights=True)] if is_watching else []
        history = _fit(model, epochs=50, validation=(X, -Y), callbacks=callbacks, **options)
        assert len(history["loss"]) == 3
        return _weights(model)

    expected = outcome(True, batch_size=12)
    _assert_close(outcome(True, strategy=team), expected)
    _assert_close(outcome(team.rank == 0, strategy=team), expected)
    steps = []
    callbacks = [_AtStep(2, gl.Run.stop)] if team.rank == 2 else []
    _fit(_linear(), callbacks=[*callbacks, lambda run: steps.append(run.step)], strategy=team)
    assert steps == [2]


def saves_at_ctrl_c_on_any_rank(team, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    callbacks = [_AtStep(6, lambda run: signal.raise_signal(signal.SIGINT))] if team.rank == 1 else []
    with pytest.raises(KeyboardInterrupt):
        _fit(_linear(), callbacks=callbacks, checkpoint=folder / "run", strategy=team)
    assert gl.load(folder / "run")["step"] == 6
    with pytest.raises(ValueError, match="ranks was 3 and is None"):
        _fit(_linear(), checkpoint=folder / "run", batch_size=12)
    _fit(resumed := _linear(), checkpoint=folder / "run", strategy=team)
    _fit(undisturbed := _linear(), strategy=team)
    assert np.array_equal(_weights(resumed), _weights(undisturbed))


def an_error_on_one_rank_reaches_all(team, folder):
    def fail(*_):
        raise KeyError("mine")

    def read(rows):
        return fail() if team.rank == 1 and 25 in rows else X[rows]

    class Ending(gl.Callback):
        on_end = fail

    faulty = gl.data.Rows(37, read), Y
    for options in (
        {"data": faulty},
        {"validation": faulty},
        {"loss": fail if team.rank == 1 else nn.mse_loss},
        *({"callbacks": [x] if team.rank == 1 else []} for x in (fail, _AtStep(3, fail), Ending())),
    ):
        with pytest.raises(KeyError if team.rank == 1 else ConnectionError) as caught:
            _fit(_linear(), shuffle=False, strategy=team, **options)
        if team.rank != 1:
            assert str(caught.value) == "rank 1 failed with KeyError: 'mine'"
            assert "in fail" in caught.value.__notes__[0]

    (folder / "file").touch()
    with pytest.raises(FileExistsError if team.rank == 0 else ConnectionError):
        _fit(_linear(), checkpoint=folder / "file" / "run", strategy=team)
    with pytest.raises(FloatingPointError, match="NaN at step 2 of epoch 1"):
        _fit(_linear(), (X, np.where(np.arange(37)[:, None] == 14, np.nan, Y)), shuffle=False, strategy=team)


def refuses_sparse_gradients(team, folder):
    with pytest.raises(TypeError, match="that of 'weight' is sparse"):
        _fit(nn.Embedding(3, 1, sparse=True), (X.argmax(1), Y), strategy=team)


def refuses_ranks_that_differ(team, folder):
    def freeze(run):
        run.model.bias.requires_grad = team.rank != 1

    rows = 37 - team.rank
    for message, options in {
        "rows 37 on rank 0 and 36 on rank 1": {"data": (X[:rows], Y[:rows])},
        "but rank 1 is taking a step": {"epochs": 1 + team.rank},
        "but rank 2 is dealing out data": {"validation": (X, Y) if team.rank == 2 else None},
        "rank 1 trains other parameters": {"callbacks": [_AtStep(1, freeze)]},
        "no step of 3 batches of 13 among 37": {"batch_size": 13, "drop_last": True},
    }.items():
        with pytest.raises(ValueError, match=message):
            _fit(_linear(), strategy=team, **options)
    with pytest.raises((ValueError, ConnectionError), match="rank 2 cannot take rank 0's state"):
        _fit(_linear(2 if team.rank == 2 else 1), strategy=team)
    with warnings.catch_warnings(record=True, action="always") as caught:
        _fit(_linear(), (X + team.rank, Y), epochs=0, strategy=team)
    assert ["different arrays" in str(x.message) for x in caught] == ([True] if team.rank == 0 else [])


def runs_the_manuals_script(team, folder):
    """It is not among the pages' other examples, since those run without a launcher or a guard."""
    page = (Path(__file__).parent.parent / "docs" / "distributed.md").read_text("utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert ("3 ranks reached a loss of 0.0" in printed.getvalue()) == (team.rank == 0)


IN_ONE_JOB = [
    equals_descent_on_numpy,
    takes_every_third_row,
    equals_one_process,
    adds_gradients_of_several_dtypes,
    averages_statistics_and_keeps_constants,
    draws_other_numbers_on_each_rank,
    trains_on_a_gpu,
    only_rank_0_prints_and_writes,
    goes_on_from_a_checkpoint_of_one_process,
    stops_early,
    saves_at_ctrl_c_on_any_rank,
    an_error_on_one_rank_reaches_all,
    refuses_sparse_gradients,
    refuses_ranks_that_differ,
    runs_the_manuals_script,
    weighs_sequences_by_their_frames,
]


def all_in_one_job(folder):
    team = AllReduce()
    assert team.ranks == 3
    for scenario in IN_ONE_JOB:
        own = Path(folder, scenario.__name__)
        own.mkdir(exist_ok=True)
        with warnings.catch_warnings(action="error"):
            scenario(team, own)
        _everyones(None)
        if team.rank == 0:
            print("held:", scenario.__name__, flush=True)


def _with_dropout(team, **options):
    """Its ranks' last batches differ in size, so they use different code."""
    gl.seed(team.rank)
    model = nn.Sequential(nn.Linear(3, 40), nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 1))
    options |= {"epochs": 3, "batch_size": 8, "validation": (X, Y), "strategy": team}
    history = _fit(model, optimizer=optim.Adam(model, 0.01), **options)
    return [*_weights(model), *history["loss"], *history["val_loss"]]


def until_killed(folder):
    team = AllReduce()
    callbacks = [_AtStep(6, lambda run: os.kill(os.getpid(), signal.SIGKILL))] if team.rank == 1 else []
    _with_dropout(team, callbacks=callbacks, checkpoint=gl.Checkpoint(folder, every_steps=2))


def resumes_and_then_one_leaves(folder):
    team = AllReduce()
    assert _with_dropout(team, checkpoint=folder, progress=True) == _with_dropout(team)
    print("the same bits", flush=True)
    if team.rank == 0:
        _with_dropout(team)


def one_fails_while_the_other_sleeps():
    gl.distributed.ranks._SECONDS_OF_GRACE = 0.2
    team = AllReduce()

    class Parting(gl.Callback):
        def on_start(self, run):
            time.sleep(1000 / (1 - team.rank))

    _fit(_linear(), callbacks=[Parting()], strategy=team)


def one_never_comes():
    team = AllReduce()
    team.timeout = 0.2
    if team.rank == 1:
        time.sleep(1000)
    _fit(_linear(), strategy=team)


def one_ends_before_mpi_starts():
    if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        sys.exit(1)
    AllReduce(timeout=1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
