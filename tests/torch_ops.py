"""Running the samples of PyTorch's installed `op_db` through the back end, beside PyTorch itself.

As a script, it tries up to so many samples of every op, and prints the counts: `python tests/torch_ops.py 6`.
"""

import collections
import functools
import itertools
import sys
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gradloom.aten import backend, compiled

NATIVE, IN_PYTORCH = "native", "partly or wholly in PyTorch"
INCOMPARABLE = "native, but random, uninitialised or with another gradient"

# Only the types of their results can agree.
_ARBITRARY = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "pca_lowrank", "svd_lowrank"),
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *(f"nn.functional.{name}" for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu")),
    *(f"nn.functional.{name}" for name in ("feature_alpha_dropout", "multi_head_attention_forward")),
    *("nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d"),
}
_ANY_SIGNS = "linalg.eigh", "linalg.svd", "svd"
# PyTorch's gradients are not these functions' own: it gives none through a norm's statistics, gives one to an
# unread triangle and to overwritten values, and has CTC's hold only after a log_softmax.
_OTHER_GRADIENTS = {
    "native_layer_norm",
    "native_group_norm",
    "cholesky_solve",
    "nn.functional.ctc_loss",
    *(f"nn.functional.max_unpool{rank}d" for rank in (1, 2, 3)),
}


@functools.cache
def all_ops():
    with torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if _dtype(op)]


def _dtype(op):
    return next((x for x in (torch.float32, torch.int64) if op.supports_dtype(x, "cpu")), None)


def _bound(op, leaves, structure):
    function = op.op

    def call(*tensors):
        remaining = iter(tensors)
        given = [next(remaining) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = tree_unflatten(given, structure)
        return [x for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    return call


def samples(op, most):
    """Each as a function and its tensors. They are spread over the op's, with the trivial ones last."""
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and _dtype(op) in op.supported_backward_dtypes("cpu")
    found = list(itertools.islice(op.sample_inputs("cpu", _dtype(op), requires_grad=has_gradient), 100))
    found.sort(key=lambda sample: 1 < getattr(sample.input, "numel", int)() < 10_000)
    for sample in found[:: -max(len(found) // most, 1)][:most]:
        leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        yield _bound(op, leaves, structure), [x for x in leaves if isinstance(x, torch.Tensor)]


def _outcome(op, function, tensors, places=None):
    """The results, the inputs afterwards, and the gradients of a weighted sum of the results at `places`."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = function(*tensors)
    if op.name in _ANY_SIGNS:
        results = [x.abs() for x in results]
    wanted, generator = [x for x in tensors if x.requires_grad], torch.Generator().manual_seed(0)
    gradients = list(map(torch.zeros_like, wanted))
    for place, x in enumerate(results):
        seed = torch.randn(x.shape, generator=generator).to(x.dtype)
        if x.requires_grad and wanted and (places is None or place in places):
            for total, part in zip(
                gradients, torch.autograd.grad(x, wanted, seed, True, allow_unused=True), strict=True
            ):
                total += 0 if part is None else part
    return results, tensors, gradients


def _check(op, function, tensors):
    """Where it ran, or None if PyTorch itself cannot run the sample here."""
    try:
        expected = _outcome(op, function, tensors)
    except (RuntimeError, AssertionError):
        return None
    graphs, breaks = [], torch._dynamo.utils.counters["graph_break"]
    torch._dynamo.reset()
    compiled._warned.clear()
    breaks.clear()
    run = torch.compile(function, backend=lambda *x: graphs.append(x) or backend(*x))
    found = _outcome(op, run, tensors, [place for place, x in enumerate(expected[0]) if x.requires_grad])
    assert [(x.shape, x.dtype) for x in found[0]] == [(x.shape, x.dtype) for x in expected[0]]
    count = 0 if op.name in _ARBITRARY else 2 if op.name in _OTHER_GRADIENTS else 3
    for x, y in zip(tree_leaves(found[:count]), tree_leaves(expected[:count]), strict=True):
        sizes = (
            y.to_dense().abs().nan_to_num(posinf=0) if y.is_floating_point() and y.numel() else torch.ones(1)
        )
        torch.testing.assert_close(x, y, rtol=1e-3, atol=1e-4 + 1e-5 * sizes.max().item(), equal_nan=True)
    return NATIVE if graphs and not compiled._warned and not breaks else IN_PYTORCH


def survey(most, names=()):
    """The ops' names by where their samples ran, and the errors of those that disagree."""
    found, errors = collections.defaultdict(list), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in all_ops():
            if names and op.full_name not in names:
                continue
            try:
                places = {_check(op, *sample) for sample in samples(op, most)} - {None}
            except Exception as error:
                errors[op.full_name] = " ".join(repr(error).split())[:300]
                continue
            if places == {NATIVE}:
                found[INCOMPARABLE if op.name in _ARBITRARY | _OTHER_GRADIENTS else NATIVE].append(
                    op.full_name
                )
            elif places:
                found[IN_PYTORCH].append(op.full_name)
    return found, errors


if __name__ == "__main__":
    found, errors = survey(int(sys.argv[1]), sys.argv[2:])
    print(*errors.items(), found[IN_PYTORCH], {place: len(names) for place, names in found.items()}, sep="\n")
