"""Back ends. Each gives code for a kernel and runs a program, on one kind of device."""

from importlib import import_module

from gradloom.ir import devices

# Imported when "cuda" is first asked for, since that needs CuPy and a card.
devices.starters[devices.CUDA] = lambda: import_module("gradloom.backends.cuda.api")
