"""One contender's process. It answers each request on its input with one line of JSON."""

import functools
import importlib
import json
import resource
import sys
import time

import numpy as np

from benchmarks.workloads import WORKLOADS

CHECKED_CALLS = 4
WARMING_SECONDS, ROUND_SECONDS = 0.1, 0.6


def sample(results):
    parts = results if isinstance(results, tuple) else (results,)
    return np.concat([np.asarray(part).ravel()[::97] for part in parts]).tolist()


def main(contender, workload):
    module, _, variant = contender.partition(":")
    library = importlib.import_module(f"benchmarks.contenders.{module}")
    function = WORKLOADS[workload].function or workload
    options = {**WORKLOADS[workload].options, **({"variant": variant} if variant else {})}
    build = functools.partial(getattr(library, function), **options)
    timed = functools.cache(build)

    def check():
        """Results of the first calls, which depend on every update before them. Dropout cannot agree."""
        call = build(dropout=0.0) if function == "lenet" else build()
        return [sample(call()) for _ in range(CHECKED_CALLS)]

    def round():
        call, times, warm = timed(), [], time.perf_counter() + WARMING_SECONDS
        while time.perf_counter() < warm:
            call()
        while sum(times) < ROUND_SECONDS:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        return times

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def memory():
        for _ in range(99):
            timed()()
        return peak()

    answers = {
        "check": check,
        "round": round,
        "memory": memory,
        "peak": peak,
        "step": lambda: timed()(),
        "version": lambda: library.VERSION,
    }
    for request in sys.stdin:
        print(json.dumps(answers[request.strip()]()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
