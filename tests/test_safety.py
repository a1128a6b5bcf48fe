"""The promise that generated code never takes the process down."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from gradloom.ir import cgroups, types
from gradloom.transforms.jit import variant
from harness import assert_close, run_python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_raises_and_leaves_the_function_usable(index):
    table, indices = gl.arange(5.0), np.zeros(200_000, np.int64)
    function = gl.jit(gl.value_and_grad(lambda table, indices: table[indices].sum()))
    indices[123_457] = index
    with pytest.raises(IndexError, match=f"index {index} is out of range for axis 0, whose size is 5"):
        function(table, indices)
    indices[123_457] = -1
    assert function(table, indices)[0].item() == 4


def test_no_index_fits_an_empty_axis_and_unsigned_ones_do_not_wrap(mode):
    for table, indices in ((gl.zeros(0), np.array([0])), (gl.zeros(3), np.array([2**64 - 1], np.uint64))):
        with pytest.raises(IndexError, match="out of range"):
            mode(gl.take)(table, indices)


def test_a_bad_label_raises(mode):
    with pytest.raises(IndexError, match="expected classes from 0 to 2, got -1"):
        mode(gl.grad(nn.cross_entropy))(gl.zeros((2, 3)), gl.asarray([0, -1]))


def test_integer_division_cannot_trap(mode):
    a, b = gl.asarray([7, -(2**63)]), gl.asarray([0, -1])
    assert [t.tolist() for t in mode(lambda a, b: (a // b, a % b))(a, b)] == [[0, -(2**63)], [0, 0]]


@pytest.mark.parametrize("size", [10**7, 2**40])
def test_sizes_that_cannot_fit_raise_memory_error(size, mode):
    with pytest.raises(MemoryError, match="GiB"):
        mode(lambda x: (gl.broadcast_to(x, (size, 1)) * gl.broadcast_to(x, (size,))).sum())(gl.ones(()))


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def read_only(array):
    array.flags.writeable = False
    return array


WRITABLE_LAYOUTS = {
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda a: np.repeat(a, 3, axis=1)[:, ::3],
    "column-major": np.asfortranarray,
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(">f4"),
    "records": field_of_records,
}
LAYOUTS = {**WRITABLE_LAYOUTS, "read-only": read_only, "broadcast": lambda a: np.broadcast_to(a[0], a.shape)}


def test_any_numpy_layout_is_read_correctly(rng, recwarn):
    def work(x):
        x = gl.asarray(x)
        return x @ x.T + x.sum(1) + nn.max_pool2d(x[None], 2).sum() + x.reshape(-1)[3]

    shared = gl.jit(work)
    for make in LAYOUTS.values():
        array = make(rng.normal(size=(11, 19)).astype(np.float32))
        expected = work(np.array(array, np.float32, order="C"))
        for result in (work(array), shared(array), gl.jit(lambda array=array: work(array))()):
            assert_close(result, expected)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_any_numpy_layout_is_written_and_read_afresh(layout):
    array = WRITABLE_LAYOUTS[layout](np.arange(6, dtype=np.float32).reshape(2, 3))
    double, total = gl.jit(lambda x: x.__imul__(2)), gl.jit(lambda: gl.sum(array))
    for _ in range(2):
        double(array)
        assert total().item() == array.sum()
    assert array.tolist() == [[0, 4, 8], [12, 16, 20]]


def test_a_read_only_array_is_never_written():
    double = gl.jit(lambda x: x.__imul__(2))
    double(np.ones(3))
    for function in (double, gl.jit(double.__wrapped__)):
        with pytest.raises(ValueError, match="read-only"):
            function(read_only(np.ones(3)))


def test_empty_tensors_work_everywhere(mode):
    model = gl.models.LeNet()

    def work(empty, images):
        grads = gl.grad(lambda m: m(images).sum())(model)
        empty += 1
        pieces = empty.T @ empty, empty.sum(0), gl.concat([empty, gl.ones((1, 3))]), gl.logsumexp(empty, 0)
        return *pieces, gl.exp(empty), gl.random.normal((0, 2)), empty[[]], grads["conv2.weight"].any()

    results = [t.tolist() for t in mode(work)(gl.zeros((0, 3)), gl.zeros((0, 1, 28, 28)))]
    assert results == [[[0] * 3] * 3, [0] * 3, [[1] * 3], [-np.inf] * 3, [], [], [], False]


def test_one_function_serves_many_threads(rng):
    weight, count = rng.normal(size=(200, 200)), gl.zeros((), gl.int64)
    pure, counting = gl.jit(lambda x: gl.tanh(x @ weight) @ weight), gl.jit(lambda: count.__iadd__(1))
    together = threading.Barrier(4)

    def work(seed):
        x = np.random.default_rng(seed).normal(size=(100, 200))
        expected = np.tanh(x @ weight) @ weight
        together.wait()
        for _ in range(50):
            assert_close(pure(x), expected, 1e-12)
            counting()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (count.item(), pure.compilations) == (200, 1)


def test_a_capture_that_is_rebound_during_compiling_is_not_read_with_the_old_shape(monkeypatch):
    captured, real = gl.ones(100_000), variant.compile_graph

    def rebind_then_compile(*arguments):
        nonlocal captured
        captured = gl.ones(3)
        return real(*arguments)

    monkeypatch.setattr(variant, "compile_graph", rebind_then_compile)
    total = gl.jit(lambda: captured.sum())
    assert [total().item(), total().item()] == [100_000, 3]


def test_a_step_is_one_native_call_without_python():
    script = """
        import sys
        import numpy as np
        import gradloom as gl
        from gradloom import nn

        model = gl.models.LeNet()
        optimizer = model.optimizer()
        step = gl.jit(lambda x, y: optimizer.step(gl.grad(lambda m: nn.cross_entropy(m(x), y))(model)))
        batch = np.zeros((2, 1, 28, 28), np.float32), np.zeros(2, np.int64)
        program = step.prepare(batch, {})[0].executable
        native, events = program._run, []

        def spied(*arguments):
            events.append("native")
            sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code.co_name))
            native(*arguments)
            sys.setprofile(None)

        program._run = spied
        step(*batch)
        print(events, "call-back" in gl.explain(step, *batch))
    """
    assert run_python(script) == "['native'] False\n"


BUSY = """
    import os, signal, sys, threading, time
    import numpy as np
    import gradloom as gl

    gl.set_num_threads(3)
    x, count = np.ones((300, 300), np.float32), gl.zeros(())

    @gl.jit
    def square(x):
        count[...] += 1
        return (gl.asarray(x) @ x).max()

    def for_ever(action):
        def repeat():
            for turn in range(10**6):
                action(turn)
        threading.Thread(target=repeat, daemon=True).start()

    assert square(x) == 300
