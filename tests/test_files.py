"""`gl.save` and `gl.load`."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import gradloom as gl


def plain(tree):
    return gl.tree.map(lambda x: (str(x.dtype), x.shape, x.tolist()) if hasattr(x, "dtype") else x, tree)


def test_nestings_come_back_as_they_were(tmp_path):
    state = {
        "a.b": gl.arange(6).reshape(2, 3).T,
        "a": {"b": gl.ones(()), 3: np.array([True]), "empty": {}, "none": gl.zeros((0, 2))},
        "__metadata__": gl.random.get_state(),
        "settings": [0.1, (1, None), "é", float("inf")],
    }
    gl.save(state, tmp_path / "state")
    loaded = gl.load(str(tmp_path / "state"))
    assert plain(loaded) == plain(state)
    assert list(loaded) == list(state)
    assert loaded["a"]["b"].__iadd__(1).item() == 2


def test_files_are_ordinary_safetensors_both_ways(tmp_path):
    gl.save({"layer": {"weight": np.arange(3, dtype=">f4")[::-1]}}, tmp_path / "ours")
    assert safetensors.torch.load_file(tmp_path / "ours")["layer.weight"].tolist() == [2, 1, 0]
    safetensors.torch.save_file({"layer.weight": torch.ones(2, dtype=torch.float16)}, tmp_path / "theirs")
    assert plain(gl.load(tmp_path / "theirs")) == {"layer.weight": ("float32", (2,), [1, 1])}
    safetensors.torch.save_file({"w": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / "theirs")
    assert plain(gl.load(tmp_path / "theirs")) == {"w": ("float32", (2,), [1, 1])}
    gl.save(gl.load(tmp_path / "theirs", widen=False), tmp_path / "ours")
    assert safetensors.torch.load_file(tmp_path / "ours")["w"].equal(torch.ones(2, dtype=torch.bfloat16))
    safetensors.torch.save_file({"w": torch.ones(2).to(torch.float8_e4m3fn)}, tmp_path / "theirs")
    with pytest.raises(ValueError, match="'w' is F8_E4M3"):
        gl.load(tmp_path / "theirs")


def write_with_header(path, header):
    safetensors.numpy.save_file({"m.w": np.ones(1)}, path, {"gradloom": json.dumps(header)})
    return path


def test_version_1_opens_and_later_versions_are_refused(tmp_path):
    tree = {"dict": [["m", {"dict": [["w", {"tensor": "m.w"}]]}], [7, {"list": [{"tuple": [{"value": 2}]}]}]]}
    loaded = gl.load(write_with_header(tmp_path / "file", {"version": 1, "tree": tree}))
    assert plain(loaded) == {"m": {"w": ("float64", (1,), [1])}, 7: [(2,)]}
    with pytest.raises(ValueError, match="version 2; upgrade"):
        gl.load(write_with_header(tmp_path / "file", {"version": 2}))


def test_damaged_files_are_named(tmp_path):
    path = tmp_path / "state"
    gl.save({"w": gl.ones(9)}, path)
    sound = path.read_bytes()
    for content in (
        b"",
        sound[:5],
        sound[:30],
        sound[:-1],
        b"\xff" * 8 + sound[8:],
        sound.replace(b"tensor", b"tonsil"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="state is damaged"):
            gl.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        gl.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "state"
    gl.save({"step": 1}, path)
    with pytest.raises(TypeError, match=r"got Linear at 'model'.*state_dict"):
        gl.save({"model": gl.nn.Linear(1, 1)}, path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*state"):
        gl.save({"step": 2}, path)
    assert (gl.load(path), list(tmp_path.iterdir())) == ({"step": 1}, [path])
