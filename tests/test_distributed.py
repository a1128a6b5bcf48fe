"""The parameter server on threads, against short serial simulations."""

import contextlib
import itertools
import os
import pickle
import signal
import threading
import traceback
import types

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn, optim
from gradloom.distributed import ParameterServer
from gradloom.distributed.protocol import SYNCS, Position, Push, Rules
from gradloom.distributed.replicas import ModuleReplica
from gradloom.distributed.server import Server
from harness import assert_close

X = np.random.default_rng(0).normal(size=(37, 3))
Y = X @ [1, -2, 0.5]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


# The rules alone


def _rules(sync, workers, epochs=1, staleness=1):
    return Rules(sync, epochs, [Position(0)] * workers, [0] * workers, staleness, backups=1)


def _push(rules, worker):
    verdict = rules.push(Push(worker, rules.places[worker], 1, 0))
    return [push.worker for push in verdict.applied]


def test_bsp_waits_for_all_that_have_batches_left():
    rules = _rules("bsp", 3, epochs=2)
    assert (_push(rules, 2), rules.may_start(2), _push(rules, 0), _push(rules, 1)) == (
        [],
        False,
        [],
        [0, 1, 2],
    )
    assert _push(rules, 0) == [] and not rules.finish(1, Position(0, 1)).applied and not rules.may_start(1)
    assert rules.settled() == ([Position(0, 1), Position(1), Position(0, 1)], [1, 1, 1])
    assert [push.worker for push in rules.finish(2, Position(0, 1)).applied] == [0]


def test_backup_drops_the_late_push():
    rules = _rules("backup", 3)
    assert (_push(rules, 2), _push(rules, 0)) == ([], [0, 2])
    assert (
        rules.push(Push(1, Position(0), 1, 0)).late
        and rules.may_start(1)
        and rules.places[1] == Position(0, 1)
    )


def test_backup_has_a_straggler_skip_the_rounds_that_it_missed():
    rules = _rules("backup", 2)
    assert [_push(rules, 0) for _ in range(3)] == [[0]] * 3
    assert rules.push(Push(1, Position(0), 1, 0)).late
    assert (rules.missed(0), rules.missed(1)) == (0, 2)
    assert rules.push(Push(1, Position(0, 1), 3, 0, turns=3)).applied
    assert (rules.missed(0), rules.missed(1)) == (1, 0)


def test_a_straggler_whose_push_is_withdrawn_skips_the_same_rounds_again():
    rules = _rules("backup", 3)
    for _ in range(3):
        assert (_push(rules, 0), _push(rules, 1)) == ([], [0, 1])
    assert not rules.push(Push(2, Position(0), 4, 0, turns=4)).applied
    rules.withdraw()
    assert (rules.places[2], rules.missed(2)) == (Position(0), 3)


def test_ssp_holds_a_worker_that_is_too_far_ahead():
    rules = _rules("ssp", 2)
    assert (_push(rules, 0), rules.may_start(0), _push(rules, 0), rules.may_start(0)) == (
        [0],
        True,
        [0],
        False,
    )
    assert _push(rules, 1) == [1] and rules.may_start(0)


@pytest.mark.parametrize("sync", SYNCS)
def test_any_order_of_messages_with_repeats_ends_and_counts_each_batch_once(sync, rng):
    for _ in range(100):
        sizes = rng.integers(5, size=rng.integers(2, 6))
        rules, taken, sent, counted = _rules(sync, len(sizes), epochs=3), {}, [], []
        while rules.completed < 3:
            ready = [w for w in range(len(sizes)) if rules.may_start(w)]
            taken = {w: (rules.round, rules.missed(w)) for w in ready} | taken
            assert taken, "every worker is waiting"
            worker = rng.choice(list(taken))
            place = rules.places[worker]
            round, skips = taken.pop(worker)
            if count := min(skips + 1, sizes[worker] - place.batch):
                sent.append(Push(worker, place, count, 0, contents=round, turns=count))
                verdict = rules.push(sent[-1])
            else:
                verdict = rules.finish(worker, place)
            assert not sent or rules.push(sent[rng.integers(len(sent))]) == ((), ())
            assert sync == "backup" or not verdict.late
            assert sync != "backup" or all(push.contents == rules.round - 1 for push in verdict.applied)
            for push in (*verdict.applied, *verdict.late):
                counted += [
                    (push.worker, push.start.epoch, push.start.batch + n) for n in range(push.batches)
                ]
        assert sync != "backup" or rules.round == 3 * max(sizes)
        assert sorted(counted) == [
            (w, e, b) for w, size in enumerate(sizes) for e in range(3) for b in range(size)
        ]


# A user's own functions


def gradients(model, hyperparams, x, y):
    return [x.T @ (x @ model[0] - y) / len(y)]


def aggregate(model, hyperparams, gradients):
    velocity = 0.9 * model[1] - hyperparams["lr"] * gradients[0]
    return [model[0] + velocity, velocity]


