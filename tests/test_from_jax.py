"""`gl.from_jax` against JAX itself: values, gradients, random bits, derivative rules and whole libraries."""

import pytest

from harness import run_python, slow


def check(*names):
    """In a process of its own, since JAX's threads would make every later fork in this one unsafe."""
    script = "import sys, jax_cases; [jax_cases.CHECKS[name]() for name in sys.argv[1:]]; print('agreed')"
    assert run_python(script, *names, JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1").endswith("agreed\n")


def test_rules_nestings_and_errors():
    check("rules", "nestings", "errors")


@pytest.mark.parametrize("name", slow("eager", "compiled", "diffrax", "implicit solver", "blackjax"))
def test_compiled_programs_and_libraries(name):
    check(name)
