"""Writes the files beside it. Run it with release 0.1.0 on the path, and never with a later one.

The tests import the same programs from here, to go on with what that release began.
"""

import contextlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import gradloom as gl
from gradloom import cli, nn, optim

# Each run's options, and what to predict from.
RUNS = {
    "table": ("mlp --hidden 3 --data birds.csv --target species --patience 9", "birds.csv"),
    "amounts": ("statespace --cells 12 --data birds.csv --target mass --verbatim island", "birds.csv"),
    "arrays": ("mlp --hidden 3 --data points.npz", "points.npz"),
    "images": ("mlp --hidden 3 --data tiles", "tiles"),
}
STATE = {
    "a.b": np.arange(6, dtype=np.float32).reshape(2, 3),
    "a": {"b": np.array(0.1), 3: np.array([True, False]), "empty": np.zeros((0, 2), np.int32)},
    "bytes": np.array([0, 255], np.uint8),
    "settings": [0.1, (1, None), "é", float("inf"), True, {}],
}
X = np.sin(np.arange(48, dtype=np.float32)).reshape(16, 3)
Y = np.arange(16) % 2


class Tally(gl.Callback):
    """Counts steps, and interrupts the `last`."""

    def __init__(self, last=None):
        self.steps, self.last = 0, last

    def on_step(self, run):
        self.steps += 1
        if self.steps == self.last:
            raise KeyboardInterrupt

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def train(checkpoint, epochs, last_step=None, watch=lambda run: None):
    """Gives all that a checkpoint restores, as plain numbers."""
    gl.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 2))
    plateau = optim.Plateau(0.05, "max", factor=0.5, patience=0)
    groups = [
        {"params": model[0], "lr": plateau},
        {"params": model[1], "lr": optim.CosineDecay(0.02, 16)},
        {"params": model[3], "weight_decay": 0.1},
    ]
    optimizer = optim.SGD(groups, lr=0.01, momentum=0.9)
    tally, stopping = Tally(last_step), gl.EarlyStopping(patience=9, restore_best_weights=True)
    history = gl.fit(
        model,
        nn.cross_entropy,
        optimizer,
        (X, Y),
        epochs=epochs,
        batch_size=4,
        validation=(X, Y),
        callbacks=[tally, stopping, lambda run: plateau.observe(-run.epoch), watch],
        checkpoint=gl.Checkpoint(checkpoint, every_steps=1),
        progress=False,
    )
    return {
        "outputs": gl.predict(model, X[:4]).tolist(),
        "loss": history["loss"],
        "val_loss": history["val_loss"],
        "rate": float(plateau(gl.asarray(0))),
        "steps": tally.steps,
        "best_epoch": stopping.best_epoch,
    }


def command(line):
    """What it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.app(line.split(), standalone_mode=False)
    return printed.getvalue()


def _write_data():
    rng, kinds = np.random.default_rng(0), np.arange(15) % 3
    rows = [
        f"{30 + 4 * kind + rng.normal():.1f};{rng.integers(900)};{rng.choice(['Dream', 'Torø', ''])};{name}"
        for kind, name in zip(kinds, np.array(["tern", "Adélie", "gull"])[kinds], strict=True)
    ]
    rows[1] = "NA" + rows[1][4:]
    Path("birds.csv").write_text("\n".join(["Wing;Mass;Island;Species", *rows]).replace(".", ","), "utf-8")
    np.savez("points.npz", x=np.float32(rng.normal(size=(15, 2))), y=1e9 + rng.normal(size=(15, 2)))
    for number in range(6):
        Path("tiles", name := ["dark", "light"][number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(128, size=(4, 4)) + 127 * (number % 2)
        Image.fromarray(np.uint8(pixels)).save(f"tiles/{name}/{number}.png")


def _write_run(folder, options, is_finished):
    command(f"train {options} --epochs 2 --batch-size 4 --threads 1 --out {folder}")
    for picture in folder.glob("*.png"):
        picture.unlink()
    record = json.loads((folder / "settings.json").read_text())
    record["settings"]["data"] = Path(record["settings"]["data"]).name
    if not is_finished:  # as a run of four epochs is, if it is killed in its third
        record["settings"]["epochs"] = 4
        (folder / "metrics.json").unlink()
        (folder / "weights.safetensors").unlink()
    (folder / "settings.json").write_text(json.dumps(record, indent=2) + "\n")


def main():
    assert not hasattr(gl.data, "Encoding"), "this is a later release"
    os.chdir(Path(__file__).parent)
    scratch, expected = Path(tempfile.mkdtemp()), {}
    gl.save(STATE, "state.safetensors")
    train("between-epochs.safetensors", 2)
    with contextlib.suppress(KeyboardInterrupt):
        train("within-an-epoch.safetensors", 4, last_step=11)
    for name in ("between-epochs", "within-an-epoch"):
        expected[name] = train(shutil.copy(f"{name}.safetensors", scratch), 4)
    _write_data()
    for kind, (options, new) in RUNS.items():
        for name in (f"{kind}-finished", f"{kind}-unfinished"):
            _write_run(Path(name), options, is_finished=name == f"{kind}-finished")
            copy = shutil.copytree(name, scratch / name)
            command(f"train {options.split()[0]} --out {copy} --resume --epochs 4")
            expected[name] = {
                "predictions": command(f"predict {name} {new}"),
                "evaluation": command(f"evaluate {name}"),
                "resumed predictions": command(f"predict {copy} {new}"),
                "resumed history": json.loads((copy / "metrics.json").read_text())["history"],
            }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
