"""From a graph to an executable. It does only the work that no earlier graph or process has done."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gradloom.backends import llvm, store
from gradloom.backends.body import KernelBody
from gradloom.backends.interface import Backend, Callee, Code, Executable, Routine
from gradloom.compiler import Kernel, Lowered, Program, lower, make_plan
from gradloom.compiler.fingerprints import graph_fingerprint, kernel_fingerprint
from gradloom.core.memory import paused_collection
from gradloom.ir import IRGraph, Kind, Layout, cgroups
from gradloom.ir.formulas import Formula, formula
from gradloom.ir.substitution import with_sizes
from gradloom.ir.symbols import Stage, Symbols, at_stage

Item = TypeVar("Item")

_MOST_THREADS = 8  # text is generated under the GIL, so more would only wait

routines: weakref.WeakValueDictionary[str, Routine] = weakref.WeakValueDictionary()


def compile_graph(
    graph: IRGraph,
    layouts: Sequence[Layout],
    overwrites: Mapping[int, int],
    backend: Backend,
    symbols: Symbols | None = None,
) -> Executable:
    """`layouts` are the inputs', and `overwrites` maps an output's position to the input that it replaces.

    The passes may add guards to the `symbols` of the graph's sizes.
    """
    with llvm.lock, paused_collection():
        return backend.link(*_program_for(graph, layouts, overwrites, backend, symbols))


def _program_for(
    graph: IRGraph,
    layouts: Sequence[Layout],
    overwrites: Mapping[int, int],
    backend: Backend,
    symbols: Symbols | None,
) -> tuple[Program, Sequence[Callee]]:
    fingerprint = graph_fingerprint(graph, layouts, overwrites, symbols.equalities if symbols else "")
    if fingerprint is not None and (stored := store.read_program(fingerprint, backend.identity)):
        program, keys, guards = stored
        found = [routine for key in keys if (routine := _known(key, backend))]
        if len(found) == len(keys) and (symbols is None or symbols.adopt(guards)):
            return program, found
    plan = make_plan(graph, layouts, overwrites, backend.options)
    lowered = lower(plan, arrays=len(graph.inputs) + len(graph.outputs) - len(overwrites))
    callees = callees_of(lowered, backend, symbols)
    keys = [callee.key for callee in callees if isinstance(callee, Routine)]
    if fingerprint is not None and len(keys) == len(callees):
        guards = list(symbols.planned) if symbols else []
        store.write_program(fingerprint, backend.identity, lowered.program, keys, guards)
    return lowered.program, callees


def callees_of(lowered: Lowered, backend: Backend, symbols: Symbols | None = None) -> list[Callee]:
    """Each distinct kernel's routine: from memory, else from disk, else compiled."""
    with llvm.lock, at_stage(symbols, Stage.GENERATING):
        callees: list[Callee] = list(lowered.kernels)
        missing: list[tuple[int, str, Kernel | KernelBody]] = []
        for number, (kernel, structure) in enumerate(zip(lowered.kernels, lowered.structures, strict=True)):
            body = None
            if (fingerprint := kernel_fingerprint(structure)) is None:
                # A user's rules may depend on anything, so only their text tells what they do.
                if (body := backend.generate(kernel)) is None:
                    continue
                fingerprint = repr([body.source, *_needs(body), store.named(body.failures)])
            key = store.key(backend.identity, fingerprint)
            if routine := _known(key, backend):
                callees[number] = routine
            else:
                missing.append((number, key, body or kernel))
        # Products take the longest, so they start first, and the threads end together.
        missing.sort(key=lambda job: lowered.kernels[job[0]].node_of(Kind.CONTRACT) is not None)
        codes = _in_parallel(lambda job: _compile(job[2], backend), missing)
        for (number, key, _), code in zip(missing, codes, strict=True):
            if code is not None:
                callees[number] = _loaded(key, code, backend)
                store.write_code(key, code)
        return callees


def _known(key: str, backend: Backend) -> Routine | None:
    if (routine := routines.get(key)) is not None:
        return routine
    if (code := store.read_code(key)) is None:
        return None
    try:
        return _loaded(key, code, backend)
    except RuntimeError:
        return None


def _loaded(key: str, code: Code, backend: Backend) -> Routine:
    routine = routines[key] = Routine(key, code, backend.load(code))
    return routine


def _needs(body: KernelBody) -> tuple[list[Any], Formula]:
    return with_sizes((body.steps, body.shared_bytes), formula)


def _compile(job: Kernel | KernelBody, backend: Backend) -> Code | None:
    body = backend.generate(job) if isinstance(job, Kernel) else job
    if body is None:
        return None
    return Code(backend.translate(body.source), *_needs(body), body.failures, str(body))


def _in_parallel(function: Callable[[Item], Code | None], items: Sequence[Item]) -> list[Code | None]:
    """Last item first. Unlike `concurrent.futures`, this still works once the main thread has ended."""
    results: list[Code | None] = [None] * len(items)
    waiting, errors = list(enumerate(items)), list[BaseException]()

    def work() -> None:
        try:
            while not errors:
                try:
                    place, item = waiting.pop()
                except IndexError:
                    return
                results[place] = function(item)
        except BaseException as error:
            errors.append(error)

    count = min(len(items), cgroups.available_cores(), _MOST_THREADS)
    threads = [threading.Thread(target=work, name="gradloom-compile") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results