START, HYPER = [np.zeros(3), np.zeros(3)], {"lr": 0.02}


def _train(server, data=(X, Y), **options):
    usual = {
        "gradients": gradients,
        "aggregate": aggregate,
        "hyperparams": HYPER,
        "epochs": 2,
        "batch_size": 4,
    }
    return server.train(START, data, **usual | options)


def _groups(share, every):
    batches = [share[start : start + 4] for start in range(0, len(share), 4)]
    size = {"batch": 1, "epoch": 99}.get(every, every)
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def _pushed(model, group):
    total = 0
    for rows in group:
        (gradient,) = gradients(model, HYPER, X[rows], Y[rows])
        model, total = aggregate(model, HYPER, [gradient]), total + gradient
    return total, np.array(model), sum(map(len, group))


@pytest.mark.parametrize("partition", ["contiguous", "round_robin"])
@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("averaging", [False, True])
@pytest.mark.parametrize("every", ["batch", 3, "epoch"])
def test_synchronous_modes(every, averaging, reduce, partition):
    rows, model = np.arange(37), START
    shares = np.split(rows, [13, 26]) if partition == "contiguous" else [rows[n::3] for n in range(3)]
    for groups in 2 * list(itertools.zip_longest(*(_groups(share, every) for share in shares))):
        totals, models, sizes = zip(*(_pushed(model, group) for group in groups if group), strict=True)
        if averaging:
            model = np.average(models, 0, sizes if reduce == "mean" else None)
        else:
            model = aggregate(
                model, HYPER, [np.average(totals, 0, sizes) if reduce == "mean" else sum(totals)]
            )
    found = _train(ParameterServer(3, "bsp", every, partition, reduce=reduce, model_averaging=averaging))
    assert_close(found, model, 1e-12)
    assert isinstance(found[0], np.ndarray) and not np.any(START)


@pytest.mark.parametrize("sync", ["asp", "ssp", "backup"])
def test_other_modes_match_a_replay_of_what_happened(sync):
    """The model counts its steps, and each gradient says which model and rows it came from."""
    log = []

    def tagged(model, hyperparams, x, rows):
        marks = np.zeros(37)
        marks[rows] = model[2] + 1
        return [*gradients(model, hyperparams, x, Y[rows]), marks]

    def logging(model, hyperparams, pushed):
        log.append(pushed[1])
        return [*aggregate(model, hyperparams, pushed), model[2] + 1]

    server = ParameterServer(3, sync, reduce="sum", staleness=0)
    found = server.train(
        [*START, 0], (X, np.arange(37)), gradients=tagged, aggregate=logging, hyperparams=HYPER, batch_size=4
    )
    models, clocks = [START], [0, 0, 0]
    for step, marks in enumerate(log):
        total = 0
        for worker, share in enumerate(np.split(np.arange(37), [13, 26])):
            if len(rows := share[marks[share] > 0]):
                version = int(marks[rows[0]]) - 1
                total = total + gradients(models[version], HYPER, X[rows], Y[rows])[0]
                clocks[worker] += 1
                assert sync != "backup" or version == step
        models.append(aggregate(models[-1], HYPER, [total]))
        assert sync != "ssp" or max(clocks) - min(clocks) <= 1
        assert np.count_nonzero(marks) <= (8 if sync == "backup" else 4)
    assert_close(found[:2], models[-1], 1e-12)
    assert sync == "backup" or (np.count_nonzero(log, 0) == 1).all()


@pytest.mark.parametrize("sync", ["asp", "backup"])
def test_a_stalled_worker_holds_no_other_back(sync):
    done, steps = threading.Event(), itertools.count(1)

    def stalling(model, hyperparams, x, y):
        if y[0] == Y[0]:
            assert done.wait(30)
        elif next(steps) == 10:  # the other's last batch of its second epoch
            done.set()
        return gradients(model, hyperparams, x, y)

    _train(ParameterServer(2, sync), gradients=stalling)
    assert done.is_set()


@pytest.mark.parametrize("every", ["batch", "epoch"])
def test_a_straggler_does_not_go_on_alone(every):
    done = threading.Event()

    def stalling(model, hyperparams, x, rows):
        if rows[0] < 19:
            assert done.wait(30)
        return np.array([rows[0] < 19, rows[0] >= 19], float)

    def adding(model, hyperparams, pushed):
        if model[1] + pushed[1] == 10:  # the other's last batch
            done.set()
        return model + pushed

    server = ParameterServer(2, "backup", every)
    found = server.train(
        np.zeros(2), (X, np.arange(37)), gradients=stalling, aggregate=adding, epochs=2, batch_size=4
    )
    assert found.tolist() == [0, 10]


def _counts(server, rows, **options):
    def marks(model, hyperparams, x, ids):
        return np.bincount(ids, minlength=rows).astype(float)

    data = options.pop("data", (np.zeros(rows), np.arange(rows)))
    return server.train(
        np.zeros(rows),
        data,
        gradients=marks,
        aggregate=lambda m, _, g: m + g,
        epochs=2,
        batch_size=2,
        **options,
    )


