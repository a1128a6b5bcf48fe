"""Exporting views whose strides another library may not take."""

import numpy as np
import pytest

import gradloom as gl
from harness import assert_close

torch = pytest.importorskip("torch")

REVERSED = {
    "flip": lambda xp, x: xp.flip(x),
    "rows": lambda xp, x: x[::-1],
    "every other column": lambda xp, x: x[:, ::-2],
    "transposed": lambda xp, x: x[::-1].T,
    "broadcast": lambda xp, x: xp.broadcast_to(x[::-1], (2, 2, 3)),
}
VALUES = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("view", REVERSED.values(), ids=REVERSED)
def test_a_reversed_view_is_exported_as_a_copy(view):
    ours = view(gl, gl.Tensor(VALUES))
    assert min(np.from_dlpack(ours).strides) >= 0  # or the next lines would end the process
    for convert in (torch.from_dlpack, torch.as_tensor, torch.tensor):
        assert_close(convert(ours), view(np, VALUES), 0)


@pytest.mark.parametrize("view", REVERSED.values(), ids=REVERSED)
def test_a_reversed_view_on_the_gpu_is_exported_as_a_copy(view, cuda):
    import cupy

    lent = cupy.from_dlpack(view(gl, gl.asarray(VALUES, device=cuda)))
    assert min(lent.strides) >= 0
    assert_close(lent.get(), view(np, VALUES), 0)


def test_a_reversed_view_that_must_not_be_copied_is_refused():
    with pytest.raises(BufferError, match=r"reversed view.*copy=False"):
        np.from_dlpack(gl.flip(gl.Tensor(VALUES)), copy=False)


def test_reversing_one_element_or_none_needs_no_copy():
    x = gl.zeros((1, 3))
    torch.from_dlpack(x[::-1], copy=False)[0, 1] = 5
    assert x.tolist() == [[0, 5, 0]]
    assert torch.from_dlpack(x[:0, ::-1], copy=False).shape == (0, 3)
