"""Each op, and random programs, give on the GPU what they give on the CPU."""

import numpy as np
import pytest

import gradloom as gl
from harness import LENGTH, check_op, slow
from random_loops import SmallLoop
from random_programs import Program
from test_primitives import CASES

QUICK = list(CASES)[::12]


@pytest.mark.parametrize("case", [*QUICK, *slow(*(case for case in CASES if case not in QUICK))])
def test_op(case, cuda):
    check_op(*CASES[case], device=cuda)


@pytest.mark.parametrize("seed", [*range(4), *slow(*range(4, 60 * LENGTH))])
def test_a_random_program(seed, cuda):
    program, outcomes = (SmallLoop if seed % 7 == 3 else Program)(seed), []
    for run, device in ((program, "cpu"), (gl.jit(program), cuda)):
        gl.seed(seed)
        inputs = [x.to_device(device) for x in program.inputs()]
        outcomes.append(gl.tree.leaves([run(*inputs), inputs, gl.random.get_state()]))
    for expected, found in zip(*outcomes, strict=True):
        assert expected.type == found.type
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)
