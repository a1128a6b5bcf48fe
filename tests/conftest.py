import compileall
import gc
import os
import signal

import numpy as np
import pytest

import gpu
import gradloom as gl
from gradloom.backends import cpu
from harness import TARGETS

gpu.start()  # before anything, such as a list of the devices, can import the real CuPy

# Tests run side by side, so the idle threads of PyTorch and OpenBLAS must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    """An editable install has no bytecode, and hundreds of tests start a Python."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(gl.__path__[0], quiet=2)


def pytest_itemcollected(item):
    if "cuda" in item.fixturenames or "cuda" in item.name:
        item.add_marker("gpu")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of PyTorch and JAX


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADLOOM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _hearing_ctrl_c():
    """A shell starts a background job with it ignored, and the tests of it would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    gl.seed(0)
    monkeypatch.setattr(cpu.settings, "threads", 2)


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Sets a constant of a pass. No key covers that, so the test gets a cache of its own."""
    monkeypatch.setenv("GRADLOOM_CACHE_DIR", str(tmp_path / "tuned"))
    return monkeypatch.setattr


@pytest.fixture
def own_registry():
    before = dict(gl.ops.registry)
    yield
    gl.ops.registry.clear()
    gl.ops.registry.update(before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """A decorator that compiles a function, or leaves it as it is."""
    return gl.jit if request.param == "compiled" else lambda function: function


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    chosen = TARGETS[request.param]()
    monkeypatch.setattr(cpu.settings, "target", chosen)
    return chosen


@pytest.fixture
def cuda():
    """The device. Each kernel that the test generates for it is assembled afterwards."""
    yield "cuda"
    gpu.assemble_new_kernels()
