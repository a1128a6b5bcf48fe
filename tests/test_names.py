"""Names mean one thing, and namespaces show what they offer."""

import ast
import importlib
import types
from collections import defaultdict
from pathlib import Path

import pytest

import gradloom as gl
from gradloom.ir.primitive import built_in

MODULES = [name for name in gl.__all__ if isinstance(getattr(gl, name), types.ModuleType)]


@pytest.mark.parametrize(
    "module", [gl, gl.nn.init, gl.ops.rules, gl.onnx, gl.samediff, *(getattr(gl, x) for x in MODULES)]
)
def test_dir_shows_only_what_is_offered(module):
    assert dir(module) == sorted(module.__all__)
    assert all(hasattr(module, name) for name in dir(module))
    assert not {"np", "Any", "secrets", "annotations"} & set(dir(module))


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in Path(gl.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(path.name)
    assert {name: places for name, places in files.items() if len(places) > 1} == {}


def test_every_primitive_declares_the_settings_that_its_rules_take():
    for primitive in built_in:
        code = getattr(primitive.reference, "__code__", None)
        if code is not None and code.co_kwonlyargcount:
            keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
            assert primitive.settings._fields >= set(keywords), primitive


def test_no_pass_or_back_end_reads_a_setting_by_a_string():
    for package in ("compiler", "backends"):
        for path in Path(importlib.import_module(f"gradloom.{package}").__file__).parent.rglob("*.py"):
            assert 'settings["' not in path.read_text("utf-8"), path
