"""A language model of distilgpt2's shape with a key-value cache, as PyTorch exports it to ONNX."""

import sys
import warnings

import torch
from torch import nn

from benchmarks.workloads import DECODER_HEADS, DECODER_LAYERS, DECODER_VOCABULARY, DECODER_WIDTH


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x, keys, values, hidden):
        query, key, value = (
            part.reshape(x.shape[0], x.shape[1], DECODER_HEADS, -1).transpose(1, 2)
            for part in self.project(self.first(x)).split(DECODER_WIDTH, 2)
        )
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        scores = (query @ keys.transpose(2, 3) / (DECODER_WIDTH // DECODER_HEADS) ** 0.5).masked_fill(
            hidden, -1e9
        )
        x = x + self.mix((scores.softmax(-1) @ values).transpose(1, 2).reshape(x.shape))
        return x + self.feed(self.second(x)), keys, values


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = (nn.Embedding(rows, DECODER_WIDTH) for rows in (DECODER_VOCABULARY, 1024))
        self.blocks = nn.ModuleList(Block(DECODER_WIDTH) for _ in range(DECODER_LAYERS))
        self.norm, self.head = (
            nn.LayerNorm(DECODER_WIDTH),
            nn.Linear(DECODER_WIDTH, DECODER_VOCABULARY, False),
        )

    def forward(self, tokens, *cache):
        past, total = cache[0].shape[2], cache[0].shape[2] + tokens.shape[1]
        places = torch.arange(past, total)
        x, hidden, grown = (
            self.tokens(tokens) + self.places(places),
            torch.arange(total) > places[:, None],
            [],
        )
        for block, keys, values in zip(self.blocks, cache[::2], cache[1::2], strict=True):
            x, *pair = block(x, keys, values, hidden)
            grown += pair
        return self.head(self.norm(x)), *grown


def export(path):
    torch.manual_seed(0)
    names = [f"cache{number}" for number in range(2 * DECODER_LAYERS)]
    cache = [torch.zeros(2, DECODER_HEADS, 5, DECODER_WIDTH // DECODER_HEADS) for _ in names]
    axes = {"tokens": {0: "batch", 1: "length"}, **{name: {0: "batch", 2: "past"} for name in names}}
    warnings.simplefilter("ignore")  # that this exporter, which made most published files, is the older one
    inputs = torch.zeros(2, 3, dtype=torch.int64), *cache
    torch.onnx.export(Decoder().eval(), inputs, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)


if __name__ == "__main__":
    export(sys.argv[1])