"""


@needs_fork
def test_a_forked_child_runs_and_compiles_while_the_parent_is_busy():
    script = """
    for_ever(lambda turn: square(x))
    for_ever(lambda turn: gl.jit(lambda x: x + turn)(x))
    for size in range(2, 10):
        time.sleep(0.01)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(square(x) != 300 or gl.jit(gl.sum)(gl.ones(size)) != size))
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(BUSY + script).split() == ["0"] * 8


def test_the_process_exits_cleanly_with_a_call_in_progress():
    assert (
        run_python(BUSY + "\n    for_ever(lambda turn: square(x)); time.sleep(0.05); print('done')")
        == "done\n"
    )


def test_workers_that_fall_asleep_wake_and_miss_no_work():
    script = """
    for turn in range(300):
        time.sleep(turn % 20 / 10_000)
        assert square(x) == 300
    print(count.item())
    """
    assert run_python(BUSY + script) == "301.0\n"


@needs_fork
def test_ctrl_c_ends_a_python_loop_of_compiled_steps():
    script = """
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(10**6):
            square(x)
    except KeyboardInterrupt:
        print(square(x).item())
    """
    assert run_python(BUSY + script) == "300.0\n"


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="threads from 1 to"):
        gl.set_num_threads(0)
    with pytest.raises(ValueError, match="GRADLOOM_CPU: expected one of"):
        gl.backends.cpu.target.host_target("avx9000")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no cgroups")
def test_a_containers_memory_limit_counts(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_bytes", lambda: 2**20)
    monkeypatch.setattr(types, "machine_memory", types.machine_memory.__wrapped__)
    with pytest.raises(MemoryError):
        gl.zeros(2**19)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_loads_where_free_pages_lie_gigabytes_apart():
    """As in a process that maps a large store. A kernel must still reach its constants."""
    script = """
        import mmap
        from ctypes import CDLL, c_size_t, c_void_p
        import gradloom as gl

        libc = CDLL(None)
        libc.mmap.restype = c_void_p

        def reserve(size):
            return libc.mmap(None, c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, c_size_t(0))

        gl.jit(gl.sin)(gl.ones(8))
        start = reserve(120 << 30)
        for _ in range(1 << 18):  # under qemu, addresses only rise
            if reserve(mmap.PAGESIZE) < start:  # no gap is left above it
                break
        for place in range(1, 40):
            libc.munmap(c_void_p(start + place * (3 << 30)), c_size_t(mmap.PAGESIZE))
        print(*(round(gl.jit(gl.exp)(gl.ones(size)).mean().item(), 3) for size in range(9, 14)))
    """
    assert run_python(script).split() == ["2.718"] * 5


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, (3, 4096)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        ("0::/jobs/7", {"jobs/cpu.max": "100000 100000", "jobs/7/cpu.max": "400000 100000"}, (1, None)),
        (
            "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "8192"},
            (2, 8192),
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (None, None)),
    ],
)
def test_the_limits_of_a_cgroup_and_of_those_above_it_are_found(
    membership, files, limits, tmp_path, monkeypatch
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    assert (cgroups.cores(), cgroups.memory_bytes()) == limits


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_the_default_thread_count_follows_the_affinity():
    script = "import os, gradloom as gl; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(script + "; print(gl.get_num_threads())", GRADLOOM_NUM_THREADS="") == "1\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("delay", ["0.002", "0.02"])
def test_a_forked_child_can_compile_though_the_first_compilation_was_under_way(delay):
    script = """
        import os, signal, sys, threading, time
        import gradloom as gl

        x = gl.ones(70)
        threading.Thread(target=gl.jit(gl.sum), args=(x,)).start()
        time.sleep(float(sys.argv[1]))
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(gl.jit(gl.sum)(x)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script, delay) == "70\n"
