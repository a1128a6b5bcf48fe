"""Whatever happens to the kernel cache costs a recompile and nothing else."""

import dataclasses
import gc
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradloom as gl
from gradloom.backends import driver, store
from gradloom.backends.cache import DiskCache
from gradloom.backends.cpu import CpuBackend, linker
from gradloom.backends.cpu.target import host_target
from harness import run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    gl.jit(gl.negative)(gl.ones(1))  # loads the runtime, which stays
    monkeypatch.setenv("GRADLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    """Runs one kernel as a new process would, checks its result, and says how often LLVM was needed."""
    sources, real = [], linker.compile_object
    monkeypatch.setattr(
        linker, "compile_object", lambda source, target: sources.append(source) or real(source, target)
    )

    def run():
        sources.clear()
        driver.routines.clear()
        assert gl.jit(lambda x: x * 3 + 1)(gl.arange(3)).tolist() == [1, 4, 7]
        return len(sources)

    return run


def test_a_later_process_compiles_nothing(directory, compiles):
    assert (compiles(), compiles()) == (1, 0)


def test_repeated_layers_share_their_code(directory):
    def layers(x, weight):
        for _ in range(6):
            x = gl.tanh(x @ weight + 0.125)
        return x

    gl.jit(layers)(gl.ones((5, 9)), gl.ones((9, 9)))
    assert len(list(directory.iterdir())) == 1


def test_code_is_unloaded_with_the_last_function_that_uses_it():
    gl.jit(gl.negative)(gl.ones(1))
    gc.collect()
    before = len(driver.routines)
    function = gl.jit(lambda x: x * 0.987654)
    function(gl.ones(3))
    assert len(driver.routines) == before + 1
    del function
    gc.collect()
    assert len(driver.routines) == before


def test_a_damaged_entry_is_replaced(directory, compiles, rng):
    compiles()
    (entry,) = directory.iterdir()
    sound = entry.read_bytes()
    flips = [sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :] for i in rng.integers(len(sound), size=8)]
    for damaged in (b"", sound[:20], sound[:-1], sound + b"\0", *flips):
        entry.write_bytes(damaged)
        assert (compiles(), compiles()) == (1, 0)


def test_an_entry_that_does_not_link_is_replaced(directory, compiles):
    compiles()
    key = next(directory.iterdir()).stem
    store.write_code(key, store.read_code(key)._replace(binary=b"checksummed, but no object"))
    assert (compiles(), compiles()) == (1, 0)
    DiskCache(directory).put(key, b"checksummed, but no entry")
    assert (compiles(), compiles()) == (1, 0)


def test_an_entry_under_another_key_is_not_used(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("a", b"code")
    (tmp_path / "a.kernel").rename(tmp_path / "b.kernel")
    assert cache.get("b") is None


@posix_only
@pytest.mark.parametrize(
    "obstacle", [os.mkdir, getattr(os, "mkfifo", None), lambda path: os.symlink(path, path)]
)
def test_something_else_under_an_entrys_name_does_no_harm(obstacle, directory, compiles):
    compiles()
    (entry,) = directory.iterdir()
    entry.unlink()
    obstacle(entry)
    assert compiles() == 1
    assert list(directory.iterdir()) == [entry]


def test_a_cache_that_cannot_be_made_is_done_without(directory, compiles):
    directory.parent.write_text("a file")
    assert (compiles(), compiles()) == (1, 1)


def test_a_full_disk_leaves_nothing_behind(directory, compiles, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert (compiles(), list(directory.iterdir())) == (1, [])


def test_processes_can_fill_it_at_the_same_time(directory):
    script = "import gradloom as gl; print([gl.jit(gl.sum)(gl.ones(n)).item() for n in range(2, 12)])"
    with ThreadPoolExecutor(3) as pool:
        outputs = set(pool.map(run_python, [script] * 3))
    assert outputs == {f"{[float(n) for n in range(2, 12)]}\n"}
    assert all(DiskCache(directory).get(entry.stem) for entry in directory.iterdir())


@posix_only
def test_it_is_private_and_trusts_nothing_that_others_could_write(directory, compiles, monkeypatch):
    compiles()
    (entry,) = directory.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert (compiles(), compiles()) == (1, 0)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert (compiles(), compiles()) == (1, 1)


def test_it_stays_within_its_limit_and_keeps_what_is_used(tmp_path):
    cache, bystander = DiskCache(tmp_path, limit_bytes=20_000), tmp_path / "notes.txt"
    bystander.write_text("")
    for number in range(100):
        cache.put(str(number), bytes(1000))
        os.utime(tmp_path / f"{number}.kernel", (number, number))
        assert cache.get("0") == bytes(1000)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 20_000
    assert (cache.get("1"), cache.get("99"), bystander.exists()) == (None, bytes(1000), True)


def test_the_key_depends_on_processor_and_versions(monkeypatch):
    host = host_target()
    others = [dataclasses.replace(host, **{field: "other"}) for field in ("triple", "cpu", "features")]
    backends = [CpuBackend(host, 2), CpuBackend(host, 3), *(CpuBackend(target, 2) for target in others)]
    keys = [store.key(backend.identity, "code") for backend in backends]
    monkeypatch.setattr(store, "_compiler", store._compiler.__wrapped__)
    for version in ("gradloom.backends.store.__version__", "llvmlite.__version__", "numpy.__version__"):
        monkeypatch.setattr(version, "99")
        keys.append(store.key(backends[0].identity, "code"))
    assert len(set(keys)) == 8


def test_a_tilde_in_the_caches_folder_is_the_home(monkeypatch, tmp_path):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.setenv("GRADLOOM_CACHE_DIR", "~/own")
    gl.jit(lambda x: x * 31.25 - 17.5)(gl.ones(3))
    assert list(tmp_path.glob("own/kernels/*.kernel"))
