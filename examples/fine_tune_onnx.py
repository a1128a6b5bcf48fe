"""Fine-tunes the last block of a sentence encoder from an ONNX file, and exports it with a new head.

It needs the `onnx` extra, huggingface_hub and, for the last check, onnxruntime.
"""

import functools
import itertools
import json
import re
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import gradloom as gl
from gradloom import nn, optim

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
THINGS = ["film", "meal", "hotel", "book", "concert", "lecture", "journey", "service"]
OPENINGS = ["", "I think ", "My friends and I agree that ", "We waited a long time for it, and "]
GOOD, BAD = ["good", "wonderful", "pleasant", "excellent"], ["bad", "awful", "boring", "terrible"]


class Classifier(nn.Module):
    def __init__(self):
        self.encoder = gl.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        self.head = nn.Linear(384, 2)
        # Parameters come in the order of their use, and many have no telling name, so cut at one that has.
        weights = self.encoder.parameters()
        for name in list(weights)[: list(weights).index("encoder.layer.4.output.LayerNorm.bias") + 1]:
            weights[name].requires_grad_(False)

    def forward(self, tokens, mask):
        states = self.encoder(tokens, mask, gl.zeros_like(tokens))
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True))


@functools.cache
def vocabulary():
    return json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_text("utf-8"))["model"][
        "vocab"
    ]


def encode(texts):
    """Padded to the longest. The vocabulary holds all these words whole, so they need no real tokenizer."""
    words = [["[CLS]", *re.findall(r"\w+|[.,]", text.lower()), "[SEP]"] for text in texts]
    rows = [[vocabulary()[word] for word in row] for row in words]
    tokens = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return tokens, (tokens > 0).astype(np.int64)


def reviews(things):
    """Made-up sentences whose verdict turns on a "not". Each batch is encoded as it is read."""
    cases = list(itertools.product(things, ["", "not ", "not at all "], GOOD + BAD))
    openings = np.random.default_rng(0).choice(OPENINGS, len(cases), p=[0.7, 0.2, 0.05, 0.05])
    texts = np.array(
        [
            f"{first}the {thing} was {no}{word}."
            for first, (thing, no, word) in zip(openings, cases, strict=True)
        ]
    )
    verdicts = np.array([int((word in GOOD) != bool(no)) for _, no, word in cases])
    return gl.data.Rows(len(texts), lambda rows: encode(texts[rows])), verdicts


def main():
    import onnxruntime

    gl.seed(0)
    model, training, held_out = Classifier(), reviews(THINGS[:6]), reviews(THINGS[6:])
    optimizer = optim.AdamW(model, lr=5e-4)
    gl.fit(
        model,
        nn.cross_entropy,
        optimizer,
        training,
        epochs=6,
        batch_size=16,
        validation=held_out,
        metrics=[gl.accuracy],
    )

    inputs = encode(["The soup was not good.", "The long and winding road home was not at all boring."])
    with tempfile.TemporaryDirectory() as folder:
        path, axes = Path(folder) / "tuned.onnx", {0: "batch", 1: "length"}
        gl.onnx.save(gl.trace(model, *training[0][:4]), path, dynamic_axes={"tokens": axes, "mask": axes})
        (logits,) = onnxruntime.InferenceSession(path).run(None, {"tokens": inputs[0], "mask": inputs[1]})
    print(
        f"ONNX Runtime says {logits.argmax(1)}, and differs by "
        f"{float(abs(model(*inputs) - logits).max()):.1e}"
    )


if __name__ == "__main__":
    main()
