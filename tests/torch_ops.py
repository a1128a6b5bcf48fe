"""Running the samples of PyTorch's installed `op_db`, and comparing results and gradients with its own."""

import itertools
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

with warnings.catch_warnings(), torch.random.fork_rng():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

OPS = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu")}
OPS |= {op.full_name: op for op in op_db if op.full_name not in OPS and op.supports_dtype(torch.int64, "cpu")}


class Call(torch.nn.Module):
    def __init__(self, op, leaves, structure):
        super().__init__()
        self.function = lambda *tensors: _call(op, leaves, structure, tensors)

    def forward(self, *tensors):
        return self.function(*tensors)


def _call(op, leaves, structure, tensors):
    remaining = iter(tensors)
    args, kwargs = tree_unflatten([next(remaining) if torch.is_tensor(x) else x for x in leaves], structure)
    return [x for x in tree_leaves(op(*args, **kwargs)) if torch.is_tensor(x)]


def samples(op, most):
    """Each as a module and its tensors. They are spread over all that the op has."""
    dtype = torch.float32 if op.supports_dtype(torch.float32, "cpu") else torch.int64
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=has_gradient), 200))
    for sample in found[:: -max(len(found) // most, 1)][:most]:
        leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        function = getattr(op.op, "__wrapped__", op.op)
        yield Call(function, leaves, structure), [x for x in leaves if torch.is_tensor(x)]


def outcome(function, tensors):
    """The results, the inputs afterwards, and the gradients of a weighted sum."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = function(*tensors)
    wanted, generator = [x for x in tensors if x.requires_grad], torch.Generator().manual_seed(0)
    ends = [x for x in results if x.requires_grad]
    seeds = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in ends]
    found = torch.autograd.grad(ends, wanted, seeds, materialize_grads=True) if ends and wanted else []
    return results, tensors, found
