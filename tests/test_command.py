"""`gradloom train lenet`, and the data that it reads."""

import gzip
import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import gradloom as gl
from gradloom import cli
from samediff_files import Writer

FASHION = Path("/usr/share/datasets/fashion-mnist")
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
PIXELS = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)


def idx(array, shape=None):
    shape = shape or array.shape
    return (
        bytes([0, 0, 8, len(shape)])
        + struct.pack(f">{len(shape)}I", *shape)
        + array.astype(np.uint8).tobytes()
    )


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(idx(PIXELS))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(idx(np.arange(6)))
    return tmp_path


@pytest.fixture
def train(monkeypatch):
    """Runs the command, and gives its exit status or its error message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradloom", "train", "lenet", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    return run


def test_the_bundled_digits_are_balanced_and_held_out():
    (images, labels), (test_images, test_labels) = gl.datasets.load_mnist()
    assert (images.shape, images.dtype, images.min(), images.max()) == ((4000, 1, 28, 28), np.float32, 0, 1)
    assert (np.bincount(labels).tolist(), np.bincount(test_labels).tolist()) == ([400] * 10, [100] * 10)
    assert len({image.tobytes() for image in (*images, *test_images)}) == 5000


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (IMAGES + ".gz", gzip.compress),
        (IMAGES, gzip.compress),
        (IMAGES + ".gz", bytes),
        ("train-images.idx3-ubyte", bytes),
        (f"{IMAGES}/{IMAGES}", bytes),
    ],
)
def test_files_are_read_however_they_were_unpacked(name, pack, folder):
    (folder / IMAGES).unlink()
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(pack(idx(PIXELS)))
    (images, labels), _ = gl.datasets.load_mnist(folder)
    np.testing.assert_allclose(images[:, 0] * 255, PIXELS, atol=1e-4)
    assert labels.tolist() == list(range(6))


FAULTS = {
    "missing": (LABELS, None, "missing"),
    "empty": (IMAGES, b"", "truncated"),
    "cut header": (IMAGES, idx(PIXELS)[:9], "truncated"),
    "cut data": (
        IMAGES,
        idx(PIXELS)[:-1],
        "truncated: expected 4,704 bytes for its 6×28×28 elements, found 4,703",
    ),
    "cut gzip": (IMAGES, gzip.compress(idx(PIXELS))[:-3], "truncated"),
    "wrong checksum": (IMAGES, gzip.compress(idx(PIXELS))[:-8] + bytes(8), "damaged gzip"),
    "too long": (IMAGES, idx(PIXELS) + b"\0", "more data"),
    "huge claim": (IMAGES, idx(PIXELS, (2**32 - 1,) * 3), "more than this machine's memory"),
    "web page": (IMAGES, b"<html>Not found</html>", "not an IDX file"),
    "labels as images": (IMAGES, idx(np.arange(6)), "expected 28×28 images"),
    "no images": (IMAGES, idx(PIXELS[:0]), "holds no images"),
    "images as labels": (LABELS, idx(PIXELS), "expected a list of integer labels"),
    "too few labels": (LABELS, idx(np.arange(5)), f"holds 5 labels, but {IMAGES} holds 6 images"),
    "label out of range": (LABELS, idx(np.arange(6) * 2), "found 10 at position 5"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_gets_one_line_that_names_it(fault, folder, train):
    name, content, message = FAULTS[fault]
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    error = train("--data", folder)
    assert error.startswith(f"error: {folder / name}: ")
    assert message in error
    assert "\n" not in error


def test_a_run_is_saved_and_never_overwritten_unasked(folder, train, capsys):
    arguments = "--data", folder, "--epochs", 2, "--out", folder / "run"
    assert train(*arguments) == 0
    metrics = json.loads((folder / "run" / "metrics.json").read_text())
    assert f"Test accuracy: {metrics['test_accuracy']:.2%} on 6" in capsys.readouterr().out
    model = gl.models.LeNet()
    model.load_state_dict(gl.load(folder / "run" / "weights.safetensors"))
    scores = gl.evaluate(model, gl.nn.cross_entropy, gl.datasets.load_mnist(folder)[1])
    assert scores["loss"] == pytest.approx(metrics["test_loss"], rel=1e-5)
    assert "--overwrite" in train(*arguments)
    assert train(*arguments, "--overwrite") == 0
    assert "diverged" in train("--data", folder, "--lr", 1e30)
    assert "does not exist" in train("--data", folder / "absent")


def accuracy_after(train, tmp_path, *arguments):
    assert train("--out", tmp_path, *arguments) == 0
    return json.loads((tmp_path / "metrics.json").read_text())["test_accuracy"]


@pytest.mark.slow
def test_the_default_run_reaches_95_percent(train, tmp_path):
    assert accuracy_after(train, tmp_path) >= 0.95


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist package")
def test_two_epochs_of_fashion_mnist_reach_87_and_a_half_percent(train, tmp_path):
    assert accuracy_after(train, tmp_path, "--data", FASHION, "--epochs", 2) >= 0.875


def test_a_state_space_network_is_built_trained_and_saved(folder, monkeypatch):
    out = folder / "run"
    arguments = ["train", "statespace", "--data", folder, "--cells", 300, "--epochs", 60, "--out", out]
    monkeypatch.setattr(sys, "argv", ["gradloom", *map(str, arguments)])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    network = gl.spatial.Network(1, 1, 2)
    network.load_state_dict(gl.load(out / "weights.safetensors"))
    assert network(PIXELS.reshape(6, -1) / 255).argmax(1).tolist() == list(range(6))
    assert json.loads((out / "metrics.json").read_text())["test_accuracy"] == 1


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs any command in a folder that holds graph.fb, which doubles x until its sum reaches 100."""
    writer = Writer()
    x, limit = writer.placeholder("x", [2]), writer.variable(np.float32(100), "limit")
    (y,) = writer.while_loop(
        lambda v: writer.node("less", writer.node((6, 0), *v), limit),
        lambda v: [writer.node("add", *v, *v)],
        [x],
    )
    writer.node("neg", y, name="\x1b[2Jfile")
    writer.save(tmp_path)
    np.save(tmp_path / "x.npy", [1, 2])
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gradloom", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    return run


def test_inspecting_running_and_converting_a_graph(command, capsys):
    assert command("convert graph.fb graph.onnx") == 0
    for name in ("graph.fb", "graph.onnx"):
        assert (
            command(f"inspect {name}") == command(f"run {name} --input x=x.npy --out y.npz --overwrite") == 0
        )
        printed = capsys.readouterr().out
        assert "graph(x: float32[2]):" in printed and "    body(" in printed and "[ -64. -128.]" in printed
        assert "\x1b" not in printed and np.load("y.npz")["\x1b[2Jfile"].tolist() == [-64, -128]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run graph.fb", "no value for x: float32[2]"),
        ("run graph.fb --input y=x.npy", "no value 'y'"),
        ("run graph.fb --input x=graph.fb", "graph.fb: is not an .npy"),
        ("run graph.fb --input x=absent.npy", "absent.npy: No such file"),
        ("run graph.fb --input x.npy --output nothing", "no value 'nothing'"),
        ("inspect x.npy", "x.npy: is not an ONNX file"),
        ("convert graph.fb other.fb", "only ONNX"),
        ("convert graph.fb x.npy", "pass --overwrite"),
    ],
)
def test_mistakes_with_graphs_are_one_line(command, line, message):
    error = command(line)
    assert message in error and "\n" not in error
