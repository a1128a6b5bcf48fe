"""Files that release 0.1.0 wrote open whole, and give what they gave then. See released/write.py."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gradloom as gl
from released import write

RELEASED = Path(write.__file__).parent
EXPECTED = json.loads((RELEASED / "expected.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def _plain(tree):
    return gl.tree.map(lambda x: (str(x.dtype), x.shape, x.tolist()) if hasattr(x, "dtype") else x, tree)


def test_a_saved_state():
    assert _plain(gl.load("state.safetensors")) == _plain(write.STATE)


@pytest.mark.parametrize("name", ["between-epochs", "within-an-epoch"])
def test_a_checkpoint_goes_on_with_its_groups_schedules_and_callbacks(name):
    state = gl.load(f"{name}.safetensors")
    assert (state["epoch"], state["place"] is None) == (2, name == "between-epochs")
    steps = []
    for key, value in write.train(f"{name}.safetensors", 4, watch=lambda run: steps.append(run.step)).items():
        np.testing.assert_allclose(value, EXPECTED[name][key], rtol=1e-4, atol=1e-5, err_msg=key)
    assert steps == [12, 16]


def _assert_same_predictions(printed, expected):
    """Numbers are compared by their spread, since some lie near 1e9."""
    (heading, *rows), (old_heading, *old_rows) = (csv.reader(io.StringIO(x)) for x in (printed, expected))
    assert heading == old_heading
    columns = zip(heading, zip(*rows, strict=True), zip(*old_rows, strict=True), strict=True)
    for name, column, old_column in columns:
        if name in ("row", "index", "file", "Species", "class"):
            assert list(map(Path, column)) == list(map(Path, old_column))
        else:
            new, old = np.float64(column), np.float64(old_column)
            np.testing.assert_allclose(new, old, rtol=0, atol=1e-3 * max(np.ptp(old), 1))


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("kind", write.RUNS)
def test_a_run_predicts_and_resumes(kind, state):
    name, (options, new) = f"{kind}-{state}", write.RUNS[kind]
    expected = EXPECTED[name]
    _assert_same_predictions(write.command(f"predict {name} {new}"), expected["predictions"])
    assert write.command(f"evaluate {name}") == expected["evaluation"]
    assert "after epoch 2" in write.command(f"train {options.split()[0]} --out {name} --resume --epochs 4")
    history = json.loads(Path(name, "metrics.json").read_text())["history"]
    assert history.keys() == expected["resumed history"].keys()
    for key, scores in history.items():
        np.testing.assert_allclose(scores, expected["resumed history"][key], rtol=1e-4)
    _assert_same_predictions(write.command(f"predict {name} {new}"), expected["resumed predictions"])
