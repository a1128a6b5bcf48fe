"""Products as calls of cuBLAS.

An operand that is no stack of matrices is first copied into one; for a convolution's windows, that is im2col.
Narrow operands go in as they are, and are summed in float32. The fused nodes run in a launch of their own.
"""

from collections.abc import Sequence

from gradloom.backends.body import product_axes, strides_of
from gradloom.backends.cuda.code import LARGEST_INT, SHARED, Gemm, GpuCode, Matrices, check_product_sizes
from gradloom.codegen.loops import Dim, Strides, coalesce, dense_strides, unravel, volume
from gradloom.ir import DType, Node, Value
from gradloom.ir.polynomials import exact_quotient
from gradloom.ir.sizes import estimate, is_at_most, is_static, magnitude
from gradloom.ir.types import computed_dtype
from gradloom.ops.contract import Contraction

Groups = tuple[Sequence[Dim], Sequence[Dim], Sequence[Dim]]  # the axes of the stack, the rows and the columns


def emit_product(code: GpuCode, node: Node) -> None:
    labels, dtype = Contraction.of(node).labels, computed_dtype(node.output.type.dtype)
    dims, (a, b) = product_axes(code.kernel, node)

    def group(own: str, leader: Strides) -> list[Dim]:
        return sorted(
            (dims[x] for x in own if dims[x].extent != 1), key=lambda dim: -magnitude(leader[dim.axis])
        )

    stack, rows, columns = group(labels.batch, a), group(labels.rows, a), group(labels.columns, b)
    depth = group(labels.summed, a if estimate(volume(rows)) >= estimate(volume(columns)) else b)
    check_product_sizes(filter(is_static, map(volume, (stack, rows, columns, depth))))
    first, second = (value.type.dtype for value in node.inputs[:2])
    taken = first if first == second and computed_dtype(first) == dtype else dtype
    left = _operand(code, node.inputs[0], taken, a, (stack, rows, depth))
    right = _operand(code, node.inputs[1], taken, b, (stack, depth, columns))

    groups, written = (stack, rows, columns), code.kernel.writes.get(node.output)
    result = (
        _as_matrices(code.locate(node.output), strides_of(written), groups)
        if written and len(code.kernel.nodes) == 1 and written.dtype == dtype
        else None
    )
    if result is None:
        room = code.reserve(node.output.type.size, dtype)
        strides = dense_strides(_like(strides_of(code.streams[0]) if code.streams else {}, groups))
        result = _as_matrices(code.locate(room), strides, groups, is_dense=True)
    assert result is not None
    sizes = volume(rows), volume(columns)
    if result.is_transposed:  # so compute its transpose
        sizes, (left, right, result) = (
            sizes[::-1],
            (x._replace(is_transposed=not x.is_transposed) for x in (right, left, result)),
        )
    code.add_step(Gemm(taken.name, volume(stack), *sizes, volume(depth), left, right, result))
    if result.argument == SHARED:
        everywhere = {axis: strides.get(axis, 0) for axis in range(len(code.kernel.domain))}
        with code.threads(node.output.type.size) as thread:
            point = unravel(thread, code.dims([everywhere]))
            total = (code.reserved(room, dtype) + point.offset(strides)).load()
            code.compute(point, {node.output: total.astype(node.output.type.dtype)})


def _operand(code: GpuCode, value: Value, dtype: DType, strides: Strides, groups: Groups) -> Matrices:
    dims = _like(strides, groups)
    if dtype == value.type.dtype and (found := _as_matrices(code.locate(value), strides, groups)):
        return found
    room = code.reserve(volume(dims), dtype)
    with code.threads(volume(dims)) as thread:
        source = code.memory(value)[0] + unravel(thread, coalesce(dims, [strides])).offset(strides)
        (code.reserved(room, dtype) + thread).store(source.load().astype(dtype))
    copy = _as_matrices(code.locate(room), dense_strides(dims), groups, is_dense=True)
    assert copy is not None
    return copy


def _like(strides: Strides, groups: Groups) -> list[Dim]:
    """The axes of a dense stack of matrices, which lie by rows or by columns as these strides do."""
    stack, *sides = groups
    sides.sort(key=lambda side: -magnitude(strides.get(side[-1].axis, 0)) if side else 0)
    return [*stack, *sides[0], *sides[1]]


def _as_matrices(
    place: tuple[int, int], strides: Strides, groups: Groups, is_dense: bool = False
) -> Matrices | None:
    merged = [coalesce(group, [strides]) for group in groups]
    if any(len(group) > 1 for group in merged):
        return None
    stride, down, across = (strides[group[0].axis] if group else 1 for group in merged)
    _, rows, columns = map(volume, groups)
    if not (is_dense or is_at_most(0, stride)):
        return None
    for is_transposed, step, length, pitch in ((False, down, rows, across), (True, across, columns, down)):
        times = exact_quotient(pitch, length)
        holds_a_line = is_at_most(length, pitch) or (times is not None and is_at_most(1, times))
        if step == 1 and holds_a_line and not is_at_most(LARGEST_INT + 1, pitch):
            return Matrices(*place, is_transposed, pitch, stride)
    return None
