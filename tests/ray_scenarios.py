"""What test_ray.py runs, each in a process that has no network but loopback."""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import gpu
import gradloom as gl
from gradloom import nn, optim
from gradloom.distributed import ParameterServer, on_ray
from gradloom.distributed.protocol import Position, Push
from gradloom.distributed.server import Work
from gradloom.training.scoring import Means

X = np.random.default_rng(0).normal(size=(37, 3))
Y = X @ [[1], [-2], [0.5]]


def _fit(data=(X, Y), noisy=True, device="cpu", **options):
    gl.seed(0)
    middle = [nn.Dropout(), nn.BatchNorm1d(5)] if noisy else []
    model = nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 1)).astype("float64")
    model.to_device(device)
    gl.fit(model, nn.mse_loss, optim.Adam(model, 0.02), data, **{"epochs": 3, "batch_size": 8} | options)
    return np.concat([np.asarray(x, float).ravel() for x in model.state_dict().values()])


def _live_actors():
    deadline = time.monotonic() + 30
    while (
        live := [x for x in ray._private.state.actors().values() if x["State"] != "DEAD"]
    ) and time.monotonic() < deadline:
        time.sleep(0.2)
    return live


def on_gpus():
    def cards(model, hyperparams, features, labels):
        assert model.device == "cuda"
        return gl.eye(2, device="cuda")[int(os.environ["CUDA_VISIBLE_DEVICES"])]

    ray.init("local", num_cpus=2, include_dashboard=False, num_gpus=None if gpu.IS_REAL else 2)
    try:
        found = _fit(device="cuda", strategy=ParameterServer(2, backend="ray"))
        np.testing.assert_allclose(found, _fit(strategy=ParameterServer(2)), atol=1e-6)
        if not gpu.IS_REAL:  # the stand-in's node claims two cards, and each worker must take another
            server, start = ParameterServer(2, backend="ray", reduce="sum"), gl.zeros(2, device="cuda")
            counts = server.train(start, (X[:2], Y[:2]), gradients=cards, aggregate=lambda m, _, g: m + g)
            assert counts.tolist() == [1, 1]
    finally:
        ray.shutdown()


def gpu_workers_with_options():
    """The head has no card, but more cores. The other node claims two of the stand-in's cards."""

    def card(model, hyperparams, features, labels):
        assert ray.get_runtime_context().get_node_id() == hyperparams
        return gl.eye(2, device="cuda")[int(os.environ["CUDA_VISIBLE_DEVICES"])]

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 8, "include_dashboard": False})
    try:
        with_cards = cluster.add_node(num_cpus=4, num_gpus=2).node_id
        cluster.wait_for_nodes()
        ray.init(cluster.address)
        for workers in (2, 4):
            server = ParameterServer(workers, backend="ray", reduce="sum", ray_options={"num_cpus": 1})
            counts = server.train(
                gl.zeros(2, device="cuda"),
                (X[:workers], Y[:workers]),
                gradients=card,
                aggregate=_add_in_place,
                hyperparams=with_cards,
            )
            assert counts.tolist() == [workers / 2] * 2
            assert not _live_actors()
    finally:
        ray.shutdown()
        cluster.shutdown()


def on_a_ray_of_its_own():
    found = _fit(
        noisy=False, shuffle=False, strategy=ParameterServer(2, partition="round_robin", backend="ray")
    )
    np.testing.assert_allclose(found, _fit(noisy=False, shuffle=False, batch_size=16), atol=1e-12)
    assert not ray.is_initialized()
    with pytest.raises(ValueError, match="room for 0 of the 2 workers"):
        _fit(strategy=ParameterServer(2, backend="ray", ray_options={"resources": {"absent": 1}}))
    assert not ray.is_initialized()


def _marks(model, hyperparams, x, ids):
    return np.bincount(ids, minlength=2).astype(float)


def _add_in_place(model, hyperparams, gradients):
    model += gradients


def _faulty(*_):
    raise ZeroDivisionError("mine")


def _interrupting(model, driver, x, ids):
    if ids[0] == 0 and not model.any():
        os.kill(driver, signal.SIGINT)
    return _marks(model, driver, x, ids)


class _Decaying(gl.Callback):
    def on_step(self, run):
        run.optimizer.lr *= 0.9


