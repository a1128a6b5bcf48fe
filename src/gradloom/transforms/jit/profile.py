"""Showing where a compiled function's time goes."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradloom.backends import cpu
from gradloom.backends.cpu.peak import peak_flops
from gradloom.backends.llvm import lock
from gradloom.compiler import Access, Kernel
from gradloom.ir import Array, Kind
from gradloom.ir.devices import CPU
from gradloom.ir.formulas import evaluate
from gradloom.ir.settings import Scan
from gradloom.ir.sizes import minimum
from gradloom.ir.substitution import at_sizes
from gradloom.ir.symbols import Stage, at_stage
from gradloom.ir.types import float32
from gradloom.ops.attention import Attending, AttendingBackward
from gradloom.ops.contract import multiply_adds
from gradloom.transforms.jit.explain import Listing
from gradloom.transforms.jit.function import Jitted, jit

_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.5, 3, 200
_STREAMED_BYTES = 2**28  # more than any cache holds
_LEAST_SHARE_SHOWN = 0.005


class KernelTime(NamedTuple):
    """For one call of the function. Only products have `flops`; `nbytes` counts each element once a run."""

    description: str
    runs: int
    seconds: float
    flops: int
    nbytes: int


class Profile(NamedTuple):
    """The kernels, slowest first, and this machine's float32 operations and bytes a second."""

    kernels: list[KernelTime]
    peak_flops: float
    peak_bytes: float

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        total = max(self.seconds, 1e-9)
        rate, shown = sum(kernel.flops for kernel in self.kernels) / total, _LEAST_SHARE_SHOWN * total
        lines = [
            f"{total * 1e3:.3g} ms in kernels, at {rate / 1e9:.3g} GFLOP/s. This machine computes "
            f"{self.peak_flops / 1e9:.0f} GFLOP/s at most, and reads memory at {self.peak_bytes / 1e9:.0f} "
            "GB/s",
            "        µs share   runs GFLOP/s   GB/s  kernel",
        ]
        for description, runs, seconds, flops, nbytes in (x for x in self.kernels if x.seconds >= shown):
            speed = f"{flops / seconds / 1e9:.1f}" if flops else ""
            spent = f"{seconds * 1e6:10,.1f} {seconds / total:5.0%} {runs:6,}"
            lines.append(f"{spent} {speed:>7} {nbytes / seconds / 1e9:6.1f}  {description}")
        if rest := [kernel.seconds for kernel in self.kernels if kernel.seconds < shown]:
            lines.append(f"{sum(rest) * 1e6:10,.1f} {sum(rest) / total:5.0%} {'':22} {len(rest)} more")
        return "\n".join(lines)


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Each kernel's median time in `function(*args, **kwargs)`, compiled. It writes only to copies."""
    jitted = function if isinstance(function, Jitted) else jit(function)
    variant, inputs = jitted.prepare(args, kwargs)
    if variant.device != CPU:
        raise ValueError(
            "profile: expected a function that runs on the CPU; for one on a GPU, use NVIDIA's nsys"
        )
    backend, listing = variant.backend, Listing(variant)
    assert isinstance(backend, cpu.CpuBackend)
    executable = backend.link(listing.lowered.program, listing.distinct)
    runs, started = list[Array](), time.perf_counter()
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() - started < _SECONDS):
        arrays, sizes = variant.spare_arguments(inputs)
        runs.append(executable.timed(arrays, sizes))
    tallies, calls = np.median(runs, 0).astype(int).tolist(), defaultdict(list)
    for position, kernel in listing.lowered.calls.items():
        calls[kernel].append(position)
    kernels, rows_in_part = [], dict[Kernel, int]()
    for split in (kernel for plan in listing.plan.with_nested() for kernel in plan.kernels):
        if split.rows is not None:  # the symbol of its parts is the last
            rows = evaluate(split.rows.total, sizes) // split.parts
            rows_in_part |= dict.fromkeys([split, *split.plans[0].kernels], rows)
    for kernel, positions in calls.items():
        # There are several where the parts of a scan run side by side. The first stands for all.
        nanoseconds, count = tallies[positions[0] : positions[0] + 2]
        if count:
            description = listing.describe(kernel) + ("  (inlined)" if kernel.inlined else "")
            with lock, at_stage(variant.symbols, Stage.PLANNING):
                work = at_sizes((_flops(kernel), _bytes(kernel)), (*sizes, rows_in_part.get(kernel, 0)))
            flops, nbytes = (count * len(positions) * x for x in work)
            kernels.append(KernelTime(description, count, nanoseconds / 1e9, flops, nbytes))
    kernels.sort(key=lambda kernel: -kernel.seconds)
    return Profile(kernels, peak_flops(backend.target, backend.threads), _peak_bytes(backend.threads))


def _flops(kernel: Kernel) -> int:
    if isinstance(scan := kernel.nodes[0].settings, Scan):
        return scan.length * sum(map(_flops, kernel.plans[0].kernels))
    if product := kernel.node_of(Kind.CONTRACT):
        return 2 * multiply_adds(product)
    if isinstance(attending := kernel.nodes[0].settings, Attending):
        query, key, value = (x.type for x in kernel.nodes[0].inputs[:3])
        depth, width, scores = query.shape[-1], value.shape[-1], math.prod(query.shape[:-1]) * key.shape[-2]
        each = 3 * depth + 2 * width if isinstance(attending, AttendingBackward) else depth + width
        return scores * each * (1 if attending.causal else 2)
    if sparse := kernel.node_of(Kind.SPARSE):
        return 2 * len(sparse.outputs) * sparse.inputs[3].type.size * sparse.inputs[1].type.shape[1]
    return 0


def _bytes(kernel: Kernel) -> int:
    def touched(access: Access) -> int:
        distinct = math.prod(
            n for n, stride in zip(access.layout.shape, access.layout.strides, strict=True) if stride != 0
        )
        return (
            minimum(minimum(distinct, most) * access.dtype.itemsize, access.buffer.nbytes)
            if access.buffer
            else 0
        )

    # A lookup reaches only some of its table.
    picks = any(node.primitive.name == "take" or node.primitive.kind is Kind.SCATTER for node in kernel.nodes)
    most = math.prod(kernel.domain) if picks else 2**63
    return sum(map(touched, (*kernel.reads.values(), *kernel.writes.values())))


@functools.cache
def _peak_bytes(threads: int) -> float:
    data, total, seconds = np.ones(_STREAMED_BYTES // 4, float32), jit(lambda x: x.sum()), []
    for _ in range(5):
        started = time.perf_counter()
        total(data)
        seconds.append(time.perf_counter() - started)
    return _STREAMED_BYTES / min(seconds)
