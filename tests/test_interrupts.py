"""Ctrl-C at any moment either raises or changes nothing. It never kills the process or spoils a result."""

import pytest

from harness import run_python, slow

SCRIPT = """
    import _thread, signal, sys, threading, time
    import numpy as np
    import gradloom as gl

    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng = np.random.default_rng(0)

    def looped(body, trips):
        test, trip = lambda s: s[0] < trips, lambda s: (s[0] + 1, body(s[1]))
        return lambda x: gl.while_loop(test, trip, (0, x))[1].sum()

    def sorting(x):
        return gl.sin(gl.sort(x)[::-1] * 3)

    function, size = {
        "tape": (gl.grad(looped(gl.sin, 500)), 20_000),  # too long to keep, so it grows at every call
        "inlined tape": (gl.grad(looped(gl.sin, 300_000)), 2),
        "call-back": (looped(sorting, 100), 2_000),
        "tape and call-back": (gl.grad(looped(sorting, 60)), 2_000),
        "compiling": (gl.grad(looped(sorting, 3)), 2_000),
    }[sys.argv[1]]
    x, compiled = gl.asarray(rng.uniform(0.1, 1, size)), gl.jit(function)

    def call(trial):
        if sys.argv[1] != "compiling":
            return np.array(compiled(x))
        return np.array(gl.jit(lambda x: function(x) + 0 * gl.tanh(x[: trial + 2]).sum())(x))

    expected = call(0)
    started = time.perf_counter()
    call(1)
    seconds, lost = time.perf_counter() - started, 0
    sys.unraisablehook = lambda unraisable: finalizers.append(unraisable.object)
    for trial in range(2, int(sys.argv[2])):
        timer, finalizers = threading.Timer(rng.uniform(0, seconds), _thread.interrupt_main), []
        try:
            timer.start()
            np.testing.assert_array_equal(call(trial), expected)
            timer.join()
            time.sleep(0.01)
            lost += not finalizers  # Python itself drops an interrupt that lands in a finalizer
        except KeyboardInterrupt:
            timer.join()
    np.testing.assert_array_equal(call(0), expected)
    print(lost)
"""
KINDS = ["tape", "inlined tape", "call-back", "tape and call-back", "compiling"]


@pytest.mark.parametrize("trials", [14, *slow(200)])
@pytest.mark.parametrize("kind", KINDS)
def test_interrupts_at_random_moments(kind, trials):
    assert run_python(SCRIPT, kind, str(trials)) == "0\n"