def modes_and_errors():
    ray.init(num_cpus=2, include_dashboard=False)

    def train(server, **options):
        usual = {"gradients": _marks, "aggregate": _add_in_place, "epochs": 2}
        return server.train(np.zeros(2), (np.zeros(2), np.arange(2)), **usual | options).tolist()

    for sync in ("asp", "ssp"):
        assert train(ParameterServer(3, sync, backend="ray")) == [2, 2]
    options = {"every": 2, "model_averaging": True, "sync": "backup", "backup_workers": 0}
    assert (
        _fit(strategy=ParameterServer(2, backend="ray", **options))
        == _fit(strategy=ParameterServer(2, **options))
    ).all()
    on_actors, on_threads = (
        _fit(
            strategy=ParameterServer(2, backend=x, push_precision="bfloat16"),
            callbacks=[_Decaying()],
            epochs=1,
        )
        for x in ("ray", "local")
    )
    assert (on_actors == on_threads).all()
    gl.set_default_dtype(gl.float64)
    tenths = train(
        ParameterServer(1, backend="ray"),
        gradients=lambda *_: gl.full(2, 0.1).numpy(),
        aggregate=lambda model, _, gradient: gradient * gl.full(2, 0.1).numpy(),
    )
    gl.set_default_dtype(gl.float32)
    assert tenths == [0.1 * 0.1] * 2
    for where in ("gradients", "aggregate"):
        with pytest.raises(ZeroDivisionError) as caught:
            train(ParameterServer(2, backend="ray"), **{where: _faulty})
        assert "in _faulty" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(KeyboardInterrupt):
        train(
            ParameterServer(2, backend="ray"), gradients=_interrupting, hyperparams=os.getpid(), epochs=10**9
        )
    with pytest.raises(ConnectionError, match="keeps dying"):
        train(ParameterServer(1, backend="ray"), gradients=lambda *_: os._exit(1))
    assert ray.is_initialized() and not _live_actors()


def _break_incoming_connections():
    """Those that this actor's process has accepted, so the answers to the calls under way are lost."""
    handles = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                handles.append(socket.socket(fileno=os.dup(int(name))))
    handles = [handle for handle in handles if handle.family in (socket.AF_INET, socket.AF_INET6)]
    listening = [handle for handle in handles if handle.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
    ports = {handle.getsockname()[1] for handle in listening}
    accepted = [handle for handle in handles if handle not in listening and handle.getsockname()[1] in ports]
    assert accepted
    for handle in accepted:
        with contextlib.suppress(OSError):  # the other end has closed it
            handle.shutdown(socket.SHUT_RDWR)


def _add_and_break(model, hyperparams, gradients):
    model += gradients
    _break_incoming_connections()


def _break_and_fail(*_):
    _break_incoming_connections()
    raise ZeroDivisionError("mine")


def _unreachable_once(model, folder, x, ids):
    if ids[0] == 0 and not (folder / "unreachable").exists():
        (folder / "unreachable").touch()
        _break_incoming_connections()
        time.sleep(600)
    return _marks(model, folder, x, ids)


def _abandoning_calls(model, server_threads, x, ids):
    """Worker 0 leaves more waiting calls behind than the server has threads, as broken connections do."""
    if ids[0] == 0 and not model.any():
        frame = sys._getframe()
        while not isinstance(link := frame.f_locals.get("server"), on_ray._ActorLink):
            frame = frame.f_back
        push = Push(0, Position(0), 1, 0, Work(_marks(model, None, x, ids), [], Means({}, 1, 1)))
        for _ in range(server_threads):
            link._server.push.remote(push)
    elif not model.any():
        time.sleep(3)
    return _marks(model, None, x, ids)


def broken_connections():
    ray.init(num_cpus=2, include_dashboard=False)

    def train(ray_options=None, **options):
        server = ParameterServer(2, backend="ray", reduce="sum", ray_options=ray_options or {})
        usual = {"gradients": _marks, "aggregate": _add_in_place, "epochs": 3}
        return server.train(np.zeros(2), (np.zeros(2), np.arange(2)), **usual | options).tolist()

    assert train(aggregate=_add_and_break) == [3, 3]
    assert len(ray._private.state.actors()) == 3  # no worker was replaced
    with pytest.raises(ZeroDivisionError, match="mine"):
        train(aggregate=_break_and_fail)
    # The two workers reserve all cores, so a replacement has room only once the old one is killed.
    assert train({"num_cpus": 1}, gradients=_unreachable_once, hyperparams=Path(sys.argv[1])) == [3, 3]
    assert train(gradients=_abandoning_calls, hyperparams=12) == [3, 3]
    assert not _live_actors()


_NAMED = nn.Sequential(nn.SparseLinear(3, 5, density=0.7), nn.Tanh(), nn.Linear(5, 1)).astype("float64")


def _penalised(found, wanted):
    """A worker that imported this function would find another model."""
    return nn.mse_loss(found, wanted) + (_NAMED[2].weight ** 2).sum()


def _prune_and_freeze(run):
    weight = run.model[0].weight
    dense = np.array(weight.to_dense())
    dense[weight.rows[0].item(), weight.indices[0].item()] = 0
    weight.restructure(gl.sparse.csr(dense), np.arange(1, weight.nnz))
    run.model[2].bias.requires_grad = False


def _fit_named(start, **options):
    _NAMED.requires_grad_().load_state_dict(start)
    optimizer = optim.Adam(_NAMED, 0.02)
    gl.fit(
        _NAMED,
        _penalised,
        optimizer,
        (X, Y),
        epochs=3,
        shuffle=False,
        callbacks=[_prune_and_freeze],
        **options,
    )
    return np.concat([np.asarray(x, float).ravel() for x in _NAMED.state_dict().values()])


def _scaling_in_place(model, hyperparams, x, y):
    x *= hyperparams["scale"]
    return x.sum(0)


def changes_and_placing():
    ray.init(num_cpus=2, include_dashboard=False)
    start = _NAMED.state_dict()
    found = _fit_named(
        start, batch_size=8, strategy=ParameterServer(2, partition="round_robin", backend="ray")
    )
    np.testing.assert_allclose(found, _fit_named(start, batch_size=16), atol=1e-10)

    hyperparams = {"scale": 2}

    def change(run):
        hyperparams["scale"] *= 10
        run.model = -run.model

    found = ParameterServer(1, backend="ray").train(
        np.zeros(3),
        [(X, Y)],
        gradients=_scaling_in_place,
        aggregate=_add_in_place,
        hyperparams=hyperparams,
        epochs=2,
        callbacks=[change],
    )
    np.testing.assert_allclose(found, -(20 - 2) * X.sum(0))

    on_ray._SECONDS_TO_START = 0
    crowded = ParameterServer(2, backend="ray", ray_options={"num_cpus": 2})
    for silenced, expected in (("none", "room for 1 of the 2 workers"), (".*room for", "has not started")):
        with warnings.catch_warnings(), pytest.raises(UserWarning, match=expected):
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", silenced)
            _fit(strategy=crowded)
    assert not _live_actors()


class _Loader:
    """A worker's rows. With a `folder`, it stalls once, in its second epoch, and leaves a file to say so."""

    def __init__(self, rows, folder=None):
        self._rows, self._folder, self._reads = rows, folder, 0

    def __call__(self):
        return gl.data.Rows(len(self._rows), self._read), Y[self._rows]

    def _read(self, places):
        self._reads += 1
        if self._folder and self._reads == 5 and not (flag := self._folder / "stalled").exists():
            (self._folder / "node").write_text(ray.get_runtime_context().get_node_id())
            flag.touch()
            time.sleep(600)
        return X[self._rows[places]]


def _loaders(folder=None, stalling=0):
    return [_Loader(np.arange(37)[n::2], folder if n == stalling else None) for n in range(2)]


def _wait_for_stall(folder):
    deadline = time.monotonic() + 120
    while not (folder / "stalled").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return (folder / "node").read_text()


def _after_stall(folder, action):
    def act():
        try:
            action(_wait_for_stall(folder))
        except BaseException:  # the stall would hide it until the test's time is up
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=act, daemon=True).start()


