import contextlib
import functools
import itertools
import warnings
from collections import OrderedDict

import numpy as np
import scipy.sparse
import torch
from torch import nn

from benchmarks import layers as shared_layers
from benchmarks.workloads import (
    CONTEXT,
    EMBEDDING_RATE,
    HEADS,
    LAYERS,
    LONGEST_TEXT,
    NEURONS,
    RESNET_BLOCKS,
    RESNET_SETTINGS,
    STATESPACE_STEPS,
    THREADS,
    VOCABULARY,
    WHILE_TOLERANCE,
    WIDTH,
    columns_inputs,
    embedding_inputs,
    gru_cell,
    gru_inputs,
    lenet_inputs,
    lenet_settings,
    lstm_inputs,
    mlp_inputs,
    normal,
    padded,
    random_texts,
    reset_inputs,
    resnet_inputs,
    statespace_inputs,
    topk_inputs,
    transformer_inputs,
    while_inputs,
)

VERSION = torch.__version__
torch.set_num_threads(THREADS)


def _training(model, optimizer, weights, x, labels, compiled=False, narrow=False):
    state = {name: torch.from_numpy(array) for name, array in weights.items()}
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    ys = itertools.cycle(torch.from_numpy(own).to(x.device) for own in labels)
    forward = torch.compile(model) if compiled else model

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if narrow else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(forward(x), next(ys))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def lenet(variant="", dropout=0.5, batch=64, device="cpu"):
    torch.backends.cudnn.allow_tf32 = False  # float32 on both sides
    layers = OrderedDict(
        conv1=nn.Conv2d(1, 32, 5, padding=2),
        stage1=nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        conv2=nn.Conv2d(32, 64, 5, padding=2),
        stage2=nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()),
        fc1=nn.Linear(3136, 512),
        stage3=nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(dropout)),
        fc2=nn.Linear(512, 10),
    )
    layout = torch.channels_last if variant else torch.contiguous_format
    model = nn.Sequential(layers).to(device, memory_format=layout)
    decayed, biases = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": decayed}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.SGD(groups, **lenet_settings(batch), nesterov=True, fused=True)
    weights, images, labels = lenet_inputs(batch)
    x = torch.from_numpy(images).to(device, memory_format=layout)
    return _training(model, optimizer, weights, x, labels, compiled=variant == "compiled")


def mlp(variant="", eager=True):
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(inplace=True), nn.Linear(128, 10))
    weights, inputs, labels = mlp_inputs()
    return _training(
        model,
        torch.optim.Adam(model.parameters(), fused=variant != "unfused"),
        weights,
        torch.tensor(inputs),
        labels,
    )


class _Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        halving = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*halving) if stride > 1 else nn.Identity()

    def forward(self, x):
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).add_(self.downsample(x)).relu_()


def resnet(variant="", narrow=False):
    layers = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    layers["pool"] = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    for name, *sizes in RESNET_BLOCKS:
        layers.setdefault(name.partition(".")[0], nn.Sequential()).append(_Block(*sizes))
    layers.update(mean=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), fc=nn.Linear(512, 1000))
    layout = torch.channels_last if variant else torch.contiguous_format
    model, (weights, images, labels) = nn.Sequential(layers).to(memory_format=layout), resnet_inputs()
    optimizer = torch.optim.SGD(model.parameters(), **RESNET_SETTINGS, fused=True)
    x = torch.from_numpy(images).to(memory_format=layout)
    return _training(model, optimizer, weights, x, labels, narrow=narrow)


class _LanguageModel(nn.Module):
    def __init__(self, layers, context=CONTEXT, width=WIDTH):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.zeros(context, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, **options) for _ in range(layers)
        )
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(context)

    def forward(self, texts):
        x = self.tokens(texts) + self.places[: texts.shape[1]]
        for layer in self.layers:
            x = layer(x, self.mask[: x.shape[1], : x.shape[1]], is_causal=True)
        return self.head(x).reshape(-1, VOCABULARY)


def transformer(variant="", layers=LAYERS, optimizer="Adam", width=WIDTH, narrow=False):
    model = _LanguageModel(layers, width=width)
    weights, texts, labels = transformer_inputs(layers, width=width)
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), 1e-4, fused=True)
    return _training(model, optimizer, weights, torch.from_numpy(texts), labels, bool(variant), narrow)


def lengths():
    model, weights = _LanguageModel(3, LONGEST_TEXT), transformer_inputs(3, LONGEST_TEXT)[0]
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, strict=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(texts, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.from_numpy(texts)), torch.from_numpy(labels).ravel())
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: [step(*batch) for batch in random_texts()][-1]


def gru():
    weights, xs, cotangent = gru_inputs()
    weights, xs, cotangent = (
        [torch.tensor(w, requires_grad=True) for w in weights],
        torch.tensor(xs),
        torch.tensor(cotangent),
    )

    def gradients():
        states = [torch.zeros(cotangent.shape[1:])]
        for x in xs:
            states.append(gru_cell(weights, states[-1], x, torch.sigmoid, torch.tanh))
        return torch.autograd.grad(torch.stack(states[1:]), weights, cotangent)

    return gradients


