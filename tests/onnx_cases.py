"""The onnx package's node cases. Run as a script, it writes docs/operators.md."""

import functools
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import gradloom as gl
from gradloom.compiler import Kernel
from gradloom.onnx.operators import registry
from gradloom.samediff.numbering import LEGACY
from gradloom.samediff.operators import NAMED

TABLE = Path(__file__).parent.parent / "docs" / "operators.md"
_PLAIN_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}  # bool, integers, and float16, 32 and 64


def _listed():
    groups = (Path(__file__).parent / "onnx_known_failures.txt").read_text().split("\n\n")
    return {heading: set(names) for heading, *names in (group.strip().splitlines() for group in groups)}


*_failing, EAGER_ONLY = _listed().values()
FAILING = set().union(*_failing)


@functools.cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases()
    return [
        case
        for case in found
        if all(
            x.type.tensor_type.elem_type in _PLAIN_TYPES
            for x in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def outcome(case, compiled):
    """One of: failed, eager, native, call-back."""
    try:
        prepared = gl.onnx.backend.prepare(case.model, compiled=compiled)
        for inputs, outputs in case.data_sets:
            for found, expected in zip(
                prepared.run(list(map(_array, inputs))), map(_array, outputs), strict=True
            ):
                np.testing.assert_allclose(found, expected, case.rtol, case.atol, strict=True)
    except (AssertionError, ValueError):
        return "failed"
    if not prepared.compiled:
        return "eager"
    variants = [variant for own in prepared.function._variants.values() for variant in own]
    callees = [callee for variant in variants for callee in variant.executable.callees]
    return "call-back" if any(isinstance(callee, Kernel) for callee in callees) else "native"


def table():
    alone = [
        (case.model.graph.node[0].op_type, case.name) for case in cases() if len(case.model.graph.node) == 1
    ]
    totals, passed = Counter(op for op, _ in alone), Counter(op for op, name in alone if name not in FAILING)
    eager = {op for op, name in alone if name in EAGER_ONLY}
    rows, absent = [], []
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        name, own = schema.name, schema.name in registry and not schema.domain
        if own or schema.has_function or schema.has_context_dependent_function:
            how = "Built in" if own else "ONNX's function body"
            counts = f"{passed[name]} of {totals[name]}" if totals[name] else "None"
            rows.append(f"| {name} | {how}{'; its shape depends on the data' * (name in eager)} | {counts} |")
        elif not schema.domain:
            absent.append(name)
    legacy = [
        sorted(
            {
                f"reduce_{name}" if family == "reduce" else name
                for (own, *_), (family, name) in LEGACY.items()
                if own == layout
            }
        )
        for layout in "AB"
    ]
    return "\n".join(
        [
            "# Operators",
            "",
            "`python tests/onnx_cases.py` writes this page. [Graphs](graphs.md) explains the importers.",
            "",
            "## ONNX",
            "",
            f"The cases are those of onnx {onnx.__version__} that have one node, and tensors of bools, "
            "integers or floats.",
            "",
            "| Operator | Runs as | Cases passed |",
            "|---|---|---|",
            *rows,
            "",
            f"Not supported: {', '.join(absent)}, and the `ai.onnx.ml` and training domains.",
            "",
            "## SameDiff",
            "",
            "Control flow: Switch, Merge, Enter, Exit, LoopCond, NextIteration.",
            "",
            f"By name: {', '.join(sorted({operator.name for operator in NAMED.values()}, key=str.lower))}.",
            "",
            f"By number, in layout A: {', '.join(legacy[0])}.",
            "",
            f"By number, in layout B: {', '.join(legacy[1])}.",
            "",
        ]
    )


if __name__ == "__main__":
    TABLE.write_text(table(), "utf-8")
