"""Compiling costs in proportion to distinct work, and what is stored is never stale."""

import gc
import os
import shutil
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import cpu, driver
from gradloom.backends.cpu import workspaces
from gradloom.ir.settings import Settings
from gradloom.ops import Kind, Primitive, bind, pointwise
from harness import assert_close, run_python
from random_programs import Program


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Counts the runs of the passes and the kernels that are generated, from an empty cache."""
    monkeypatch.setenv("GRADLOOM_CACHE_DIR", str(tmp_path / "cache"))
    counts = Counter()
    for holder, name in ((driver, "make_plan"), (cpu.CpuBackend, "generate")):
        real = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *x, f=real, name=name: counts.update([name]) or f(*x))
    driver.routines.clear()
    return counts


def anew(work, function, *args):
    """The results as a new process would get them."""
    work.clear()
    driver.routines.clear()
    return gl.jit(function)(*args)


def test_equal_layers_are_generated_once(work):
    steps = []

    def generated(layers):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0) for _ in range(layers)))
        optimizer = optim.AdamW(model)
        steps.append(gl.jit(lambda x: optimizer.step(gl.grad(lambda m: (m(x) ** 2).sum())(model))))
        steps[-1](gl.ones((3, 2, 8)))
        return work.pop("generate", 0)

    assert generated(3) > 20
    assert generated(9) == 1  # which counts the dropouts' draws


@pytest.mark.parametrize("seed", range(40, 52))
def test_a_warm_start_only_traces(seed, work):
    outcomes = []
    for _ in range(2):
        gl.seed(seed)
        inputs = Program(seed).inputs()
        outcomes.append(gl.tree.leaves([anew(work, Program(seed), *inputs), inputs]))
    assert not work
    for cold, warm in zip(*outcomes, strict=True):
        np.testing.assert_array_equal(warm, cold, strict=True)


def test_a_stored_program_raises_the_same_errors(work):
    for _ in range(2):
        with pytest.raises(IndexError, match="7"):
            anew(work, lambda x, i: x[i], gl.ones(3), gl.asarray(7))
    assert not work


def test_programs_that_differ_in_the_least_are_told_apart(work):
    x = np.arange(9.0).reshape(3, 3) + 1

    def written(place):
        def write(y):
            y = y.copy()
            y[place] = -1
            return y

        return write

    functions = [lambda y, n=n: 1 / (y * n) for n in (0.0, -0.0, 1.0, np.nextafter(1, 2))]
    functions += [lambda y, axis=axis: y.sum(axis) for axis in (0, 1)]
    functions += [lambda y, n=n: y * [1.0, 2.0, n] for n in (3.0, 4.0)]
    functions += [written(0), written(1), lambda y: y - y.T, lambda y: y.T - y]
    for function in functions:
        for array in (x, x.T, x[::-1]):
            with np.errstate(divide="ignore"):
                np.testing.assert_array_equal(anew(work, function, array), function(array))


def test_a_graphs_constants_stay_off_the_disk(work, tmp_path, rng):
    secret = rng.normal(size=500)
    for _ in range(2):
        assert_close(anew(work, lambda x: x * secret.tolist(), np.ones(500)), secret, 1e-15)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("cache/*/*"))
    assert not work and stored and secret[:2].tobytes() not in stored


@pytest.mark.parametrize("folder", ["kernels", "programs"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_either_half_of_the_cache_can_be_lost(folder, harm, work, tmp_path):
    for planned in (1, 1, 0):
        assert anew(work, lambda x: (x * 5).sum(), gl.ones(4)).item() == 20
        assert work["make_plan"] == planned
        if work["generate"] and not (tmp_path / "harmed").exists():
            (tmp_path / "harmed").touch()
            for path in list((tmp_path / "cache" / folder).iterdir()):
                harm(path)


@pytest.mark.parametrize("rule", ["scalar", "expand", "reference", "kernel"])
def test_a_users_rule_that_is_edited_takes_effect(rule, work, own_registry):
    def looping(grid, x, y):
        for index in grid.parallel(x.shape):
            y[index] = x[index] * factor

    for factor in (2.0, 3.0):
        gl.ops.registry.pop("edited", None)
        edited = Primitive("edited", Kind.OPAQUE, lambda x: x, lambda x: x * factor)  # noqa: B023
        if rule == "scalar":
            edited.kind = Kind.POINTWISE
        setattr(edited, rule, looping if rule == "kernel" else edited.reference)

        def run(x, edited=edited):
            return gl.scan(lambda h, _: (bind(edited, h), None), x, length=2)[0] + bind(edited, gl.ones(()))

        assert anew(work, run, gl.ones(3)).tolist() == [factor**2 + factor] * 3


def test_so_does_one_that_replaces_gradlooms_own(work, monkeypatch):
    assert anew(work, gl.floor, gl.asarray([1.5, 2.5])).tolist() == [1, 2]
    monkeypatch.setattr(gl.ops.get("floor"), "scalar", lambda x: x + 1.0)
    assert gl.jit(gl.floor)(gl.asarray([1.5, 2.5])).tolist() == [2.5, 3.5]


def test_a_users_kernel_is_still_compiled_only_once(work, own_registry, monkeypatch):
    doubled = pointwise("doubled", lambda x: 2 * x, lambda x: x + x)
    anew(work, lambda x: bind(doubled, x), gl.ones(3))
    monkeypatch.setattr(cpu.CpuBackend, "translate", None)
    assert anew(work, lambda x: bind(doubled, x), gl.ones(3)).tolist() == [2] * 3


@pytest.mark.slow
def test_an_edit_of_the_compiler_takes_effect(tmp_path):
    copy = tmp_path / "gradloom"
    shutil.copytree(Path(gl.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__", "digits"))
    script = """
        import pathlib, sys
        import gradloom as gl

        file = pathlib.Path(gl.__file__).parent / "ops" / "arithmetic.py"
        file.write_text(file.read_text().replace(*sys.argv[1:])) if sys.argv[1:] else None
        print(gl.jit(gl.floor)(1.5).item())
    """
    paths = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "PYTHONDONTWRITEBYTECODE": "1"}
    edit = 'intrinsic("floor")', 'intrinsic("ceil")'
    # The second process edits the source after importing it, so its code belongs to the old source.
    assert [run_python(script, *change, **paths) for change in ((), edit, ())] == ["1.0\n", "1.0\n", "2.0\n"]


def test_a_thread_can_compile_after_the_main_one_has_ended():
    script = """
        import threading
        import gradloom as gl

        def late():
            threading.main_thread().join()
            print(gl.jit(lambda x: (x @ x).max() + gl.sort(x).sum())(gl.ones((11, 11))).item())

        threading.Thread(target=late).start()
    """
    assert run_python(script) == "132.0\n"


def test_all_variants_share_their_working_memory():
    normalised = gl.jit(lambda n: nn.softmax(gl.arange(n * 1000.0).reshape(n, -1) % 3, 0).max())
    workspaces.idle.clear()
    tracemalloc.start()
    try:
        for rows in range(1000, 1006):
            normalised(rows)
        (shared,) = workspaces.idle
        assert 4e6 < shared.nbytes < tracemalloc.get_traced_memory()[0] < 2 * shared.nbytes
        del normalised, shared
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2e6
    finally:
        tracemalloc.stop()


def test_a_call_inside_a_call_back_has_memory_of_its_own(own_registry):
    inner = gl.jit(lambda x: nn.softmax(x * 2, 0))
    nested = Primitive("nested", Kind.OPAQUE, lambda x: x, lambda x: np.asarray(inner(x)))
    x = np.arange(300.0) / 300
    expected = np.exp(2 * np.sin(x)) / np.exp(2 * np.sin(x)).sum() + np.sin(x)
    assert_close(gl.jit(lambda x: bind(nested, gl.sin(x)) + gl.sin(x))(x), expected, 1e-12)


class Smoothing(Settings):
    rate: float
    start: float = 0.0


@pytest.fixture
def smooth_p(own_registry):
    def reference(x, rate, start=0.0):
        weights = rate * (1 - rate) ** np.arange(x.shape[1])
        rows = [np.convolve(row, weights)[: len(row)] + start * weights * (1 - rate) / rate for row in x]
        return np.array(rows).reshape(x.shape)

    def kernel(grid, x, y, rate, start=0.0):
        for (row,) in grid.parallel(x.shape[:1], work=1000 * x.shape[1]):
            mean = grid.builder.variable(grid.builder.constant(start, x.dtype))
            for step in grid.builder.range(0, x.shape[1]):
                mean.value += (x[row, step] - mean.value) * rate
                y[row, step] = mean.value

    return Primitive("smooth", Kind.OPAQUE, lambda x, **_: x, reference, kernel=kernel, settings=Smoothing)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (301, 17), (0, 3)])
def test_one_rule_gives_an_op_loops_on_each_device(shape, device, smooth_p, mode, rng, cuda):
    x = rng.normal(size=shape[::-1])

    def smoothed(x):
        return bind(smooth_p, x.T, rate=0.25, start=2.0)

    assert_close(mode(smoothed)(gl.asarray(x, device=device)), smooth_p.reference(x.T, 0.25, 2.0), 1e-12)
    assert "call-back" not in gl.explain(smoothed, gl.asarray(x, device=device))


def test_declared_settings_are_checked(smooth_p, mode):
    for settings in ({}, {"rate": 0.5, "speed": 1}):
        with pytest.raises(TypeError, match=r"smooth: expected the settings \['rate', 'start'\]"):
            mode(lambda x, settings=settings: bind(smooth_p, x, **settings))(gl.ones((2, 2)))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searching_is_compiled(side, rng):
    ordered = np.sort([*rng.integers(9, size=30), -np.inf, np.inf, np.nan, np.nan])
    wanted = np.array([[-np.inf, -1, 0, 4.5], [8, 9, np.inf, np.nan]]).T
    search = gl.jit(lambda ordered, wanted: gl.searchsorted(ordered, wanted, side))
    for own in (ordered, ordered[:1], ordered[:0], ordered[:30:3]):
        assert_close(search(own, wanted), np.searchsorted(own, wanted, side))
    assert "call-back" not in gl.explain(search, ordered, wanted)
