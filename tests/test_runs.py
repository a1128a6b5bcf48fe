"""`gradloom train`, `evaluate`, `predict` and `export` on one's own data."""

import csv
import io
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import gradloom as gl
from gradloom import cli
from harness import assert_close
from onnx_models import runtime

NAMES = ["$x^$", "=1+1", "Adélie\x1b[2J"]
KINDS = np.arange(90) % 3
LENGTHS = (np.random.default_rng(0).normal(size=90) + 1000 + 20 * KINDS).round(2)
ISLANDS = np.array(["Dream", "Torø"])[np.arange(90) // 7 % 2]
MASSES = 50 * (LENGTHS - 1000) + 800 * (ISLANDS == "Dream")


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs a command beside birds.csv. It gives what was printed, or the error if one is expected."""
    monkeypatch.chdir(tmp_path)
    rows = (
        f"{x},{mass:.1f},{island},{NAMES[kind]}\n"
        for x, mass, island, kind in zip(LENGTHS, MASSES, ISLANDS, KINDS, strict=True)
    )
    Path("birds.csv").write_text("Length,Mass,Island,Species\n" + "".join(rows), "utf-8")

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["gradloom", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed, error = capsys.readouterr(), ended.value.code
        assert bool(error) == fails, error
        assert "\x1b" not in f"{printed}{error}" and "\n" not in str(error)
        run.notes = printed.err
        return error or printed.out

    return run


def _rows(text):
    return list(csv.reader(io.StringIO(text)))


def _metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


BIRDS = "train mlp --data birds.csv --target species --epochs 20 --out run"


def test_classes_from_a_table(command):
    command(BIRDS)
    assert _metrics()["test_accuracy"] == 1 and {"curves.png", "confusion.png"} < {
        p.name for p in Path("run").iterdir()
    }
    assert "accuracy: 100.00% on 18 held-out" in command("evaluate run")
    assert "on 90 examples" in command("evaluate run --data birds.csv")
    Path("new.csv").write_text(
        "extra;MASS;island;length\nx;1000;Biscoe;1020,5\ny;;dream;1000\nz;2000;Torø;1040", "cp1252"
    )
    predicted = _rows(command("predict run new.csv"))
    assert [row[:2] for row in predicted] == [
        ["row", "Species"],
        ["2", "'=1+1"],
        ["3", "$x^$"],
        ["4", "Adélie\\x1b[2J"],
    ]
    assert (
        "no 'Biscoe', first in row 2" in command.notes and "1 missing cell, first in row 3" in command.notes
    )
    command("predict run new.csv --out out.csv")
    assert _rows(Path("out.csv").read_text("utf-8-sig")) == predicted
    command("export run model.onnx")
    (chances,) = runtime("model.onnx", np.float32([[-1, 1020.5, 1000], [0, 1000, np.nan], [1, 1040, 2000]]))
    assert_close(chances.max(1), [float(row[2]) for row in predicted[1:]], 1e-4)
    assert json.loads(onnx.load("model.onnx").metadata_props[0].value)["classes"] == NAMES


@pytest.mark.parametrize("model", ["mlp", "statespace --cells 300 --lr 0.02"])
def test_numbers_from_a_table(model, command):
    assert "R²" in command(f"train {model} --data birds.csv --target mass --out run")
    assert _metrics()["test_r2"] > 0.97 and Path("run/predictions.png").exists()
    predicted = np.float32([row[1] for row in _rows(command("predict run birds.csv"))[1:]])
    assert np.abs(predicted - MASSES).mean() < 100
    command("export run model.onnx")
    assert_close(
        runtime("model.onnx", np.float32([ISLANDS != "Dream", LENGTHS, KINDS]).T)[0][:, 0], predicted
    )


def test_another_way_of_saving_the_table_gives_the_same_weights(command):
    rows = [
        [cell.replace(".", ",") for cell in row[::-1]] for row in _rows(Path("birds.csv").read_text("utf-8"))
    ]
    Path("excel.txt").write_text("Birds\r\n\r\n" + "".join(";".join(row) + "\r\n" for row in rows), "utf-16")
    command(BIRDS)
    command(BIRDS.replace("birds.csv", "excel.txt") + "2")
    assert Path("run/weights.safetensors").read_bytes() == Path("run2/weights.safetensors").read_bytes()


def test_arrays(command):
    x = np.stack([LENGTHS, MASSES], 1)
    np.savez("split.npz", x_train=x[:60], y_train=KINDS[:60] * 5, x_test=x[60:], y_test=KINDS[60:] * 5)
    np.save("x.npy", x)
    np.save("y.npy", x * [2, -1])
    assert "100.00% on 30 held-out" in command("train mlp --data split.npz --epochs 20 --out run")
    assert [int(row[1]) for row in _rows(command("predict run x.npy"))[1:]] == (KINDS * 5).tolist()
    command("train mlp --data x.npy --target y.npy --out two --hidden 16 --patience 5")
    assert _metrics("two")["test_r2"] > 0.9 and _rows(command("predict two x.npy"))[0] == [
        "index",
        "target_0",
        "target_1",
    ]
    assert "on 90 examples" in command("evaluate two --data x.npy --target y.npy")


def test_an_array_is_not_taken_for_a_file_of_the_same_name(command):
    np.savez("birds.npz", lengths=LENGTHS, kind=KINDS)
    with open("kind", "wb") as file:
        np.save(file, MASSES)
    assert "one of 3: 0, 1, 2" in command("train mlp --data birds.npz --target kind --epochs 1 --out run")
    assert "on 90 examples" in command("evaluate run --data birds.npz")
    np.savez("other.npz", x=LENGTHS, y=KINDS)
    assert "has x, y, but no 'kind'" in command("evaluate run --data other.npz", fails=True)
    refused = command("train mlp --out run --resume --hidden 4 --hidden 5", fails=True)
    assert "has hidden 128 and 128, not 4 and 5;" in refused


def test_options_without_a_use_are_noted(command):
    np.savez("birds.npz", x=LENGTHS, y=KINDS)
    options = "--epochs 1 --hidden 4 --cells 9 --size 8 --ignore Mass --task classes"
    for data, unused in {"birds.csv --target species": [], "birds.npz": ["ignore"]}.items():
        command(f"train mlp --data {data} {options}")
        assert re.findall(r"--(\w+) has no effect", command.notes) == ["cells", "size", *unused]


def test_a_column_is_not_taken_for_a_file_of_the_same_name(command):
    Path("birds.tsv").write_text(Path("birds.csv").read_text("utf-8").replace(",", "\t"), "utf-8")
    Path("island").touch()
    assert "Island, one of 2: Dream, Torø" in command("train mlp --data birds.tsv --target island --epochs 1")


@pytest.mark.parametrize(
    ("trained_on", "new", "message"),
    [
        (MASSES, ISLANDS, "index 0 is 'Dream', but the run predicts numbers"),
        (KINDS, np.eye(3)[KINDS], "one class for each example, got targets of shape (90, 3)"),
    ],
)
def test_targets_of_another_kind_than_in_training_are_refused(trained_on, new, message, command):
    np.savez("old.npz", x=LENGTHS, y=trained_on)
    np.savez("new.npz", x=LENGTHS, y=new)
    command("train mlp --data old.npz --epochs 1 --out run")
    assert message in command("evaluate run --data new.npz", fails=True)


def test_images(command, monkeypatch, rng):
    monkeypatch.setattr("gradloom.cli.sources._MOST_BYTES_HELD", 0)
    for number in range(24):
        Path("photos", name := ["blue", "red"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", tuple(rng.integers(20, 90, 2)), name).save(f"photos/{name}/{number}.jpg")
    assert "3×8×8 pixels" in command("train lenet --data photos --size 8 --epochs 8 --out run")
    assert "100.00% on 24" in command("evaluate run --data photos")
    assert _rows(command("predict run photos/red/1.jpg"))[1][:2] == ["photos/red/1.jpg", "red"]
    Path("photos/red/raw.cr2").touch()
    assert all(f"/{kind}/" in name for name, kind, _ in _rows(command("predict run photos"))[1:])
    assert "Left out 1 file in photos" in command.notes
    command("train mlp --data photos --size 8 --epochs 1")
    assert "raw.cr2" in command.notes


def test_resuming(command):
    command(BIRDS + "0")
    command(BIRDS.replace("20", "5"))
    assert "--resume or --overwrite" in command(BIRDS, fails=True)
    assert "the run has lr 0.003, not 0.1" in command("train mlp --out run --resume --lr 0.1", fails=True)
    assert "after epoch 5" in command("train mlp --out run --resume --epochs 20")
    assert _metrics()["history"] == _metrics("run0")["history"]
    Path("run/weights.safetensors").unlink()
    assert "100.00%" in command("evaluate run") and "unfinished" in command.notes
    Path("birds.csv").write_text(Path("birds.csv").read_text("utf-8").replace("Dream", "Torø", 1), "utf-8")
    for line in ("train mlp --out run --resume", "evaluate run"):
        assert "has changed" in command(line, fails=True)


def test_workers(command):
    assert "on 2 workers" in command(BIRDS + " --workers 2 --sync ssp --every 2 --batch-size 8")
    assert _metrics()["test_accuracy"] == 1
    command(BIRDS + " --workers 2 --push-precision bfloat16 --batch-size 8 --overwrite")
    assert json.loads(Path("run/settings.json").read_text())["settings"]["push_precision"] == "bfloat16"
    assert _metrics()["test_accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["bsp", "asp", "ssp", "backup"])
def test_lenet_reaches_95_percent_on_two_workers(sync, command):
    command(f"train lenet --workers 2 --sync {sync} --out run")
    assert _metrics()["test_accuracy"] >= 0.95


def test_a_run_that_has_only_metrics_and_weights_still_opens(command):
    model, (_, (images, _)) = gl.models.LeNet().eval(), gl.datasets.load_mnist()
    Path("run").mkdir()
    gl.save(model.state_dict(), "run/weights.safetensors")
    settings = {"epochs": 8, "batch_size": 64, "lr": 0.01, "seed": 0, "threads": 2}
    Path("run/metrics.json").write_text(
        json.dumps({"model": "lenet", "test_accuracy": 0.1, "settings": settings})
    )
    np.save("x.npy", (images[:5, 0] * 255).round().astype(np.uint8))
    assert [int(row[1]) for row in _rows(command("predict run x.npy"))[1:]] == model(images[:5]).argmax(
        1
    ).tolist()
    assert "--overwrite" in command("train lenet --out run --resume", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train mlp --data birds.csv", "--target"),
        ("train mlp --data birds.csv --target kind", "has no column 'kind'; its header seems to be 'Length'"),
        ("train mlp --data birds.csv --target mass --ignore colour", "has no column 'colour'"),
        ("train mlp --data birds.csv --target mass --ignore MASS", "is the --target"),
        ("predict . birds.csv --out ./birds.csv --overwrite", "is the file to predict from"),
        ("train lenet --data birds.csv --target mass", "lenet expects images"),
        ("train mlp --data birds.csv --target island --task numbers", "row 2, column 'Island' is 'Dream'"),
        ("train mlp --data gap.csv --target y", "row 3, column 'y' is missing"),
        ("train mlp --data gap.csv --target same", "from 2 to 10,000 classes in 'same', got 1"),
        ("train mlp --data nan.npz", "index 1 holds NaN"),
        ("train mlp --resume", "--out"),
        ("train mlp --sync asp", "--workers"),
        ("train mlp --workers 2 --sync fast", "sync among"),
        ("evaluate absent", "holds no run"),
        ("predict . birds.csv", "holds no run"),
    ],
)
def test_mistakes_are_one_line(line, message, command):
    Path("gap.csv").write_text("x,same,y\n1,0,a\n2,0,\n3,0,b")
    np.savez("nan.npz", x=[0, np.nan, 1], y=[0, 1, 0])
    assert message in command(line, fails=True)


@pytest.mark.slow
def test_ctrl_c_saves_and_says_how_to_go_on(command):
    line = BIRDS.replace("20", "1000000").split()
    with subprocess.Popen(
        [sys.executable, "-m", "gradloom", *line],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        while not Path("run/checkpoint.safetensors").exists() and child.poll() is None:
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        assert re.fullmatch(
            r"note: To go on: gradloom train mlp --out run --resume\s*", child.communicate()[1]
        )
    assert child.returncode == 130


def _write_labels(labels):
    rows = (f"{number % len(labels)}.5,{labels[number % len(labels)]}\n" for number in range(30))
    Path("t.csv").write_text("x,y\n" + "".join(rows))


def _encoding():
    return json.loads(Path("run/settings.json").read_text())["encoding"]


def _contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


TABLE = "train mlp --data t.csv --target y --epochs 1 --hidden 4 --out run"


@pytest.mark.parametrize(("cell", "option"), [("1.500", " --decimal ,"), ("1500,5", "")])
def test_a_run_remembers_its_decimal_mark(cell, option, command):
    Path("t.csv").write_text("x;y\n" + f"{cell};a\n900;b\n" * 5)
    command(TABLE + option)
    Path("plain.csv").write_text("x\n1234")
    Path("open.csv").write_text("x\n1.234")
    assert command("predict run plain.csv") == command("predict run open.csv")
    assert "assumed a decimal comma" in command.notes


@pytest.mark.parametrize("stored", ["uint8", "float32", "int64", "fractions", "mask"])
def test_pixels_are_scaled_as_in_training_whatever_their_dtype(stored, command, rng):
    x = rng.integers(2 if stored == "mask" else 256, size=(12, 4, 4))
    forms = {name: x.astype(name) for name in ("uint8", "float32", "int64")}
    forms |= {"fractions": x / 255} if stored in ("uint8", "fractions") else {}
    np.savez("t.npz", x=forms.get(stored, forms["uint8"]), y=np.arange(12) % 2)
    command(TABLE.replace("csv", "npz"))
    printed = set()
    for form in forms.values():
        np.save("x.npy", form)
        printed.add(command("predict run x.npy"))
    assert len(printed) == 1
    if stored == "uint8":
        np.save("x.npy", x * 257)
        assert "expected pixels from 0 to 255" in command("predict run x.npy", fails=True)


def test_the_unused_parts_of_an_archive_are_named(command):
    parts = {f"{name}_{part}": KINDS for name in "xy" for part in ("train", "valid", "test")}
    np.savez("t.npz", **parts)
    command(TABLE.replace("csv", "npz"))
    assert "left out x_valid, y_valid" in command.notes
    command("predict run t.npz")
    assert "used x_test, y_test, and left out x_train" in command.notes


@pytest.mark.parametrize("mark", ["NA", "?", "#N/A"])
def test_a_missing_text_target_is_refused(mark, command):
    _write_labels(["a", "b", mark])
    assert "row 4, column 'y' is missing" in (error := command(TABLE, fails=True)) and "--verbatim" in error


@pytest.mark.parametrize(
    ("labels", "option"),
    [(["AA", "Aa", "aa", "NA"], " --verbatim y"), (["-", "mild", "none"], ""), (["007", "010", "120"], "")],
)
def test_labels_stay_as_they_were_written(labels, option, command):
    _write_labels(labels)
    command(TABLE + option)
    assert _encoding()["classes"] == labels
    assert "on 30 examples" in command("evaluate run --data t.csv")
    assert "on 6 held-out" in command("evaluate run")


def test_targets_far_from_zero_keep_their_precision(command):
    x = np.linspace(0, 1, 60)
    Path("t.csv").write_text("x,y\n" + "".join(f"{own},{1e9 + own}\n" for own in x))
    command("train mlp --data t.csv --target y --out run")
    predicted = np.float64([row[1] for row in _rows(command("predict run t.csv"))[1:]])
    assert np.abs(predicted - 1e9 - x).max() < 0.05 and "R² 1.0" in command("evaluate run --data t.csv")
    command("export run model.onnx")
    assert np.abs(runtime("model.onnx", np.float32(x[:, None]))[0][:, 0] - predicted).max() < 1e-4


def test_an_empty_category_and_a_first_row_without_numbers(command):
    Path("t.csv").write_text("a,b,kind,y\n" + "1,2,,p\n3,4,big,q\n" * 5)
    command(TABLE)
    assert "kind (0 for '', ...)" in command("export run model.onnx")
    Path("new.csv").write_text("a,b,kind\nNA,-,big\n1,2,big")
    assert len(_rows(command("predict run new.csv"))) == 3


def test_an_interrupted_extension_is_used_as_its_checkpoint_has_it(command, monkeypatch):
    def interrupt(run):
        if run.epoch == 4:
            raise KeyboardInterrupt

    for folder, epochs in (("it's", 1), ("run", 3)):
        command(f"train mlp --data birds.csv --target mass --epochs {epochs} --out {folder}")
    monkeypatch.setattr("gradloom.cli.training._check_held_out_loss", interrupt)
    command("train mlp --out it's --resume --epochs 9", fails=True)
    assert shlex.split(command.notes)[-2] == "it's"
    assert command("predict run birds.csv") == command("predict it's birds.csv")
    assert "unfinished" in command.notes
    before = _contents()
    assert "has reached epoch 3" in command("train mlp --out run --resume --epochs 2", fails=True)
    assert _contents() == before


def test_a_run_that_stopped_early_needs_more_patience_to_go_on(command):
    assert "Stopped early, after epoch 2" in command(BIRDS + " --lr 0 --patience 1")
    assert "larger --patience" in command("train mlp --out run --resume --epochs 30", fails=True)
    assert "Stopped early, after epoch 4" in command("train mlp --out run --resume --patience 3")


def test_overwriting_loses_neither_a_model_to_a_failure_nor_another_programs_file(command):
    _write_labels(["a", "b"])
    command(TABLE)
    before = _contents()
    assert "diverged" in command(TABLE + " --overwrite --lr 1e30", fails=True)
    assert _contents() == before
    command(TABLE + " --overwrite --seed 1")
    assert _contents().keys() == before.keys() and _contents() != before
    Path("run/settings.json").write_text('{"version": 3}')
    for line in (TABLE, TABLE + " --overwrite", TABLE + " --resume", "evaluate run"):
        assert "not written by gradloom" in command(line, fails=True)
    assert Path("run/settings.json").read_text() == '{"version": 3}'