@pytest.mark.parametrize("partition", ["contiguous", "round_robin", "random", "overlap"])
@pytest.mark.parametrize("sync", ["bsp", "asp", "ssp"])
@pytest.mark.parametrize(("rows", "workers"), [(11, 3), (7, 3), (2, 5), (1, 1)])
def test_no_row_is_lost(rows, workers, sync, partition):
    server = ParameterServer(workers, sync, partition=partition, reduce="sum")
    assert (
        _counts(server, rows, shuffle=True).tolist()
        == [2 * (workers if partition == "overlap" else 1)] * rows
    )


def test_a_loader_for_each_worker_and_a_list_of_batches():
    batch = [(np.zeros(1), np.array([n])) for n in range(4)]
    loaders = [lambda: (np.zeros(3), np.arange(3)), gl.data.prefetch(batch[3:]), gl.data.Batches(batch[0])]
    server = ParameterServer(3, reduce="sum")
    assert _counts(server, 4, data=loaders).tolist() == [4, 2, 2, 2]
    assert _counts(server, 4, data=batch).tolist() == [2, 2, 2, 2]
    with pytest.raises(TypeError, match="one for each worker"):
        _counts(server, 4, data=iter(batch))
    with pytest.raises(ValueError, match="no examples"):
        _counts(server, 0)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_workers_prefetch_if_their_batches_were_to(prefetch):
    readers = set()

    def read(rows):
        readers.add(threading.current_thread().name)
        return X[rows]

    model = nn.Linear(3, 1)
    batches = gl.data.Batches((gl.data.Rows(len(X), read), Y[:, None]), 8, prefetch=prefetch)
    gl.fit(model, nn.mse_loss, optim.SGD(model, 0.1), batches, epochs=2, strategy=ParameterServer(2))
    assert any("prefetch" in name for name in readers) == bool(prefetch)


def _one_row_batches(*rows):
    return [(np.zeros(1), np.array([row])) for row in rows]


def test_a_generator_function_is_called_for_each_epoch():
    def generating():
        yield from _one_row_batches(0, 1)

    server = ParameterServer(2, reduce="sum")
    assert _counts(server, 3, data=[generating, lambda: iter(_one_row_batches(2))]).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="worker 1's loader is used up in epoch 2"):
        _counts(server, 3, data=[generating, gl.data.prefetch(generating())])


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_list_of_batches_for_each_worker(kind):
    loaders = [[kind(batch) for batch in _one_row_batches(*rows)] for rows in ([0, 1, 2], [3], [])]
    assert _counts(ParameterServer(3, reduce="sum"), 4, data=loaders).tolist() == [2, 2, 2, 2]
    assert _counts(ParameterServer(2, reduce="sum"), 3, data=loaders[0]).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="expected 2 loaders"):
        _counts(ParameterServer(2), 4, data=loaders)


def test_whole_shares_in_a_list_are_warned_of():
    shares = [(X[:19], Y[:19]), (X[19:], Y[19:])]
    with pytest.warns(UserWarning, match="ready batches of up to 19 rows"):
        _train(ParameterServer(2), shares)
    advised = [gl.data.Batches(share, 4) for share in shares]
    assert_close(_train(ParameterServer(2), advised), _train(ParameterServer(2)), 1e-12)


def test_functions_may_write_to_their_data():
    def halving(model, hyperparams, x, y):
        x /= 2
        return gradients(model, hyperparams, x, y)

    def validate(model, hyperparams, x, y):
        x /= 2
        return x.sum()

    doubled = 2 * X
    doubled.flags.writeable = False
    server = ParameterServer(1)
    found = _train(
        server, [(doubled, Y)], batch_size=37, gradients=halving, validation=(doubled, Y), validate=validate
    )
    assert_close(found, _train(ParameterServer(1), batch_size=37), 1e-12)
    assert server.history["val_loss"] == [X.sum()] * 2


def test_validation_as_a_list():
    server = ParameterServer(2)
    _train(server, validation=[X, Y], validate=lambda model, _, x, y: len(x) + len(y))
    assert server.history["val_loss"] == [74, 74]
    with pytest.raises(TypeError, match="validation as a tuple"):
        _train(server, gradients=pytest.fail, validation=[(X, Y)], validate=pytest.fail)


def test_a_callback_replaces_the_model_and_changes_the_hyperparameters():
    hyperparams = dict(HYPER)

    def change(run):
        run.model = [run.model[0] / 2, np.zeros(3)]
        hyperparams["lr"] /= 2

    model = START
    for rate in (0.02, 0.01):
        for (rows,) in _groups(np.arange(37), "batch"):
            model = aggregate(model, {"lr": rate}, gradients(model, None, X[rows], Y[rows]))
        model = [model[0] / 2, np.zeros(3)]
    assert_close(_train(ParameterServer(1), hyperparams=hyperparams, callbacks=[change]), model, 1e-12)


