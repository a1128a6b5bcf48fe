"""Layers and networks that are written once, for any library whose functions have PyTorch's names.

Each gives a function of that library's `F` and of tensors, and the arrays for those tensors.
"""

import math

import numpy as np


def _arrays(*shapes):
    """An input, then weights that keep its variance."""
    rng = np.random.default_rng(0)
    first, *weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return [first, *(w / np.float32(math.sqrt(math.prod(w.shape[1:]))) for w in weights)]


def attention(length):
    """Eight heads of width 64, on 4,096 tokens in all."""
    arrays = np.random.default_rng(0).standard_normal((3, 4096 // length, 8, length, 64), np.float32)
    return lambda F, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), list(arrays)


def softmax():
    return lambda F, x: F.softmax(x, -1), _arrays((4096, 1024))


def layer_norm():
    return lambda F, x, *affine: F.layer_norm(x, (768,), *affine), _arrays((4096, 768), (768,), (768,))


def _batch_norm(F, x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, True)


def batch_norm():
    return _batch_norm, _arrays((32, 64, 56, 56), (64,), (64,))


def cross_entropy():
    labels = np.random.default_rng(0).integers(8192, size=1024)
    return lambda F, x, labels: F.cross_entropy(x, labels), [*_arrays((1024, 8192)), labels]


def _depthwise(F, x, weight, stride=1):
    return F.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, x.shape[1])


def depthwise(size):
    """Its images are channels-last on both sides, as they are within a network."""

    def layer(F, x, weight):
        return _depthwise(F, x.swapaxes(2, 3).swapaxes(1, 2), weight).swapaxes(1, 2).swapaxes(2, 3)

    return layer, _arrays((16, 56, 56, 96), (96, 1, size, size))


def _inverted_shapes(inputs, outputs, size):
    wide = 6 * inputs
    convolutions = (wide, inputs, 1, 1), (wide, 1, size, size), (outputs, wide, 1, 1)
    return [shape for own in convolutions for shape in (own, own[:1], own[:1])]


def mobilenet():
    """Three of MobileNetV2's inverted residual blocks."""

    def blocks(F, x, *weights):
        for start in range(0, len(weights), 9):
            w = weights[start : start + 9]
            y = F.relu6(_batch_norm(F, F.conv2d(x, w[0]), *w[1:3]))
            y = F.relu6(_batch_norm(F, _depthwise(F, y, w[3]), *w[4:6]))
            x = x + _batch_norm(F, F.conv2d(y, w[6]), *w[7:9])
        return x

    return blocks, _arrays((16, 32, 28, 28), *_inverted_shapes(32, 32, 3) * 3)


def convnext():
    """Two of ConvNeXt's blocks."""

    def blocks(F, x, *weights):
        for start in range(0, len(weights), 7):
            w = weights[start : start + 7]
            y = F.layer_norm(_depthwise(F, x, w[0]).swapaxes(1, 2).swapaxes(2, 3), (96,), *w[1:3])
            y = F.linear(F.gelu(F.linear(y, *w[3:5])), *w[5:7])
            x = x + y.swapaxes(2, 3).swapaxes(1, 2)
        return x

    shapes = (96, 1, 7, 7), (96,), (96,), (384, 96), (384,), (96, 384), (96,)
    return blocks, _arrays((8, 96, 56, 56), *shapes * 2)


def _heads(x, width):
    return x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)


def vit():
    """ViT-Tiny's patches and four of its layers, on eight images."""

    def network(F, images, patches, places, *weights):
        x = F.conv2d(images, patches, None, 16).reshape(8, 192, -1).swapaxes(1, 2) + places
        for start in range(0, len(weights), 12):
            w = weights[start : start + 12]
            joint = _heads(F.linear(F.layer_norm(x, (192,), *w[:2]), *w[2:4]), 64)
            y = F.scaled_dot_product_attention(joint[:, :3], joint[:, 3:6], joint[:, 6:])
            x = x + F.linear(y.swapaxes(1, 2).reshape(x.shape), *w[4:6])
            x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (192,), *w[6:8]), *w[8:10])), *w[10:])
        return x.mean(1)

    norm, products = [(192,), (192,)], [(576, 192), (192, 192), (768, 192), (192, 768)]
    linear = [shape for own in products for shape in (own, own[:1])]
    layer = [*norm, *linear[:4], *norm, *linear[4:]]
    return network, _arrays((8, 3, 224, 224), (192, 3, 16, 16), (196, 192), *layer * 4)


def efficientnet():
    """EfficientNet-B0's stem and its blocks from 112×112 down to 14×14, on eight images."""
    stages = [(16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1), (40, 80, 3, 2), (80, 80, 3, 1)]

    def network(F, images, *weights):
        x = F.silu(_batch_norm(F, F.conv2d(images, weights[0], None, 2, 1), *weights[1:3]))
        for place, (inputs, outputs, _, stride) in enumerate(stages):
            w = weights[3 + 11 * place :]
            y = F.silu(_batch_norm(F, F.conv2d(x, w[0]), *w[1:3]))
            y = F.silu(_batch_norm(F, _depthwise(F, y, w[3], stride), *w[4:6]))
            gate = F.sigmoid(F.linear(F.silu(F.linear(y.mean((2, 3)), w[9])), w[10]))
            y = _batch_norm(F, F.conv2d(y * gate[:, :, None, None], w[6]), *w[7:9])
            x = x + y if inputs == outputs else y
        return x.mean((2, 3))

    shapes = [(16, 3, 3, 3), (16,), (16,)]
    for inputs, outputs, size, _ in stages:
        shapes += (
            *_inverted_shapes(inputs, outputs, size),
            (inputs // 4, 6 * inputs),
            (6 * inputs, inputs // 4),
        )
    return network, _arrays((8, 3, 224, 224), *shapes)


def llama():
    """A Llama block of width 512, with rotary positions and two groups of four heads, on 2×1,024 tokens."""

    def block(F, x, first, query, key, value, out, second, gate, up, down, cosines, sines):
        def rotated(y):
            return y * cosines + F.flip(y.reshape(*y.shape[:3], 2, 32), (3,)).reshape(y.shape) * sines

        y = F.rms_norm(x, (512,), first, 1e-5)
        q, k, v = (_heads(F.linear(y, weight), 64) for weight in (query, key, value))
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + F.linear(y.swapaxes(1, 2).reshape(x.shape), out)
        y = F.rms_norm(x, (512,), second, 1e-5)
        return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)

    angles = np.arange(1024)[:, None] * 1e4 ** -np.linspace(0, 1, 32)
    tables = np.hstack([np.cos(angles)] * 2), np.hstack([-np.sin(angles), np.sin(angles)])
    attending = (512,), (512, 512), (128, 512), (128, 512), (512, 512)
    arrays = _arrays((2, 1024, 512), *attending, (512,), (1408, 512), (1408, 512), (512, 1408))
    return block, [*arrays, *(table.astype(np.float32) for table in tables)]


def cotangent_for(shape):
    return np.asarray(np.random.default_rng(1).standard_normal(shape), np.float32)
