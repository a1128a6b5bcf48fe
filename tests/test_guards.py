"""How far `jit` follows Python state, and what that costs a call."""

import importlib
import io
import sys
import textwrap

import numpy as np
import pytest
from rich.progress import Progress
from tqdm import tqdm

import gradloom as gl
from gradloom import nn
from gradloom.transforms.jit import captures, watcher
from harness import assert_close

TABLE = np.arange(1.0, 5.0).reshape(2, 2)


@pytest.fixture(params=["project", "site-packages"])
def install(request, tmp_path, monkeypatch):
    folder, names = tmp_path / request.param, []
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def install(name, text):
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield install
    for name in names:
        del sys.modules[name]


def test_code_is_followed_wherever_it_is_installed(install):
    helpers = install("plain_helpers", "GAIN = 2\ndef gain(): return GAIN")
    source = """
        import gradloom as gl, plain_helpers
        SHIFT = 1
        def layer(x): return gl.abs(x) * plain_helpers.gain() + SHIFT
    """
    model = install("some_model", source)
    compiled = gl.jit(lambda x: model.layer(x))
    assert compiled(-1.0).item() == 3
    model.SHIFT = 10
    assert compiled(-1.0).item() == 12
    helpers.GAIN = 5
    assert compiled(-1.0).item() == 15


def test_a_library_is_not_entered_but_its_named_settings_count(install):
    lines = [f"def f{n}(): return f{n + 1}() if DEEP else 1" for n in range(2000)]
    library = install("large_library", "\n".join(["DEEP, SCALE = False, 2", *lines]))
    compiled = gl.jit(lambda x: x * library.f0() * library.SCALE)
    assert compiled(1.0) == 2
    library.SCALE = 3
    assert compiled(1.0) == 3
    assert len(compiled.prepare((1.0,), {})[0]._guards._all) < 10


def test_a_large_foreign_object_is_followed_through_what_its_call_names(install):
    source = """
        class Words:
            def __init__(self): self.items, self.scale = [object() for _ in range(300_000)], 2
            def __call__(self): return self.scale
    """
    words = install("vocabulary", source).Words()
    compiled = gl.jit(lambda x: x * words())
    assert compiled(1.0) == 2
    words.scale = 3
    assert compiled(1.0) == 3


def test_too_many_objects_are_refused(monkeypatch):
    monkeypatch.setattr(watcher, "_MOST_STEPS", 500)
    many, chain = [object() for _ in range(501)], lambda: 1
    with pytest.raises(ValueError, match="reaches more than 500 Python objects"):
        gl.jit(lambda x: x * bool(many))(1.0)
    monkeypatch.undo()
    for _ in range(3000):
        chain = (lambda inner: lambda: inner)(chain)
    with pytest.raises(ValueError, match="nests them too deeply"):
        gl.jit(lambda x: x * bool(chain))(1.0)


def test_a_pytorch_model_is_refused_by_name():
    torch = pytest.importorskip("torch")
    for layer in (torch.nn.Linear(2, 2), torch.nn.LSTM(2, 2)):
        for function in (layer, lambda x, layer=layer: layer(x)):
            with pytest.raises(TypeError, match=r"expected a function of Gradloom's ops.* code of torch"):
                gl.jit(function)(gl.ones((1, 2)))
            with pytest.raises(TypeError, match="got a Tensor of torch"):
                gl.jit(function)(torch.ones(1, 2))
    assert gl.jit(lambda x: x * float(torch.nn.functional.softplus(torch.zeros(()))))(1.0) == pytest.approx(
        np.log(2)
    )


class Holder(nn.Module):
    def __init__(self, table, peeks):
        self.table, self.peeks = table, peeks

    def forward(self, x):
        return x @ self.table / (self.table.max() if self.peeks else np.sqrt(2.0))


def _with_largest(table):
    return table, table.max()


def _scaled(x, table, by):
    return x @ table / by


UNRELATED = {
    "scalar": lambda x: x @ TABLE / np.sqrt(2.0),
    "views": lambda x: gl.matmul(x @ TABLE.T, TABLE[::-1]) * np.sqrt(TABLE.shape[0]),
    "array": lambda x: x @ TABLE + np.arange(2.0),
    "attribute": Holder(TABLE, peeks=False),
}
DERIVED = {
    "method": lambda x: x @ TABLE / TABLE.max(),
    "element": lambda x: x @ TABLE * TABLE[0, 0],
    "in one call": lambda x: gl.where(x > 0, TABLE, TABLE[1, 1]),
    "through a helper": lambda x: _scaled(x, *_with_largest(TABLE)),
    "into an op": lambda x: gl.where(x > 0, *_with_largest(TABLE)),
    "in a loop": lambda x: sum(x @ TABLE for _ in range(3)) / (TABLE * 2).max(),
    "attribute": Holder(TABLE, peeks=True),
}


@pytest.mark.parametrize("function", [*UNRELATED.values(), *DERIVED.values()])
def test_an_array_is_hashed_only_if_numpy_may_have_seen_it(function, monkeypatch):
    hashed, real = [], captures._digest
    monkeypatch.setattr(captures, "_digest", lambda array: hashed.append(array) or real(array))
    compiled, x, before = gl.jit(function), gl.asarray(np.array([[1.0, -1.0]])), TABLE.copy()
    try:
        for _ in range(2):
            assert_close(compiled(x), function(x), 1e-12)
            TABLE[...] += 1
    finally:
        TABLE[...] = before
    assert bool(hashed) == (function in DERIVED.values())


def test_hashing_a_large_array_warns():
    large = np.ones(2**18)
    with pytest.warns(UserWarning, match="reads 2 MiB at each call to see whether large has changed"):
        assert gl.jit(lambda x: x * large.sum())(1.0) == 2**18


def test_a_live_progress_bar_is_no_setting():
    bar, progress = tqdm(total=99, file=io.StringIO()), Progress(disable=True)
    task = progress.add_task("training")

    @gl.jit
    def step(x):
        bar.set_description("tracing")
        progress.update(task, description="tracing")
        return x * 2

    for _ in range(3):
        bar.update()
        progress.advance(task)
        step(gl.ones(2))
    bar.close()
    assert step.compilations == 1
