"""Generates text with distilgpt2. Its cache of keys and values grows at each token, and nothing recompiles.

It needs huggingface_hub.
"""

import json
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import gradloom as gl
from gradloom import nn

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH = 6, 12, 768
SPACE, NEWLINE = "Ġ", "Ċ"  # as the vocabulary spells them


def logits_and_cache(weights, tokens, cache):
    """For the last of some new tokens. Each layer's keys and values are (heads, tokens so far, features)."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalised(name, x):
        return nn.layer_norm(x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    # These two are run-time sizes. `len` would make them constants.
    past, new = cache[0][0].shape[1], tokens.shape[0]
    places = gl.arange(past, past + new)
    visible = gl.arange(past + new) <= places[:, None]
    x, grown = weights["wte.weight"][tokens] + weights["wpe.weight"][places], []
    for layer, (keys, values) in enumerate(cache):
        name = f"h.{layer}"
        projected = dense(f"{name}.attn.c_attn", normalised(f"{name}.ln_1", x))
        query, key, value = projected.reshape(new, 3, HEADS, -1).transpose(1, 2, 0, 3)
        grown.append((gl.concat([keys, key], axis=1), gl.concat([values, value], axis=1)))
        mixed = nn.scaled_dot_product_attention(query, *grown[-1], attn_mask=visible)
        x = x + dense(f"{name}.attn.c_proj", mixed.swapaxes(0, 1).reshape(new, WIDTH))
        hidden = nn.gelu(dense(f"{name}.mlp.c_fc", normalised(f"{name}.ln_2", x)), "tanh")
        x = x + dense(f"{name}.mlp.c_proj", hidden)
    return weights["wte.weight"] @ normalised("ln_f", x[-1]), grown


def main(prompt="The best thing about a small compiler is", count=40):
    stored = gl.load(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    numbers = json.loads(Path(hf_hub_download(REPOSITORY, "vocab.json")).read_text("utf-8"))
    pieces = {number: piece for piece, number in numbers.items()}

    @gl.jit
    def step(tokens, cache):
        logits, cache = logits_and_cache(weights, tokens, cache)
        best = gl.topk(logits, 10)
        return best.indices[gl.random.categorical((1,), best.values)], cache

    # The prompt has only words that the vocabulary holds whole, so it needs no real tokenizer.
    tokens = np.array([numbers[word] for word in prompt.replace(" ", f" {SPACE}").split()])
    cache, text, seconds = [(gl.zeros((HEADS, 0, WIDTH // HEADS)),) * 2] * LAYERS, prompt, []
    gl.seed(0)
    for _ in range(count):
        started = time.perf_counter()
        tokens, cache = step(tokens, cache)
        text += pieces[tokens.item()].replace(SPACE, " ").replace(NEWLINE, "\n")
        seconds.append(time.perf_counter() - started)
    print(text)
    print(f"{1 / np.median(seconds):.0f} tokens a second, with {step.compilations} compilations")


if __name__ == "__main__":
    main()