def test_aggregate_may_reorder_a_dict_whose_leaves_start_as_one_array():
    def reordering(model, hyperparams, pushed):
        weight, velocity = aggregate([model["weight"], model["velocity"]], HYPER, pushed)
        return {"velocity": velocity, "weight": weight}

    found = ParameterServer(2).train(
        dict.fromkeys(["weight", "velocity"], np.zeros(3)),
        (X, Y),
        gradients=lambda model, *others: gradients([model["weight"]], *others),
        aggregate=reordering,
        epochs=2,
        batch_size=4,
    )
    assert_close([found["weight"], found["velocity"]], _train(ParameterServer(2)), 1e-12)


def test_work_under_way_is_done_again_for_a_new_model():
    """Worker 1 is within its second epoch when the callback gives the model another shape."""
    ahead = threading.Event()
    changed = threading.Event()
    calls = itertools.count(1)

    def marking(model, hyperparams, x, ids):
        if ids[0] == 0:
            assert ahead.wait(30)
        elif next(calls) == 2:
            ahead.set()
            assert changed.wait(30)
        return np.bincount(ids, minlength=len(model))

    def widen(run):
        run.model = np.append(run.model, 0)
        changed.set()

    found = ParameterServer(2, "asp").train(
        np.zeros(2),
        (np.zeros(2), np.arange(2)),
        gradients=marking,
        aggregate=lambda model, _, pushed: model + pushed,
        epochs=2,
        callbacks=[widen],
    )
    assert found.tolist() == [2, 2, 0, 0]


def test_ctrl_c_between_short_epochs(tmp_path):
    def interrupt(run):
        if run.epoch == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        _train(ParameterServer(2), epochs=5, callbacks=[interrupt], checkpoint=tmp_path)
    assert gl.load(gl.Checkpoint(tmp_path).path)["epoch"] == 2
    resumed = _train(ParameterServer(2), epochs=5, checkpoint=tmp_path)
    assert np.array_equal(resumed, _train(ParameterServer(2), epochs=5))


def test_validation_and_early_stopping_with_own_functions():
    def validate(model, hyperparams, x, y):
        return np.mean((x @ model[0] - y) ** 2)

    server, stopping = ParameterServer(2), gl.EarlyStopping(patience=1, restore_best_weights=True)
    model = _train(server, epochs=50, validation=(X, Y), validate=validate, callbacks=[stopping])
    losses = server.history["val_loss"]
    assert len(losses) < 50 and validate(model, None, X, Y) == min(losses) < losses[-1]
    _train(server, validation=(X[:0], Y[:0]), validate=validate)
    assert server.history == {}


@pytest.mark.parametrize("where", ["gradients", "aggregate"])
def test_a_users_exception_arrives_with_its_traceback(where):
    def faulty(*_):
        raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        _train(ParameterServer(3), **{where: faulty})
    assert "in faulty" in "".join(traceback.format_tb(caught.tb))


def test_each_worker_draws_its_own_numbers_even_in_a_shared_compiled_function():
    draw = gl.jit(lambda: gl.random.uniform((), dtype=gl.float64))
    draw()

    def drawn():
        gl.seed(1)
        seen = []
        _train(ParameterServer(3), gradients=lambda *args: seen.append(draw().item()) or gradients(*args))
        return sorted(seen)

    assert len(set(drawn())) == len(drawn()) == 2 * (4 + 4 + 3) and drawn() == drawn()


# Under fit


def _setup(*middle, make=optim.Adam):
    gl.seed(0)
    model = nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 1)).astype("float64")
    return model, make(model, 0.02)


def _fit(model, optimizer, **options):
    usual = {"epochs": 3, "batch_size": 8, "progress": False}
    return gl.fit(model, nn.mse_loss, optimizer, (X, Y[:, None]), **usual | options)


def _flat(model):
    return np.concat([np.asarray(x, float).ravel() for x in model.state_dict().values()])


def test_two_workers_with_half_batches_match_one_process():
    def outcome(**options):
        model, optimizer = _setup()
        halving = [lambda run: setattr(optimizer, "lr", optimizer.lr / 2)]
        history = _fit(
            model, optimizer, shuffle=False, validation=(X, Y[:, None]), callbacks=halving, **options
        )
        return np.concat(
            [_flat(model), history["loss"], history["val_loss"], [optimizer.state_dict()["steps"]]]
        )

    assert_close(outcome(strategy=ParameterServer(2, partition="round_robin")), outcome(batch_size=16), 1e-12)


def _module_gradients(model, hyperparams, x, y):
    return gl.grad(lambda net: nn.mse_loss(net(x), y[:, None]))(model["net"])


def _module_step(model, hyperparams, pushed):
    model["optimizer"].step(pushed)


