"""`--augment`: each training image is moved a little, within the compiled step."""

import math

from gradloom import nn, random
from gradloom.core.tensor import Tensor
from gradloom.data import Encoding, Pipeline
from gradloom.ops.elementary import cos, sin
from gradloom.ops.manipulation import stack

_MOST_SHIFT = 0.07  # of a side
_MOST_TURN = math.radians(10)
_MOST_ZOOM = 0.1
FEW_IMAGES = 10_000
_LEAST_STEPS = 1000  # a shorter run has no time to learn the moves


def needs_augmenting(encoding: Encoding, rows: int, steps: int) -> bool:
    """A network learns few pictures by heart. A number to predict, such as a place, may move with them."""
    are_pixels = len(encoding.shape) == 3 and not encoding.mean
    return are_pixels and bool(encoding.classes) and rows < FEW_IMAGES and steps >= _LEAST_STEPS


class AugmentedPipeline(Pipeline):
    """Its state is a plain pipeline's, and so are its results in evaluation mode."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(jittered(inputs) if self.training else inputs)


def jittered(images: Tensor) -> Tensor:
    """Each of (batch, channels, height, width) is shifted, turned and zoomed by draws of its own."""
    right, down, turn, zoom = random.uniform((4, images.shape[0]), -1, 1, images.dtype, device=images.device)
    return moved(images, right * _MOST_SHIFT, down * _MOST_SHIFT, turn * _MOST_TURN, 1 + zoom * _MOST_ZOOM)


def moved(images: Tensor, right: Tensor, down: Tensor, turn: Tensor, zoom: Tensor) -> Tensor:
    """Shift each image by fractions of its sides, then turn it anticlockwise and zoom it about the centre.

    The edges' pixels fill what is uncovered, since the background need not be zero.
    """
    along, across = cos(turn) / zoom, sin(turn) / zoom
    aspect = images.shape[2] / images.shape[3]  # a grid runs from -1 to 1 along either side
    rows = [along, -across * aspect, -2 * right], [across / aspect, along, -2 * down]
    sources = nn.affine_grid(stack([stack(row, 1) for row in rows], 1), images.shape)
    return nn.grid_sample(images, sources, padding_mode="border")
