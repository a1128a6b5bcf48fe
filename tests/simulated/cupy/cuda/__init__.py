"""Devices and launches. A launch runs the kernel's own LLVM IR on the host, once for each thread."""

import ctypes
import re
from types import SimpleNamespace

from cupy.cuda import cublas, memory, streams
from cupy.cuda.streams import Stream
from gradloom.backends.cpu import linker
from gradloom.backends.cpu.target import host_target
from gradloom.backends.cuda import ptx

__all__ = ["Stream", "cublas"]

sources = set()  # the LLVM IR of all that has been loaded
_translate, _MARK = ptx.translate, b"\n// LLVM IR: "


def _with_source(source, architecture):
    """As a comment, so that it comes back with PTX from the disk cache."""
    return _translate(source, architecture) + _MARK + source.encode().hex().encode() + b"\n"


ptx.translate = _with_source


class Device:
    id, compute_capability = 0, "90"


runtime = SimpleNamespace(
    getDeviceCount=lambda: 1, runtimeGetVersion=lambda: 13_000, CUDARuntimeError=RuntimeError
)


def get_cublas_handle():
    return 1


def UnownedMemory(ptr, size, owner, device_id):
    return SimpleNamespace(ptr=ptr)


def MemoryPointer(mem, offset):
    return SimpleNamespace(ptr=mem.ptr + offset)


# Threads run last to first, so that a kernel which counts on the usual order fails.
_GRID = """
define void @grid_{name}(i32 %blocks, i32 %threads, {parameters}) {{
entry:
  %all = mul i32 %blocks, %threads
  br label %next
next:
  %left = phi i32 [%all, %entry], [%number, %next]
  %number = sub i32 %left, 1
  %block = udiv i32 %number, %threads
  %thread = urem i32 %number, %threads
  call void @{name}(i32 %block, i32 %thread, {parameters})
  %more = icmp ne i32 %number, 0
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""
_KERNEL = re.compile(r"define ptx_kernel void @(\w+)\((.*?)\)")


class Module:
    def load(self, cubin):
        source = bytes.fromhex(cubin.partition(_MARK)[2].decode()).decode()
        sources.add(source)
        self._parameters = dict(_KERNEL.findall(source))
        source = _KERNEL.sub(r"define internal void @\1(i32 %ctaid, i32 %tid, \2)", source)
        source = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"add i32 %\1, 0", source)
        source = re.sub(r"declare i32 @llvm.nvvm.*", "", source).replace("@__nv_", "@")
        source += "".join(_GRID.format(name=name, parameters=own) for name, own in self._parameters.items())
        self._library = linker.load(source, host_target(), [f"grid_{name}" for name in self._parameters])

    def get_function(self, name):
        pointers, count = (self._parameters[name].count(text) for text in ("ptr", "%"))
        address = self._library.addresses[list(self._parameters).index(name)]
        run = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, *[ctypes.c_int64] * count)(address)

        def launch(grid, block, args, keep_loaded=self):
            assert len(args) == count and all(type(x) is int for x in args)
            assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
            for pointer in args[2:pointers]:
                memory.check(pointer, pointer)
            run(*grid, *block, *args)

        return streams.capturable(launch)