@pytest.mark.parametrize("options", [{}, {"every": 2, "model_averaging": True}])
def test_train_with_a_module_and_its_optimiser_matches_fit(options, tmp_path):
    def setup():
        return _setup(nn.BatchNorm1d(5), make=lambda model, lr: optim.SGD(model, optim.Plateau(lr), 0.9))

    def train(epochs):
        net, optimizer = setup()
        return ParameterServer(1, **options).train(
            {"optimizer": optimizer, "net": net},
            (X, Y),
            gradients=_module_gradients,
            aggregate=_module_step,
            epochs=epochs,
            batch_size=8,
            checkpoint=tmp_path,
        )

    plain, optimizer = setup()
    _fit(plain, optimizer, shuffle=False)
    train(2)
    found = train(3)
    assert_close(_flat(found["net"]), _flat(plain), 1e-6)
    assert found["optimizer"].state_dict()["steps"] == 15
    assert found["optimizer"].param_groups[0].params["0.weight"] is found["net"][0].weight


def test_train_with_an_optimiser_of_bare_tensors():
    weight = gl.zeros(3, gl.float64)
    found, _ = ParameterServer(2).train(
        [weight, optim.SGD([weight], 0.02, 0.9)],
        (X, Y),
        gradients=lambda model, *others: gradients([np.asarray(model[0])], *others),
        aggregate=lambda model, _, pushed: model[1].step(pushed),
        epochs=2,
        batch_size=4,
    )
    assert_close(found, _train(ParameterServer(2))[0], 1e-12)


def _assert_like_one_process(build):
    """`build` gives a model, an optimiser, and any other arguments of `fit`."""

    def outcome(**options):
        gl.seed(0)
        model, optimizer, own = build()
        usual = {"loss": nn.mse_loss, "data": (X, Y[:, None]), "epochs": 3, "shuffle": False}
        history = gl.fit(model, optimizer=optimizer, progress=False, **usual | own | options)
        return np.concat([_flat(model), history["loss"]])

    spread = outcome(batch_size=8, strategy=ParameterServer(2, partition="round_robin"))
    assert_close(spread, outcome(batch_size=16), 1e-10)


class _Scaled(nn.Module):
    def __init__(self):
        self.factor = 1.0
        self.mask = gl.ones(5, gl.float64)
        self.frozen = nn.Parameter(gl.ones(5), requires_grad=False)

    def forward(self, x):
        return x * self.factor * self.mask * self.frozen


