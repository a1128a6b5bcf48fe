"""Random programs give the same results and make the same writes, eager and compiled."""

import numpy as np
import pytest

import gradloom as gl
from gradloom.compiler import motion, planning, splitting
from harness import LENGTH, run_python, slow
from numpy_backend import interpret
from random_loops import SmallLoop
from random_programs import Program, ScientificProgram, SparseProgram
from random_recurrences import Recurrence


def check(seed, kind=Program):
    program, outcomes = kind(seed), []
    for run in (program, gl.jit(program)):
        gl.seed(seed)
        inputs = program.inputs()
        outcomes.append(gl.tree.leaves([run(*inputs), inputs, gl.random.get_state()]))
    for eager, compiled in zip(*outcomes, strict=True):
        assert eager.type == compiled.type
        np.testing.assert_allclose(compiled, eager, rtol=1e-9, atol=1e-9, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", range(8))
def test_a_few_on_each_target(seed, target):
    check(seed + 8 * target.vector_bytes)


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 10 * LENGTH))])
def test_scientific_programs_on_each_target(seed, target):
    check(seed + 8 * target.vector_bytes, ScientificProgram)


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 40 * LENGTH))])
def test_programs_with_sparse_gradients(seed):
    check(seed, SparseProgram)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1000 + 100 * LENGTH, 20))
def test_many_on_each_target(first, target):
    for seed in range(first, first + 20):
        check(seed + 100_000 * target.vector_bytes)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(150, 1800 * LENGTH, 150))]
)
def test_the_passes_alone_on_many_more(first, monkeypatch):
    interpret(monkeypatch)
    for seed in range(first, first + 150):
        check(seed)


@pytest.mark.parametrize("first", range(0, 20 * LENGTH, 20))
def test_recurrences_that_are_cut_wherever_they_can_be(first, tune, monkeypatch):
    tune(splitting, "_LEAST_LOOP_WORK", 0)
    tune(splitting, "_LEAST_ROWS", 1)
    tune(planning, "MOST_LOCAL_BYTES", 0)
    for seed in range(first, first + 20):
        gl.set_num_threads(2 + seed // 2 % 2)
        with monkeypatch.context() as patch:
            if seed % 5:
                interpret(patch)
            check(seed, Recurrence)


def _small_loops(seeds, tune):
    tune(motion, "_LEAST_TRIPS", 2)
    for seed in seeds:
        check(seed, SmallLoop)


@pytest.mark.parametrize("first", range(0, 12, 6))
def test_a_few_small_loops_on_each_target(first, target, tune):
    _small_loops(range(first + target.vector_bytes, first + target.vector_bytes + 6), tune)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1000 + 40 * LENGTH, 20))
def test_many_small_loops_on_each_target(first, target, tune):
    _small_loops(
        range(first + 100_000 * target.vector_bytes, first + 100_000 * target.vector_bytes + 20), tune
    )


OTHER_MACHINES = {
    "AArch64 Linux": ("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32),
    "AArch64 macOS": ("arm64-apple-darwin", "apple-m1", "", 16, 32),
    "AVX-512": ("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32),
    "SSE2": ("x86_64-unknown-linux-gnu", "x86-64", "", 16, 16),
}

# In a process of its own, since LLVM ends the process on an instruction that its target lacks.
CROSS_COMPILE = """
    import sys
    import numpy as np
    import gradloom as gl
    from gradloom import nn
    from gradloom.backends.cpu import CpuBackend, Target, linker, runtime
    from gradloom.compiler import lower
    from harness import plan_of
    from random_loops import SmallLoop
    from random_programs import Program

    target = Target(*{fields})
    model = gl.models.LeNet()
    lenet = gl.grad(lambda model, x, y: nn.cross_entropy(model(x), y))
    calls = [(lenet, (model, gl.zeros((3, 1, 28, 28)), gl.zeros(3, gl.int64)))]
    calls += [(Program(seed), tuple(Program(seed).inputs())) for seed in range({programs})]
    calls += [(SmallLoop(seed), tuple(SmallLoop(seed).inputs())) for seed in range({programs})]
    if {every_op}:
        from test_primitives import CASES
        calls += [(function, tuple(arrays)) for function, _, arrays in CASES.values()]
    sources = {{runtime.source(target.triple)}}
    for function, args in calls:
        kernels = lower(plan_of(function, *args), arrays=1000).kernels
        sources |= {{code.source for kernel in kernels if (code := CpuBackend(target, 4).generate(kernel))}}
    objects = [linker.compile_object(source, target) for source in sources]
    print(len(objects), *{{code[:4].hex() + code[18:20].hex() * (code[0] == 0x7F) for code in objects}})
"""
HEADERS = {"AArch64 Linux": "7f454c46b700", "AArch64 macOS": "cffaedfe"}


def cross_compile(machine, programs, every_op):
    script = CROSS_COMPILE.format(fields=OTHER_MACHINES[machine], programs=programs, every_op=every_op)
    count, header = run_python(script).split()
    assert int(count) > 30
    assert header == HEADERS.get(machine, "7f454c463e00")


def test_kernels_compile_for_aarch64():
    cross_compile("AArch64 Linux", programs=4, every_op=False)


@pytest.mark.slow
@pytest.mark.parametrize("machine", OTHER_MACHINES)
def test_every_kind_of_kernel_compiles_for_other_machines(machine):
    cross_compile(machine, programs=25, every_op=True)
