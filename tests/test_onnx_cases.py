"""ONNX's own node cases, through the backend API. A case that starts or stops failing must be listed."""

import numpy as np
import onnx
import pytest

import gradloom as gl
from onnx_cases import EAGER_ONLY, FAILING, TABLE, cases, outcome, table

SHARES = 4


def test_all_cases_eagerly():
    assert {case.name for case in cases() if outcome(case, compiled=False) == "failed"} == FAILING
    assert len(FAILING | EAGER_ONLY) < 0.15 * len(cases())


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_all_cases_compiled(share):
    found = {case.name: outcome(case, compiled=True) for case in cases()[share::SHARES]}
    expected = {
        name: "failed" if name in FAILING else "eager" if name in EAGER_ONLY else "native" for name in found
    }
    assert found == expected


def test_the_table_of_operators_is_current():
    assert TABLE.read_text("utf-8") == table()


def test_the_rest_of_the_backend_api():
    backend, node = gl.onnx.backend, onnx.helper.make_node("TopK", ["x", "k"], ["values", "places"])
    results = backend.run_node(node, [np.float16([1, 3, 2]), [2]])
    assert (results["values"].tolist(), results[1].tolist()) == ([3, 2], [1, 2])
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
