"""`gradloom train`'s `--augment`, `--schedule` and `--start`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import gradloom as gl
from gradloom import cli, nn, optim
from gradloom.cli import augmenting, pacing
from gradloom.cli.settings import Model, RunSettings, Schedule
from gradloom.data import Encoding

LABELS = np.arange(20) % 2
BARS = np.zeros((20, 8, 8), np.uint8)
BARS[::2, 3:5], BARS[1::2, :, 3:5] = 255, 255


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs a command beside bars.npz, and gives its exit status or its error message."""
    monkeypatch.chdir(tmp_path)
    np.savez("bars.npz", x=BARS, y=LABELS)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["gradloom", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    return run


def stored(name, folder="run"):
    return json.loads(Path(folder, f"{name}.json").read_text())


def test_oblong_images_move_as_in_scipy(mode, rng):
    images, sides = rng.random((3, 2, 9, 14)), np.array([9, 14])
    moves = np.array([[0.1, -0.2, 0, 1], [0, 0, 0.4, 1], [-0.05, 0.1, -0.2, 1.3]])
    found = np.asarray(mode(augmenting.moved)(*map(gl.asarray, (images, *moves.T))))
    for image, result, (right, down, turn, zoom) in zip(images, found, moves, strict=True):
        matrix = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]) / zoom
        centre = (sides - 1) / 2
        offset = centre - matrix @ centre - sides * [down, right]
        expected = [ndimage.affine_transform(x, matrix, offset, order=1, mode="nearest") for x in image]
        np.testing.assert_allclose(result, expected, atol=1e-12)


def test_each_training_image_moves_afresh_and_no_other_does():
    pipeline = augmenting.AugmentedPipeline(nn.Identity(), Encoding([1, 41, 41], classes=["a", "b"]))
    dots, step = np.zeros((100, 1, 41, 41), np.float32), gl.jit(pipeline)
    dots[..., 19:22, 19:22] = 1
    moved = np.concat([step(dots), step(dots)])[:, 0]
    shifts = np.array([ndimage.center_of_mass(image) for image in moved]) - 20
    assert len(np.unique(shifts, axis=0)) == 200
    # Up to 7% of 41 pixels, which turning and zooming can stretch to 3.7.
    assert (shifts.min(0) < -2).all() and (shifts.max(0) > 2).all() and abs(shifts).max() < 3.8
    np.testing.assert_array_equal(pipeline.eval()(dots), dots)


@pytest.mark.parametrize(
    ("encoding", "rows", "expected"),
    [
        (Encoding([3, 8, 8], classes=["a", "b"]), 9_999, True),
        (Encoding([3, 8, 8], classes=["a", "b"]), 10_000, False),
        (Encoding([3, 8, 8], classes=["a", "b"], mean=[5], scale=[2]), 50, False),
        (Encoding([3, 8, 8], target_mean=[0], target_scale=[1]), 50, False),
        (Encoding([64], classes=["a", "b"]), 50, False),
    ],
)
def test_only_few_pictures_in_classes_are_augmented_unasked(encoding, rows, expected):
    assert augmenting.needs_augmenting(encoding, rows, steps=1000) == expected
    assert not augmenting.needs_augmenting(encoding, rows, steps=999)


def test_an_augmented_run_resumes_to_the_same_bits_and_scores_plain_images(command):
    line = "train mlp --hidden 4 --data bars.npz --augment"
    assert command(f"{line} --epochs 3 --out whole") == command(f"{line} --epochs 1 --out run") == 0
    assert "has augment on, not off" in command("train mlp --out run --resume --no-augment")
    assert command("train mlp --out run --resume --epochs 3") == 0
    assert Path("run/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()
    metrics = stored("metrics")
    assert metrics["test_loss"] == pytest.approx(metrics["history"]["val_loss"][-1], rel=1e-5)


def test_augmenting_needs_images(command):
    np.savez("flat.npz", x=BARS.reshape(20, -1), y=LABELS)
    assert "--augment: expected images, got examples of shape (64,)" in command(
        "train mlp --data flat.npz --augment"
    )


def test_a_new_state_space_run_records_its_defaults(command, capsys, monkeypatch):
    monkeypatch.setattr(augmenting, "_LEAST_STEPS", 32)
    assert command("train statespace --data bars.npz --cells 20 --batch-size 1 --epochs 2 --out run") == 0
    assert "--no-augment turns it off" in capsys.readouterr().err
    settings = stored("settings")["settings"]
    assert [settings[x] for x in ("schedule", "start", "lr", "augment")] == [
        "cosine",
        "softplus",
        0.005,
        True,
    ]
    (group,) = gl.load("run/checkpoint.safetensors")["optimizer"]["param_groups"].values()
    assert "lr" not in group  # a schedule has its place


def test_the_rate_rises_for_a_twentieth_and_then_falls_along_a_cosine():
    steps = np.arange(200)
    expected = np.where(steps < 10, (steps + 1) / 10, (1 + np.cos(np.pi * (steps - 10) / 190)) / 2)
    np.testing.assert_allclose(pacing.rate(Schedule.cosine, 0.5, 200)(steps), 0.5 * expected, atol=1e-12)
    assert pacing.rate(Schedule.cosine, 0.5, 1)(0).item() == 0.5
    assert pacing.rate(Schedule.cosine, 0, 200) == 0
    assert pacing.rate(Schedule.constant, 0.5, 200) == 0.5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 2, "every": "2"},
        {"workers": 2, "sync": "asp", "partition": "overlap"},
        {"workers": 2, "sync": "ssp", "every": "epoch"},
        {"workers": 2, "every": "2", "model_averaging": True},
    ],
)
def test_a_schedule_is_as_long_as_the_optimisers_run(options):
    settings, model = RunSettings(Model.mlp, batch_size=4, **options), nn.Linear(1, 1)
    optimizer, x = optim.SGD(model, 0.1), np.ones((24, 1), np.float32)
    gl.fit(model, nn.mse_loss, optimizer, (x, x), batch_size=4, strategy=settings.strategy(), progress=False)
    assert pacing.steps_in_epoch(settings, 24) == optimizer.state_dict()["steps"]


def test_the_advised_patience_outlasts_the_longest_wait_before_the_best_epoch():
    assert pacing.best_epoch_and_patience([3, 1, 1, 2]) == (2, 10)
    assert pacing.best_epoch_and_patience([3, 2, *[2.5] * 14, 1, *[4] * 30]) == (17, 15)
