"""`jit`: trace a Python function, compile it, and reuse the code for as long as it stays right."""

from gradloom.transforms.jit.explain import explain
from gradloom.transforms.jit.function import Jitted, RecompileWarning, jit

__all__ = ["Jitted", "RecompileWarning", "explain", "jit"]