def _kill_server(_):
    (server,) = (
        x
        for x in ray._private.state.actors().values()
        if x["State"] == "ALIVE" and "Server" in x["ActorClassName"]
    )
    os.kill(server["Pid"], signal.SIGKILL)


def _drive(address, folder):
    strategy = ParameterServer(2, backend="ray", address=address)
    return _fit(_loaders(folder), strategy=strategy, checkpoint=gl.Checkpoint(folder, every_steps=1))


def _check_dealing(folder, nodes):
    def loader(number):
        (folder / f"worker{number}").write_text(ray.get_runtime_context().get_node_id())
        return X, Y

    _fit([functools.partial(loader, n) for n in range(4)], strategy=ParameterServer(4, backend="ray"))
    assert [(folder / f"worker{n}").read_text() for n in range(4)] == nodes * 2


def faults_on_two_nodes():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    root = Path(sys.argv[1])
    try:
        second = cluster.add_node(num_cpus=1)
        cluster.wait_for_nodes()
        expected = _fit(_loaders(), strategy=ParameterServer(2))
        folders = [root / name for name in ("server", "driver", "node")]
        for folder in folders:
            folder.mkdir()

        _after_stall(folders[0], _kill_server)
        with pytest.raises(ConnectionError, match="server died"):
            _drive(cluster.address, folders[0])
        assert gl.load(folders[0] / "checkpoint.safetensors")["step"] in (3, 4)
        assert (_drive(cluster.address, folders[0]) == expected).all()

        driver = multiprocessing.get_context("spawn").Process(
            target=_drive, args=(cluster.address, folders[1])
        )
        driver.start()
        _wait_for_stall(folders[1])
        driver.kill()
        assert (_drive(cluster.address, folders[1]) == expected).all()

        def remove(node):
            assert node == second.node_id
            cluster.remove_node(second, allow_graceful=False)

        ray.init(cluster.address)
        _check_dealing(root, sorted([cluster.head_node.node_id, second.node_id]))
        _after_stall(folders[2], remove)
        loaders = _loaders(folders[2], stalling=int(second.node_id > cluster.head_node.node_id))
        assert (_fit(loaders, strategy=ParameterServer(2, backend="ray")) == expected).all()
        assert not _live_actors()
    finally:
        ray.shutdown()
        cluster.shutdown()
