"""Computing one op at once on the GPU.

NumPy hands its calls on CuPy's arrays to CuPy, so most ops run their references as they are. The others run
as programs of one node.
"""

import functools
from collections.abc import Sequence
from typing import Any

from gradloom.backends.cuda import device
from gradloom.backends.cuda.backend import GpuBackend
from gradloom.backends.driver import compile_graph
from gradloom.backends.interface import Executable
from gradloom.ir import Array, IRGraph, Kind, Layout, Node, Primitive, Type, Value
from gradloom.ir.devices import CUDA, moved
from gradloom.ir.graph import graphs_in
from gradloom.ir.types import NARROW
from gradloom.ops.creation import Cast

# CuPy would add or write in no fixed order, or the reference would take a launch for each tap of a window.
_KINDS_WITH_KERNELS = frozenset({Kind.SCATTER, Kind.SPARSE, Kind.INDEXED})
# CuPy's results differ from NumPy's: at infinite divisors, long shifts, large powers and subnormal numbers.
_OPS_WITH_KERNELS = frozenset(
    {"floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift", "pow", "nextafter"}
    | {"bitcast"}  # CuPy cannot view every layout as another dtype
    | {"gammaln", "polygamma", "erfcx", "ndtri", "scaled_bessel"}  # whose references run on the host
    | {"threefry", "iota"}  # the first would take a hundred launches, and the second has no operand
)
_MOST_PROGRAMS = 1024


def evaluate(primitive: Primitive, operands: Sequence[Array], settings: dict[str, Any]) -> list[Array]:
    arrays = [moved(operand, CUDA) for operand in operands]
    has_kernel = (
        primitive.kind in _KINDS_WITH_KERNELS
        or primitive.name in _OPS_WITH_KERNELS
        or primitive.kernel is not None
        or (isinstance(settings, Cast) and settings.dtype in NARROW)  # ours is known to round only once
    )
    if (
        primitive.expand is not None and any(map(graphs_in, settings.values()))
    ) or primitive.kind is Kind.CONTROL:
        compile = _program.__wrapped__  # its graphs are traced anew for each call
    elif has_kernel and not any(array.dtype.kind == "c" for array in arrays):
        compile = _program
    else:
        found = primitive.reference(*arrays, **settings)
        return [moved(result, CUDA) for result in (found if isinstance(found, list) else [found])]
    described = tuple((Layout.of(array), array.dtype) for array in arrays)
    program, types = compile(primitive, described, tuple(settings.items()))
    results = [device.empty(*type) for type in types]
    program((*arrays, *results))
    return results


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    primitive: Primitive, operands: Sequence[tuple[Layout, Any]], settings: Sequence[tuple[str, Any]]
) -> tuple[Executable, list[Type]]:
    inputs = [Value(Type(layout.shape, dtype)) for layout, dtype in operands]
    node = Node.create(primitive, inputs, dict(settings))
    graph, layouts = IRGraph(inputs, [node], list(node.outputs)), [layout for layout, _ in operands]
    return compile_graph(graph, layouts, {}, GpuBackend()), [value.type for value in node.outputs]
