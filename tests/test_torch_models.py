"""Unchanged models of `transformers` give PyTorch's results and gradients through both entries."""

import copy
import warnings

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom.aten import FallbackWarning
from harness import slow

NAMES = (
    "bert",
    "deberta",
    "gpt2",
    "llama",
    "bloom",
    "t5",
    "bart",
    "vit",
    "resnet",
    "convnext",
    "whisper",
    "wav2vec2",
)
SIZES = (2, 9), (3, 12), (2, 7)  # of the batch, and the length


@pytest.fixture
def families():
    """Imported here, as that takes seconds. All warnings but Gradloom's are PyTorch's own affair."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", FallbackWarning)
        from benchmarks import families

        torch.manual_seed(0)
        torch._dynamo.reset()
        yield families


def assert_agrees(model, expected, candidates):
    """Each candidate is logits, and gradients by name."""
    wanted = {name: x for name, x in model.named_parameters() if x.requires_grad}
    exact = torch.autograd.grad(expected.loss, list(wanted.values()), materialize_grads=True)
    largest = max(x.abs().max() for x in exact)
    for logits, gradients in candidates:
        assert (torch.from_dlpack(logits) - expected.logits).abs().max() <= 1e-4 * expected.logits.abs().max()
        for name, gradient in zip(wanted, exact, strict=True):
            error = (torch.from_dlpack(gradients[name]) - gradient).abs().max()
            assert error <= 1e-3 * gradient.abs().max() + 1e-5 * largest, name


@pytest.mark.parametrize("name", slow(*NAMES))
def test_a_family(name, families):
    assert tuple(families.FAMILIES) == NAMES
    family = families.FAMILIES[name]
    model = families.without_dropout(family.build(families.TINY))
    batches = [family.inputs(model, min(batch, family.batch), length) for batch, length in SIZES]
    twin, converted = copy.deepcopy(model), gl.from_torch(copy.deepcopy(model))
    compiled = torch.compile(twin, backend="gradloom")

    def loss(model, batch):
        found = model(**batch)
        return found.loss, found

    differentiate = gl.jit(gl.grad(loss, has_aux=True))
    for batch in batches:
        expected, found = model(**batch), compiled(**batch)
        twin.zero_grad(set_to_none=False)
        found.loss.backward()
        gradients = {
            key: torch.zeros_like(x) if x.grad is None else x.grad for key, x in twin.named_parameters()
        }
        by_jit, converted_found = differentiate(converted, {key: x.numpy() for key, x in batch.items()})
        assert type(converted_found) is type(expected)
        assert_agrees(model, expected, [(found.logits.detach(), gradients), (converted_found.logits, by_jit)])


@pytest.mark.slow
def test_generating_in_bfloat16(families):
    model = families.FAMILIES["llama"].build(families.TINY).to(torch.bfloat16).eval()
    options = {
        "min_new_tokens": 6,
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompt = torch.tensor([[5, 6, 7]])
    eager = copy.deepcopy(model).float()
    converted = gl.from_torch(model, prompt)
    step = gl.jit(lambda ids, cache: converted(ids, past_key_values=cache))
    by_jit = [step(prompt.numpy(), None)]

    model.forward = torch.compile(model.forward, backend="gradloom")
    found = model.generate(prompt, **options)
    for token in found.sequences[0, 3:-1].tolist():
        by_jit.append(step(np.array([[token]]), by_jit[-1].past_key_values))
    expected = eager(found.sequences[:, :-1]).logits[0, 2:].detach()
    for logits in (torch.cat(found.logits), torch.cat([torch.from_dlpack(x.logits[:, -1]) for x in by_jit])):
        assert (logits - expected).abs().max() < 0.02 * expected.abs().max()
    assert step.compilations == 3