CHANGES = {
    "freezing": lambda run: run.model[0].requires_grad_(run.epoch == 2),
    "a float": lambda run: setattr(run.model[1], "factor", 0.5**run.epoch),
    "a constant": lambda run: run.model[1].mask.__setitem__(run.epoch, 0),
    "a frozen parameter": lambda run: run.model[1].frozen.__setitem__(run.epoch, 0),
    "a schedule": lambda run: setattr(run.optimizer, "lr", optim.ExponentialDecay(0.1 / run.epoch, 0.9)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_beside_the_state_takes_effect(change):
    _assert_like_one_process(lambda: (*_setup(_Scaled()), {"callbacks": [CHANGES[change]]}))


@pytest.mark.parametrize("change", ["rewire", "prune", "grow"])
def test_a_callback_restructures_a_sparse_network(change):
    def restructure(run):
        gl.seed(run.epoch)
        getattr(run.model, change)(10 if change == "grow" else 0.2)

    def build():
        model = gl.spatial.Network(3, 1, cells=40, steps=2, dtype="float64")
        return model, optim.SGD(model, 0.02, 0.9), {"callbacks": [restructure], "epochs": 2}

    _assert_like_one_process(build)


def test_callbacks_that_change_only_the_state_make_no_new_copies(monkeypatch):
    copies = []
    usual = ModuleReplica.copy
    monkeypatch.setattr(ModuleReplica, "copy", lambda self: copies.append(self) or usual(self))

    def change(run):
        run.model[0].weight *= 0.5
        run.model[1].running_mean[...] = 0
        plateau.observe(1.0)
        run.optimizer.param_groups[1].lr /= 2
        run.optimizer.reset()

    model, _ = _setup(nn.BatchNorm1d(5))
    plateau = optim.Plateau(0.02, patience=0)
    optimizer = optim.Adam([{"params": model[0], "lr": plateau}, {"params": model[3]}])
    callbacks = [change, gl.EarlyStopping(restore_best_weights=True)]
    _fit(model, optimizer, strategy=ParameterServer(2), callbacks=callbacks, validation=(X, Y[:, None]))
    assert len(copies) == 3  # the server's and the workers'


def _penalty_in_the_loss(model):
    return {"loss": lambda found, wanted: nn.mse_loss(found, wanted) + (model[0].weight ** 2).sum()}


def _penalty_by_a_global(model):
    scope = {"model": model, "nn": nn, "__name__": "script"}
    exec("def penalty(): return sum((x**2).sum() for x in model.parameters().values())", scope)
    exec("def loss(found, wanted): return nn.mse_loss(found, wanted) + penalty()", scope)
    return {"loss": scope["loss"]}


def _lambda_in_a_module(model):
    model[2].forward = lambda x, bias=model[0].bias: gl.tanh(x * model[0].weight[:, 0] + bias)
    return {}


class _Trainer:
    def __init__(self, model):
        self.model = model
        self.lock = threading.Lock()  # which cannot be copied

    def objective(self, _, batch):
        return nn.mse_loss(self.model(batch[0]), batch[1])


def _bound_method(model):
    return {"loss": None, "objective": _Trainer(model).objective}


@pytest.mark.parametrize(
    "naming", [_penalty_in_the_loss, _penalty_by_a_global, _lambda_in_a_module, _bound_method]
)
def test_functions_that_name_the_model_get_its_gradients(naming):
    def build():
        model, optimizer = _setup(_Scaled())
        return model, optimizer, naming(model)

    _assert_like_one_process(build)


def test_a_class_or_a_python_module_that_names_the_model_is_warned_of():
    class Naming(nn.Module):
        def forward(self, x):
            return x + model[0].bias

    model, optimizer = _setup(Naming())
    with pytest.warns(UserWarning, match="Naming.forward will go on naming the original"):
        _fit(model, optimizer, strategy=ParameterServer(2), epochs=1)

    model, optimizer = _setup()
    scope = {"config": types.ModuleType("config"), "__name__": "script"}
    scope["config"].model = model
    exec("def loss(found, wanted): return config.model[0].bias.sum()", scope)
    with pytest.warns(UserWarning, match="config.model will go on"):
        gl.fit(model, scope["loss"], optimizer, (X, Y), strategy=ParameterServer(2), progress=False)


@pytest.mark.parametrize("every", [2, "epoch"])
def test_averaging_one_workers_model_is_plain_training(every):
    plain, averaged = _setup(nn.BatchNorm1d(5)), _setup(nn.BatchNorm1d(5))
    _fit(*plain, shuffle=False)
    _fit(*averaged, shuffle=False, strategy=ParameterServer(1, every=every, model_averaging=True))
    assert_close(_flat(averaged[0]), _flat(plain[0]), 1e-6)


@pytest.mark.parametrize(
    "options",
    [*({"sync": sync} for sync in SYNCS), {"sync": "asp", "every": "epoch"}, {"model_averaging": True}],
)
def test_batch_norm_statistics_are_those_of_the_data(options):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    x = np.random.default_rng(1).normal([5, 0, -3], [0.1, 1, 2], (4000, 3))
    gl.fit(
        model,
        nn.mse_loss,
        optim.SGD(model[1]),
        (x, x[:, :1]),
        epochs=5,
        batch_size=100,
        strategy=ParameterServer(2, **options),
        progress=False,
    )
    np.testing.assert_allclose(model[0].running_mean, [5, 0, -3], atol=0.2)
    np.testing.assert_allclose(model[0].running_var, [0.01, 1, 4], rtol=0.15, atol=0.01)


def test_workers_move_batches_of_tensors_to_the_models_gpu(cuda):
    model, inputs = nn.Linear(3, 1, bias=False).to_device(cuda), gl.asarray(np.float32(X))
    start = np.array(model.weight).ravel()
    data = gl.data.Rows(len(X), lambda rows: inputs[rows]), Y[:, None]
    gl.fit(model, nn.mse_loss, optim.SGD(model, 0.1), data, strategy=ParameterServer(2), progress=False)
    assert_close(np.array(model.weight).ravel(), start - 0.1 * 2 * X.T @ (X @ start - Y) / len(X), 1e-5)


def test_packed_sequences_are_weighed_by_their_frames(rng):
    sequences = [rng.normal(size=(n, 2)) for n in rng.integers(1, 9, 12)]

    def weights(**options):
        gl.seed(0)
        model = nn.Linear(2, 2)
        gl.fit(
            model,
            nn.mse_loss,
            optim.SGD(model, 0.1),
            (sequences, sequences),
            shuffle=False,
            progress=False,
            **options,
        )
        return model.weight

    assert_close(
        weights(batch_size=2, strategy=ParameterServer(2, partition="round_robin")), weights(batch_size=4)
    )


@pytest.mark.parametrize("ending", ["interrupt", "crash"])
def test_a_stopped_run_resumes_to_the_same_bits(ending, tmp_path):
    def run(stop_after=None, **options):
        model, optimizer = _setup(nn.Dropout(), nn.BatchNorm1d(5))
        reads, released = itertools.count(1), threading.Event()

        def read(rows):
            if next(reads) == stop_after:
                if ending == "crash":
                    raise OSError("gone")
                os.kill(os.getpid(), signal.SIGINT)
                released.wait(0.5)
            return X[rows]

        data = gl.data.Rows(len(X), read), Y[:, None]
        history = gl.fit(
            model,
            nn.mse_loss,
            optimizer,
            data,
            epochs=3,
            batch_size=8,
            strategy=ParameterServer(2),
            progress=False,
            **options,
        )
        return _flat(model).tolist(), history

    checkpoint = gl.Checkpoint(tmp_path, every_steps=1 if ending == "crash" else None)
    with pytest.raises(OSError if ending == "crash" else KeyboardInterrupt):
        run(9, checkpoint=checkpoint)
    assert gl.load(checkpoint.path)["place"] is not None
    assert run(checkpoint=checkpoint) == run()


def test_ctrl_c_without_a_checkpoint():
    def interrupting(*args):
        if not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))
        return gradients(*args)

    sent = []
    with pytest.raises(KeyboardInterrupt):
        _train(ParameterServer(1, every="epoch"), gradients=interrupting, epochs=10**9)