def statespace():
    """The sparse product has a backward pass of its own, on a transpose whose pattern is worked out once."""
    warnings.filterwarnings("ignore", "Sparse")
    (values, columns, pointers), by_neuron, x, y = statespace_inputs()
    flipped = scipy.sparse.csr_array((np.arange(len(values)), columns, pointers)).T.tocsr()
    pointers, columns, order, *transposed = map(
        torch.tensor, (pointers, columns, flipped.data, flipped.indptr, flipped.indices)
    )
    values, *by_neuron = (
        torch.tensor(array, requires_grad=True) for array in (values, *by_neuron[..., None])
    )
    x, y = torch.tensor(x.T.copy()), torch.tensor(y.T.copy())

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, values, state, matrices):
            context.state, context.matrices = state, matrices
            return matrices[0] @ state

        @staticmethod
        def backward(context, cotangent):
            matrix, transpose = context.matrices
            by_value = torch.sparse.sampled_addmm(matrix, cotangent, context.state.T, beta=0).values()
            return by_value, transpose @ cotangent, None

    def gradients():
        parts = (pointers, columns, values.detach()), (*transposed, values.detach()[order])
        matrices = [torch.sparse_csr_tensor(*part, (NEURONS, NEURONS)) for part in parts]
        (bias, a, b, c, d, e), state, softplus = by_neuron, torch.zeros(NEURONS, 64), nn.functional.softplus
        for _ in range(STATESPACE_STEPS):
            z = Product.apply(values, torch.cat([x, state[len(x) :]]), matrices) + bias
            state = softplus(a * (z + b) - c.abs() * z * z) - softplus(d * (z - b)) + e
        return torch.autograd.grad(nn.functional.mse_loss(state[-len(y) :], y), [values, *by_neuron])

    return gradients


def lstm(variant=""):
    (weights, sequences, cotangents), model = lstm_inputs(), nn.LSTM(64, 128)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    x, cotangent = (torch.from_numpy(padded(part)) for part in (sequences, cotangents))
    if variant:
        lengths = [len(sequence) for sequence in sequences]
        x, cotangent = (
            nn.utils.rnn.pack_padded_sequence(t, lengths, enforce_sorted=False) for t in (x, cotangent)
        )
    inputs = (x.data if variant else x).requires_grad_()

    def gradients():
        output = model(x)[0]
        pair = (output.data, cotangent.data) if variant else (output, cotangent)
        return torch.autograd.grad(pair[0], [*model.parameters(), inputs], pair[1])[:-1]

    return gradients


def while_():
    w, u = map(torch.tensor, while_inputs())
    w.requires_grad_()

    def gradient():
        h, change = torch.zeros_like(u), 1.0
        while change >= WHILE_TOLERANCE:
            h, before = torch.lerp(h, torch.addmm(u, h, w).tanh(), 0.1), h
            change = (h.detach() - before.detach()).abs().max().item()
        return torch.autograd.grad(h.sum(), w)

    return gradient


def reset():
    (frames, lengths), starts = reset_inputs(), torch.zeros(100, 10, 1, dtype=torch.bool)
    x, starts[0], starts[lengths[::2], range(10)] = torch.tensor(frames), True, True
    places = starts.reshape(-1).nonzero()[:, 0]

    def delayed():  # faster than where() or masked_fill_()
        y = torch.empty_like(x)
        y[1:] = x[:-1]
        return y.view(-1, 100).index_fill_(0, places, 0.1)

    return delayed


def embedding():
    weight, batches, targets = embedding_inputs()
    table = nn.Embedding.from_pretrained(torch.from_numpy(weight), freeze=False, sparse=True)
    optimizer, targets = torch.optim.SGD(table.parameters(), EMBEDDING_RATE), torch.from_numpy(targets)
    batches = itertools.cycle(map(torch.from_numpy, batches))

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(table(next(batches)), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def topk():
    x, cotangent = map(torch.tensor, topk_inputs())
    x.requires_grad_()

    def both():
        values = x.topk(32).values
        return values.detach(), *torch.autograd.grad(values, x, cotangent)

    return both


def columns():
    a, b, c = map(torch.tensor, columns_inputs())

    def by_columns():
        for j in range(c.shape[1]):
            c[:, j] += a @ b[:, j].contiguous()  # four times as fast as addmv_ on the views
        return c

    return by_columns


def reduce():
    x = torch.tensor(normal(2048, 1024))
    return lambda: x.sum(0)


def matmul(sizes):
    a, b = torch.tensor(normal(*sizes[:2])), torch.tensor(normal(*sizes[1:], seed=1))
    return lambda: a @ b


def gradients(name, variant="", **options):
    def tensor(array):
        is_image = array.ndim == 4 and "channels-last" in variant
        is_image &= name != "depthwise" or array.shape[1:2] == (1,)  # whose images are so already
        return torch.from_numpy(array).to(
            memory_format=torch.channels_last if is_image else torch.preserve_format
        )

    function, arrays = getattr(shared_layers, name)(**options)
    inputs = [tensor(array).requires_grad_(array.dtype.kind == "f") for array in arrays]
    forward = functools.partial(function, _Functions())
    cotangent = tensor(shared_layers.cotangent_for(forward(*inputs).shape))
    forward = torch.compile(forward) if "compiled" in variant else forward

    def both():
        result = forward(*inputs)
        return result.detach(), *torch.autograd.grad(
            result, [x for x in inputs if x.requires_grad], cotangent
        )

    return both


class _Functions:
    def __getattr__(self, name):
        return getattr(nn.functional if hasattr(nn.functional, name) else torch, name)
