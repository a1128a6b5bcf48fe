"""A run's folder loses nothing to a second run, a kill, changed data or an edited file."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradloom as gl
from gradloom import cli
from gradloom.cli import replacing, training

RELEASED = Path(__file__).parent / "released"
TRAIN = "train mlp --hidden 3 --data birds.csv --target species --epochs 1 --threads 1 --out"


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs a command beside a finished `run`. It gives what was printed, or the error if one is expected."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "here"))
    monkeypatch.setattr(training, "find_spec", lambda name: None)  # pictures are slow to draw
    Path("table-finished").rename("run")

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["gradloom", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert bool(ended.value.code) == fails, ended.value.code
        run.notes = printed.err
        return ended.value.code or printed.out

    return run


def _contents(folder="run"):
    paths = [path for path in Path(folder).iterdir() if path.name != replacing.LOCK]
    return {path.name: path.is_dir() or path.read_bytes() for path in paths}


@pytest.mark.parametrize("line", [f"{TRAIN} run --overwrite", "train mlp --out run --resume --epochs 3"])
def test_a_folder_that_another_process_holds_is_refused_until_that_is_killed(line, command):
    script = (
        "import pathlib, sys; from gradloom.cli.replacing import claimed\n"
        "with claimed(pathlib.Path('run')): print(flush=True); sys.stdin.read()"
    )
    before = _contents()
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert "another gradloom train is using it" in command(line, fails=True)
        assert _contents() == before and "accuracy" in command("evaluate run")
        other.kill()
    command(line)


@pytest.mark.parametrize(
    ("stage", "refused", "message"),
    [("training_data", "first", "holds an earlier run"), ("fit", "second", "another gradloom train")],
)
def test_of_two_runs_started_together_one_is_refused(stage, refused, message, command, monkeypatch):
    errors, usual = [], getattr(training, stage)

    def with_a_second_run(*arguments, **options):
        monkeypatch.setattr(training, stage, usual)
        errors.append(command(f"{TRAIN} new --seed 2", fails=refused == "second"))
        return usual(*arguments, **options)

    monkeypatch.setattr(training, stage, with_a_second_run)
    errors.append(command(f"{TRAIN} new --seed 1", fails=refused == "first"))
    assert message in errors[0 if refused == "second" else 1]
    seed = json.loads(Path("new/settings.json").read_text())["settings"]["seed"]
    assert seed == (1 if refused == "second" else 2)
    command(f"{TRAIN} alone --seed {seed}")
    assert _contents("new")["weights.safetensors"] == _contents("alone")["weights.safetensors"]


def test_a_mistake_leaves_no_folder(command):
    command(f"{TRAIN} new --ignore absent", fails=True)
    assert not Path("new").exists()


def test_the_earlier_run_comes_back_wherever_its_replacement_is_killed(command, monkeypatch):
    """A copy of the folder after each step of a failing --overwrite is what a kill there would leave."""
    before, copies, numbers = _contents(), [], itertools.count()

    def copying(usual):
        def step(*arguments, **options):
            result = usual(*arguments, **options)
            copies.append(shutil.copytree("run", f"killed{next(numbers)}"))
            return result

        return step

    def fail(*arguments, **options):
        raise ValueError("no checkpoint")

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        patch.setattr(training.records, "save_settings", copying(training.records.save_settings))
        patch.setattr(training, "fit", fail)
        command(f"{TRAIN} run --overwrite --seed 1", fails=True)
    assert len(copies) > 10
    for copy in ["run", *copies]:
        assert "holds an earlier run" in command(f"{TRAIN} {copy}", fails=True)
        assert {name: own for name, own in _contents(copy).items() if name in before} == before


def _set_aside():
    """As release 0.1.0 left it, when killed."""
    Path("run").rename("aside")
    Path("run").mkdir()
    Path("aside").rename("run/replaced-k3_x9q0z")
    shutil.copy("arrays-finished/settings.json", "run")


@pytest.mark.parametrize("line", ["evaluate run", "predict run birds.csv", "export run out.onnx"])
def test_any_command_brings_a_hidden_run_back(line, command):
    before = _contents()
    _set_aside()
    command(line)
    assert "Brought the earlier run in run back" in command.notes and _contents() == before


def test_a_replaced_run_is_only_named_while_its_successor_lives_or_has_a_checkpoint(command):
    with replacing.claimed(Path("arrays-unfinished")):
        shutil.copytree("run", "arrays-unfinished/replaced-0123abcd")
        Path("arrays-unfinished/checkpoint.safetensors").rename("checkpoint")
        assert "no weights yet" in command("evaluate arrays-unfinished", fails=True)
        assert "replaced-0123abcd holds the run" in command.notes
    Path("checkpoint").rename("arrays-unfinished/checkpoint.safetensors")
    assert "mean error" in command("evaluate arrays-unfinished")
    assert "replaced-0123abcd holds the run" in command.notes
    assert command("evaluate arrays-unfinished/replaced-0123abcd") == command("evaluate run")


def test_a_folder_of_the_users_is_left_alone(command):
    Path("run/moving-averages").mkdir()
    Path("run/moving-averages/notes.txt").write_text("mine")
    command("evaluate run")
    assert Path("run/moving-averages/notes.txt").exists() and "Brought" not in command.notes


def _replace_in_table(old, new):
    Path("birds.csv").write_text(Path("birds.csv").read_text("utf-8").replace(old, new), "utf-8")


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ("gull", "petrel", "the classes"),
        ("Dream", "Biscoe", "column 'Island'"),
        ("Wing", "Tail", "the columns"),
    ],
)
def test_a_renaming_that_keeps_the_order_is_a_change_of_the_data(old, new, place, command):
    _replace_in_table(old, new)
    before = _contents()
    for line in ("train mlp --out run --resume --data birds.csv --epochs 3", "evaluate run"):
        assert f"{place}, {old!r} went and {new!r} came" in command(line, fails=True)
    assert _contents() == before


def test_a_renamed_folder_of_images_is_a_change_and_letter_case_is_none(command):
    Path("tiles/light").rename("tiles/pale")
    assert "'light' went and 'pale' came" in command("train mlp --out images-finished --resume", fails=True)
    _replace_in_table("gull", "Gull")
    assert "after epoch 2" in command("train mlp --out run --resume --epochs 3")


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("settings", "model", "resnet"),
        ("settings", "epochs", "ten"),
        ("settings", "batch_size", 0),
        ("settings", "hidden", 3),
        ("settings", "hidden", [-1]),
        ("settings", "lr", float("nan")),
        ("settings", "held_out", None),
        ("settings", "data", 5),
        ("settings", "epoch", 5),
        ("settings", "sync", "asp"),
        ("encoding", "shape", [2]),
        ("encoding", "columns", ["Wing"]),
        ("encoding", "classes", None),
        ("encoding", "mean", [0]),
        ("encoding", "scale", [1, 0, 1]),
        ("encoding", "target_offset", [1]),
        ("encoding", "decimal", ";"),
    ],
)
def test_a_bad_setting_is_named_with_its_file(part, name, value, command):
    record = json.loads(Path("run/settings.json").read_text())
    record[part][name] = value
    Path("run/settings.json").write_text(json.dumps(record))
    for line in ("evaluate run", "predict run birds.csv", "train mlp --out run --resume"):
        error = command(line, fails=True)
        assert "settings.json: is damaged" in error and name in error


def test_damaged_metrics_and_checkpoints_are_named(command):
    record = json.loads(Path("run/metrics.json").read_text())
    Path("run/metrics.json").write_text(json.dumps(record | {"history": {"loss": 3}}))
    assert "metrics.json: is damaged" in command("evaluate run", fails=True)
    gl.save({"checkpoint_version": 1}, "table-unfinished/checkpoint.safetensors")
    assert "checkpoint.safetensors: is damaged" in command("evaluate table-unfinished", fails=True)


@pytest.mark.parametrize("other", ["arrays", "amounts"])
@pytest.mark.parametrize(("run", "file"), [("run", "weights"), ("table-unfinished", "checkpoint")])
def test_weights_of_another_network_are_named(run, file, other, command):
    shutil.copy(f"{other}-finished/{file}.safetensors", run)
    error = command(f"predict {run} birds.csv", fails=True)
    assert f"{file}.safetensors: does not fit" in error and "settings.json" in error and "strict" not in error


def test_weights_of_another_run_that_happen_to_fit_get_a_note(command):
    command(f"{TRAIN} new")
    command("evaluate new")
    assert "is not the file" not in command.notes
    shutil.copy("run/weights.safetensors", "new")
    command("evaluate new")
    assert "weights.safetensors is not the file that this run saved" in command.notes


def test_a_table_without_a_header_and_with_amounts_as_classes(command):
    sizes = np.arange(40) % 2
    Path("t.csv").write_text(
        "".join(f"{size}.5,{['4wd', 'fwd'][size]},{['<=50K', '>50K'][size]}\n" for size in sizes)
    )
    line = "train mlp --data t.csv --epochs 30 --out new --target"
    assert "--no-header" in command(f"{line} income", fails=True)
    assert "32 examples to train on, and 8 held out" in command(f"{line} 3 --no-header")
    assert "100.00% on 40" in command("evaluate new --data t.csv")
    Path("new.csv").write_text("1.5,fwd\n0.5,4wd\n")
    assert [row.split(",")[:2] for row in command("predict new new.csv").split()[1:]] == [
        ["1", ">50K"],
        ["2", "<=50K"],
    ]
    assert "after epoch 30" in command("train mlp --out new --resume --epochs 31")