def test_nan_names_the_worker():
    model, optimizer = _setup()
    model[0].bias[0] = np.nan
    with pytest.raises(FloatingPointError, match="NaN at step 1 of epoch 1 on worker 0"):
        _fit(model, optimizer, strategy=ParameterServer(2))


@pytest.mark.parametrize(
    "wrong",
    [
        {"workers": 0}, {"sync": "sbp"}, {"every": 0}, {"every": "step"}, {"partition": "x"},
        {"address": "auto"}, {"sync": "asp", "model_averaging": True},
        {"sync": "backup", "backup_workers": 2},
    ],
)  # fmt: skip
def test_wrong_settings(wrong):
    with pytest.raises(ValueError, match="ParameterServer: expected"):
        ParameterServer(**{"workers": 2} | wrong)


def test_early_stopping_restores_a_module_that_its_optimiser_goes_on_holding(tmp_path):
    def gradients(model, hyperparams, x, y):
        return gl.grad(lambda layer: nn.mse_loss(layer(x), y))(model[0])

    layer, x, weights = nn.Linear(1, 1), np.ones((4, 1), np.float32), []
    trained, optimizer = ParameterServer(2).train(
        [layer, optim.SGD(layer, 0.1)],
        (x, x * 9),
        gradients=gradients,
        aggregate=lambda model, hyperparams, found: model[1].step(found),
        epochs=3,
        validation=(x, x),
        validate=lambda model, *_: weights.append(model[0].weight.item()) or len(weights),
        callbacks=[gl.EarlyStopping(restore_best_weights=True)],
        checkpoint=tmp_path,
    )
    assert trained.weight.item() == weights[0] != weights[-1]
    assert optimizer.param_groups[0].params["weight"] is trained.weight


# Callbacks after each step


class _EachStep(gl.Callback):
    def __init__(self, action):
        self.action = action

    def on_step(self, run):
        self.action(run)


def test_on_step_sees_and_changes_what_it_would_in_one_process():
    def outcome(**options):
        (model, optimizer), seen = _setup(), []

        def act(run):
            seen.extend([run.epoch, run.step, run.scores["loss"], *_flat(run.model)])
            optimizer.lr *= 0.9
            model[0].weight[...] *= 0.99
            model[0].bias.requires_grad = run.step < 2
            if run.step == 5:
                run.stop()

        options |= {"shuffle": False, "validation": (X, Y[:, None]), "callbacks": [_EachStep(act)]}
        history = _fit(model, optimizer, **options)
        return np.concat([_flat(model), history["loss"], history["val_loss"], seen])

    assert_close(outcome(strategy=ParameterServer(2, partition="round_robin")), outcome(batch_size=16), 1e-12)


@pytest.mark.parametrize("sync", SYNCS)
def test_on_step_sees_each_step_once_and_may_replace_the_model(sync):
    seen = []

    def act(run):
        seen.append((run.step, *run.model))
        run.model = [run.model[0], run.model[1] + 10]

    found = _train(
        ParameterServer(3, sync), aggregate=lambda m, *_: [m[0] + 1, m[1]], callbacks=[_EachStep(act)]
    )
    assert [(n, a[0], b[0]) for n, a, b in seen] == [(n + 1, n + 1, 10 * n) for n in range(len(seen))]
    assert found[1][0] == 10 * len(seen)
    assert len(seen) in {"bsp": [8], "backup": range(1, 9)}.get(sync, [22])


@pytest.mark.parametrize("step", [2, 4, 8])  # within an epoch, at its end, and at the run's
def test_ctrl_c_saves_what_on_step_has_done(step, tmp_path):
    def interrupting(run):
        if run.step == step:
            signal.raise_signal(signal.SIGINT)

    halving = _EachStep(_halving_the_model)
    with pytest.raises(KeyboardInterrupt):
        _train(ParameterServer(3), callbacks=[_EachStep(interrupting), halving], checkpoint=tmp_path)
    assert gl.load(tmp_path / "checkpoint.safetensors")["step"] == step
    resumed = _train(ParameterServer(3), callbacks=[halving], checkpoint=tmp_path)
    assert np.array_equal(resumed, _train(ParameterServer(3), callbacks=[halving]))


