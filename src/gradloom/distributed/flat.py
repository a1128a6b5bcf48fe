"""A model's gradients in one flat buffer, which compiled code writes and reads where it lies."""

import zlib
from typing import Any

import numpy as np

from gradloom.core.module import Module
from gradloom.core.placement import gpu_of
from gradloom.core.tensor import Tensor
from gradloom.distributed.replicas import record_gradient_keys
from gradloom.ir import Array, DType, Type
from gradloom.ir.types import real_dtype
from gradloom.ops.row_gradients import RowGradient
from gradloom.training.learner import Learner
from gradloom.transforms.jit import jit

_ALIGNMENT = 64  # bytes, so that no vector straddles two cache lines


def parameter_types(model: Module) -> dict[str, Type]:
    return {name: parameter.type for name, parameter in model.parameters().items()}


def _aligned_zeros(size: int, dtype: DType) -> Array:
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype)


def _laid_out(types: dict[str, Type]) -> tuple[list[Array], dict[str, Array]]:
    """A buffer for each precision, and each parameter's view of one."""
    sizes: dict[DType, int] = {}
    places = {}
    for name, (shape, dtype) in types.items():
        size = int(np.prod(shape)) * dtype.itemsize
        start = sizes.get(real_dtype(dtype), 0)
        places[name] = slice(start, start + size)
        sizes[real_dtype(dtype)] = start + size + -size % _ALIGNMENT
    buffers = {dtype: _aligned_zeros(size, dtype) for dtype, size in sizes.items()}
    views = {
        name: buffers[real_dtype(dtype)].view(np.uint8)[places[name]].view(dtype).reshape(shape)
        for name, (shape, dtype) in types.items()
    }
    return list(buffers.values()), views


def _dense(name: str, gradient: Tensor | RowGradient) -> Tensor:
    if isinstance(gradient, RowGradient):
        raise TypeError(
            f"AllReduce adds whole gradients, but that of {name!r} is sparse; "
            "use an embedding with sparse=False, or a ParameterServer, to which only its rows are pushed"
        )
    return gradient


class FlatGradients:
    """It serves while the model's trainable parameters keep their `types`. It is in the host's memory."""

    def __init__(self, learner: Learner) -> None:
        record_gradient_keys(learner.model)  # a rank may have to step before it has had any rows
        self.types = parameter_types(learner.model)
        self.signature = zlib.crc32(repr(self.types).encode())
        self.buffers, arrays = _laid_out(self.types)
        self._views = views = {name: Tensor.of_array(array) for name, array in arrays.items()}
        self._learner, self._gpu = learner, gpu_of(learner.model)
        differentiate, optimizer = learner.differentiate, learner.optimizer

        def write_gradients(batch: Any) -> Any:
            scores, found = differentiate(batch)
            for name, view in views.items():
                view[...] = _dense(name, found[name])
            return scores

        def update(found: dict[str, Tensor], factor: float) -> None:
            optimizer.step({name: gradient * factor for name, gradient in found.items()})

        self._write_gradients, self._update = learner.usual["training"].compiled(write_gradients), jit(update)

    def compute(self, batch: Any) -> Any:
        """Fill the buffers, and give the batch's scores."""
        if self._gpu is None:
            return self._write_gradients(batch)
        scores, found = self._learner.gradients(batch)
        for name, view in self._views.items():
            view[...] = np.asarray(_dense(name, found[name]))
        return scores

    def scale(self, factor: float) -> None:
        """With zero, whatever they held is gone, even NaN."""
        for buffer in self.buffers:
            if factor == 0:
                buffer.fill(0)
            elif factor != 1:
                buffer *= factor

    def apply(self, factor: float) -> None:
        """Take the optimiser's step on the gradients times `factor`."""
        found = self._views
        if self._gpu is not None:
            found = {name: view.to_device(self._gpu) for name, view in found.items()}
        self._update(found, factor)
