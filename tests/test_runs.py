"""`gradloom train`, `evaluate`, `predict` and `export` on one's own data."""

import csv
import io
import json
import re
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


def test_images(command, monkeypatch, rng):
    monkeypatch.setattr("gradloom.cli.sources._MOST_BYTES_HELD", 0)
    for number in range(24):
        Path("photos", name := ["blue", "red"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", tuple(rng.integers(20, 90, 2)), name).save(f"photos/{name}/{number}.jpg")
    assert "3×8×8 pixels" in command("train lenet --data photos --size 8 --epochs 8 --out run")
    assert "100.00% on 24" in command("evaluate run --data photos")
    assert _rows(command("predict run photos/red/1.jpg"))[1][:2] == ["photos/red/1.jpg", "red"]
    assert all(f"/{kind}/" in name for name, kind, _ in _rows(command("predict run photos"))[1:])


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
