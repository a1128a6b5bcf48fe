"""Asking for a GPU where there is none, and holding the stand-in to the real CuPy."""

from importlib.util import find_spec

import pytest

import gpu
import gradloom as gl
from harness import run_python

REAL = f"""
import sys
sys.path = [path for path in sys.path if path != {gpu.STAND_IN!r}]
"""
ASK = """
import gradloom as gl
for ask in (lambda: gl.ones(1).to_device("cuda"), lambda: gl.nn.Linear(1, 1).to_device("cuda")):
    try:
        ask()
    except (ImportError, RuntimeError) as error:
        print(error)
print(gl.__array_namespace_info__().devices())
"""
needs_cupy = pytest.mark.skipif(not find_spec("cupy_backends"), reason="CuPy is not installed")


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match=r"'cpu' or 'cuda', got 'cuda:1'.*CUDA_VISIBLE_DEVICES"):
        gl.zeros(1, device="cuda:1")


def test_without_cupy_the_error_names_the_extra():
    printed = run_python(REAL + "sys.modules['cupy'] = None" + ASK)
    assert printed.count("pip install 'gradloom[cuda]'") == 2 and printed.endswith("['cpu']\n")


@needs_cupy
@pytest.mark.parametrize(
    ("status", "driver", "reason"),
    [(35, 0, "no NVIDIA driver"), (35, 12040, "cupy-cuda12x"), (100, 13000, "finds no NVIDIA card")],
)
def test_without_a_driver_or_a_card_the_error_says_which(status, driver, reason):
    failing = f"""
from cupy.cuda import runtime
def fail():
    raise runtime.CUDARuntimeError({status})
runtime.getDeviceCount, runtime.driverGetVersion = fail, lambda: {driver}
"""
    assert run_python(REAL + failing + ASK).count(reason) == 2


@needs_cupy
def test_with_no_card_visible_the_real_cupy_gives_one_of_those_errors():
    printed = run_python(REAL + ASK, CUDA_VISIBLE_DEVICES="")
    assert printed.count("the device 'cuda' cannot be used") == 2 and "CUDA does not start" not in printed


@needs_cupy
def test_the_command_says_it_in_one_line():
    script = "from gradloom.cli import main\ntry: main()\nexcept SystemExit as ended: print(ended.code)"
    printed = run_python(REAL + script, "train", "lenet", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert printed.count("\n") == 1 and "'cuda' cannot be used" in printed


@needs_cupy
def test_cupy_has_all_that_the_stand_in_has():
    table = f"sys.path.insert(0, {gpu.STAND_IN!r}); import cupy; print((cupy.FUNCTIONS, cupy.METHODS))"
    script = f"""
import inspect, operator
import cupy, cupyx.scipy.special, numpy as np
import gradloom as gl
functions, methods = {run_python(REAL + table)}
for name, parameters in functions.items():
    found = tuple(inspect.signature(operator.attrgetter(name)(cupy)).parameters)
    assert found[: len(parameters)] == parameters, (name, found)
assert "blocking" in inspect.signature(cupy.asarray).parameters
assert all(hasattr(cupy.ndarray, name) for name in methods)
for primitive in gl.ir.primitive.registry.values():
    assert not isinstance(primitive.reference, np.ufunc) or hasattr(cupy, primitive.reference.__name__)
assert all(hasattr(cupyx.scipy.special, name) for name in ("erf", "erfc", "erfinv"))
assert {{"Module", "UnownedMemory", "MemoryPointer", "Stream", "get_cublas_handle"}} <= set(dir(cupy.cuda))
print("held")
"""
    assert run_python(REAL + script) == "held\n"
