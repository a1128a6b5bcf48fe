"""Fine-tune a pretrained model of Hugging Face's, from its name to a folder that `transformers` loads.

    python examples/fine_tune_pytorch.py [FOLDER]

It needs the extra `torch`, and `transformers`. The task is made up: to tell praise from blame.
"""

import itertools
import sys

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gradloom as gl

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = "the film", "this book", "our dinner", "the hotel by the station", "her second album", "the service"
WORDS = [
    ("awful", "dull", "a waste of money", "poor", "painfully slow", "disappointing", "terrible"),
    ("superb", "lovely", "worth every penny", "great", "a real delight", "excellent", "wonderful"),
]


def main(folder="tuned"):
    torch.manual_seed(0)
    gl.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    original = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)

    def encoded(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="np"))

    # The last word of each kind is held out.
    cases = [
        (f"{thing} was {word}", label)
        for thing, label in itertools.product(THINGS, (0, 1))
        for word in WORDS[label][:-1]
    ]
    texts, labels = encoded([text for text, _ in cases]), np.array([label for _, label in cases])

    model = gl.from_torch(original, **texts)  # it shares the original's memory

    def objective(model, batch):
        texts, labels = batch
        return model(**texts, labels=labels).loss

    gl.fit(
        model,
        None,
        gl.optim.AdamW(model, 1e-4),
        (texts, labels),
        objective=objective,
        epochs=4,
        batch_size=12,
    )
    original.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    # From here on, Gradloom plays no part.
    loaded = AutoModelForSequenceClassification.from_pretrained(folder)
    for words in WORDS:
        text = f"the concert was {words[-1]}"
        praise = loaded(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[0, 1]
        print(f"{text}: {praise:.0%} praise")


if __name__ == "__main__":
    main(*sys.argv[1:])
