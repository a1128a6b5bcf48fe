"""`AllReduce`, and the command on MPI. What the ranks run is in `mpi_scenarios.py`."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import mpi_scenarios
import numpy as np
import pytest

import gradloom as gl
from gradloom import cli
from gradloom.cli.on_mpi import ranks_for
from gradloom.cli.resuming import command_to_resume, resumed
from gradloom.cli.settings import Model, RunSettings
from gradloom.data import Batches
from gradloom.distributed import AllReduce, ranks
from gradloom.distributed.dealing import dealt
from harness import without_network


def _mpiexec(count, *arguments, **environment):
    """A job that hangs fails the test. MPICH's launcher ends it first, so that no process is left."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if mpiexec is None or find_spec("mpi4py") is None:
        pytest.skip("the mpi extra is not installed")
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(
        [*without_network(), mpiexec, "-n", str(count), sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths, "MPIEXEC_TIMEOUT": "300"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert "timed out" not in (done.stdout + done.stderr).lower()
    return done


def _scenario(count, name, *arguments):
    return _mpiexec(count, mpi_scenarios.__file__, name, *arguments)


@pytest.mark.parametrize("rows", [1, 5, 12, 13, 26])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_ranks_batches_are_those_of_the_joint_size(rows, shuffle):
    data = (np.arange(rows),)
    joint = [batch[0] for batch in Batches(data, 12, shuffle=shuffle, seed=1).epoch(2)]
    for rank in range(3):
        own = dealt(Batches(data, 4, shuffle=shuffle, seed=1), rank, 3)
        assert own.count == len(joint)
        assert [x.tolist() for (x,) in own.epoch(2)] == [x[rank::3].tolist() for x in joint]
        assert [x.tolist() for (x,) in own.epoch(2, 1)] == [x[rank::3].tolist() for x in joint[1:]]


def test_ready_batches_are_dealt_in_turn():
    whole = Batches([(np.array([n]),) for n in range(4)])
    shares = [dealt(whole, rank, 3) for rank in range(3)]
    assert [[x.tolist() for (x,) in own] for own in shares] == [[[0], [3]], [[1], []], [[2], []]]
    assert [own.count for own in shares] == [2, 2, 2]


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan")])
def test_a_timeout_is_checked(timeout):
    with pytest.raises(ValueError, match="finite timeout above zero"):
        AllReduce(timeout=timeout)


@pytest.mark.parametrize("strategy", ["mpi", AllReduce])
def test_a_name_or_a_class_is_no_strategy(strategy):
    model = gl.nn.Linear(3, 1)
    with pytest.raises(TypeError, match="such as a ParameterServer or an AllReduce"):
        gl.fit(model, gl.nn.mse_loss, gl.optim.SGD(model, 0.1), [], strategy=strategy)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(ranks, "_connected", None)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ModuleNotFoundError, match=r"gradloom\[mpi\]"):
        AllReduce()


def test_a_run_keeps_to_mpi_or_to_a_server(tmp_path):
    on_mpi = RunSettings(Model.mlp, workers=4, backend="mpi")
    assert on_mpi.server() is None
    assert command_to_resume(on_mpi, Path("run")) == (
        "mpiexec -n 4 gradloom train mlp --out run --resume --backend mpi"
    )
    with pytest.raises(ValueError, match="has backend mpi, not ray"):
        resumed(tmp_path, on_mpi, {"backend": "ray"})
    with pytest.raises(ValueError, match="has backend unset, not mpi"):
        resumed(tmp_path, RunSettings(Model.mlp, workers=4), {"backend": "mpi"})
    with pytest.raises(ValueError, match="--backup-workers: is for a parameter server"):
        RunSettings(Model.mlp, backend="mpi", backup_workers=1).server()
    with pytest.raises(ValueError, match=r"among \('local', 'ray', 'mpi'\), got 'MPI'"):
        RunSettings(Model.mlp, backend="MPI").server()


@pytest.mark.slow
def test_scenarios_on_three_ranks(tmp_path):
    done = _scenario(3, "all_in_one_job", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [f"held: {x.__name__}" for x in mpi_scenarios.IN_ONE_JOB]


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_bits(tmp_path):
    killed = _scenario(2, "until_killed", tmp_path)
    assert killed.returncode != 0
    assert gl.load(tmp_path / "checkpoint.safetensors")["step"] == 4, killed.stderr
    done = _scenario(2, "resumes_and_then_one_leaves", tmp_path)
    assert "after epoch 1 and step 4" in done.stdout
    assert done.stdout.count("the same bits") == 2, done.stderr
    assert done.returncode != 0 and "ConnectionError: rank 1 has ended its program" in done.stderr
    # Each rank's own shapes stay constants in its code, which may round otherwise with run-time sizes.
    shapes = map(json.loads, gl.load(tmp_path / "checkpoint.safetensors")["rank_shapes"])
    assert [[inputs[0] for inputs, _ in own["training"]] for own in shapes] == [[8, 3], [8, 2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("one_fails_while_the_other_sleeps", "ZeroDivisionError"),
        ("one_never_comes", "TimeoutError: AllReduce: rank 0 has waited 0.2 s for the others"),
        ("one_ends_before_mpi_starts", "in _wait_for_all_ranks_to_start"),
    ],
)
def test_a_job_whose_ranks_cannot_meet_ends(name, message):
    done = _scenario(2, name)
    assert done.returncode != 0 and message in done.stderr


@pytest.mark.slow
def test_another_mpis_launcher_is_noticed():
    script = "import gradloom as gl; gl.distributed.AllReduce()"
    done = _mpiexec(1, "-c", script, OMPI_COMM_WORLD_SIZE="4")
    assert "4 processes were started, but MPI sees this one alone" in done.stderr


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    def train(count, line):
        # Pictures are slow to draw.
        script = "from gradloom import cli; cli.training.find_spec = lambda name: None; cli.main()"
        return _mpiexec(count, "-c", script, "train", "mlp", *line.split())

    monkeypatch.chdir(tmp_path)
    np.savez("points.npz", x=mpi_scenarios.X, y=mpi_scenarios.X.argmax(1))
    done = train(2, "--data points.npz --hidden 4 --backend mpi --batch-size 4 --epochs 1 --out run")
    assert done.returncode == 0, done.stderr
    assert [done.stdout.count(text) for text in ("Data:", "on 2 ranks", "epoch 1/1", "Saved in")] == [1] * 4
    done = train(3, "--out run --resume")
    assert done.returncode == 1 and done.stdout == ""
    assert done.stderr == (
        "error: --backend mpi: the run has 2 ranks, but MPI has started 3; start it with mpiexec -n 2\n"
    )
    assert train(2, "--out run --resume --epochs 3").stdout.count("Resuming") == 1

    monkeypatch.setattr(cli.training, "find_spec", lambda name: None)
    cli.train(Model.mlp, Path("points.npz"), epochs=3, batch_size=8, hidden=[4], out=Path("alone"))
    found, expected = (gl.load(Path(name, "weights.safetensors")) for name in ("run", "alone"))
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, atol=1e-5)
    found, expected = (json.loads(Path(name, "metrics.json").read_text()) for name in ("run", "alone"))
    assert found["history"]["val_loss"] == pytest.approx(expected["history"]["val_loss"], rel=1e-5)


def test_a_launch_without_the_backend_is_noted(monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "2")
    assert ranks_for(None, None) is None
    assert "Each of the 2 launched processes trains alone" in capsys.readouterr().err