def test_a_run_that_on_step_stops_is_saved_as_finished(tmp_path):
    _train(ParameterServer(3), callbacks=[_EachStep(gl.Run.stop)], checkpoint=tmp_path)
    saved = gl.load(tmp_path / "checkpoint.safetensors")
    assert [saved[key] for key in ("epoch", "step", "stopped", "place")] == [1, 1, True, None]


# Pushes in bfloat16


def test_pushes_are_rounded_to_bfloat16_and_added_in_full_precision():
    model, rows = START, np.arange(37)
    for groups in 2 * list(itertools.zip_longest(*(_groups(rows[n::3], 2) for n in range(3)))):
        totals, _, sizes = zip(*(_pushed(model, group) for group in groups if group), strict=True)
        rounded = torch.tensor(np.array(totals)).bfloat16().double().numpy()
        model = aggregate(model, HYPER, [np.average(rounded, 0, sizes)])
    found = _train(ParameterServer(3, every=2, partition="round_robin", push_precision="bfloat16"))
    assert_close(found, model, 1e-12)


def test_a_push_in_bfloat16_is_half_as_large(monkeypatch):
    sizes, push = [], Server.push
    monkeypatch.setattr(Server, "push", lambda self, x: sizes.append(len(pickle.dumps(x))) or push(self, x))
    found, x = [], np.ones((1, 5000), np.float32) / 3
    for precision in ("float32", "bfloat16"):
        model = nn.Linear(5000, 1, bias=False)
        model.weight[...] = 0
        options = {"strategy": ParameterServer(1, push_precision=precision), "progress": False}
        gl.fit(model, lambda y, _: y.sum(), optim.SGD(model, 1.0), (x, x), **options)
        found.append(-model.weight[0, 0].item())
    assert found == [x[0, 0], 171 / 512]
    assert sizes[0] - sizes[1] == pytest.approx(10_000, abs=300)


def test_push_precision_is_checked():
    with pytest.raises(ValueError, match="push_precision among"):
        ParameterServer(2, push_precision="float16")
    with pytest.raises(ValueError, match="push_precision 'float32' for model_averaging"):
        ParameterServer(2, push_precision="bfloat16", model_averaging=True)


# Calls that come twice, as they do when a connection breaks


def _repeat_calls(monkeypatch):
    """The first answer to each call is lost. The driver's earlier calls all come again before each push."""
    earlier = []

    def twice(method):
        def repeated(*args):
            if method.__name__ == "push":
                for call in list(earlier):
                    call()
            with contextlib.suppress(ZeroDivisionError, OSError):
                method(*args)
            if method.__name__ in ("carry_on", "after_step"):
                earlier.append(lambda: method(*args))
            return method(*args)

        return repeated

    for name in ("join", "latest", "push", "finish", "carry_on", "after_step", "stop"):
        monkeypatch.setattr(Server, name, twice(getattr(Server, name)))


def _halving_the_model(run):
    run.model = [x / 2 for x in run.model]


@pytest.mark.parametrize("callbacks", [[], [_halving_the_model], [_EachStep(_halving_the_model)]])
@pytest.mark.parametrize("settings", [{}, {"every": 2, "model_averaging": True}])
def test_repeated_calls_change_nothing(settings, callbacks, monkeypatch):
    expected = _train(ParameterServer(3, **settings), epochs=3, callbacks=callbacks)
    _repeat_calls(monkeypatch)
    assert_close(_train(ParameterServer(3, **settings), epochs=3, callbacks=callbacks), expected, 0)


def test_an_error_of_the_server_arrives_though_its_answer_is_lost(monkeypatch):
    _repeat_calls(monkeypatch)
    with pytest.raises(ZeroDivisionError):
        _train(ParameterServer(2), aggregate=lambda *_: 1 / 0)


def test_a_failed_last_checkpoint_is_reported_though_its_answer_is_lost(monkeypatch, tmp_path):
    def full_disk(*_):
        raise OSError("no space is left")

    _repeat_calls(monkeypatch)
    monkeypatch.setattr(Server, "_save", full_disk)
    with pytest.raises(OSError, match="no space"):
        _train(ParameterServer(2), epochs=1, checkpoint=tmp_path)


def test_workers_weigh_by_the_labels_that_are_not_ignored(rng):
    x, labels = rng.normal(size=(8, 3)), np.array([0, -100, -100, -100, 1, 0, 1, 1])
    weights = []
    for options in ({"batch_size": 8}, {"batch_size": 4, "strategy": ParameterServer(2)}):
        gl.seed(0)
        model = nn.Linear(3, 2, dtype=gl.float64)
        gl.fit(
            model, nn.cross_entropy, optim.SGD(model, 0.5), (x, labels), epochs=2, shuffle=False, **options
        )
        weights.append(model.weight)
    assert_close(*weights, 1e-12)
