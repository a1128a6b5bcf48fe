"""PyTorch code whose views, writes and gradients are easy to get wrong. Each takes two (4, 3) tensors."""

import torch
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def outcome(function, inputs):
    """The results, and the gradients of a weighted sum of them."""
    results = function(*inputs)
    total = sum((y * torch.arange(y.numel()).reshape(y.shape).cos()).sum() for y in results)
    return results, torch.autograd.grad(total, inputs, materialize_grads=True)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@program
def writes_through_views(x, y):
    filled = torch.zeros(4, 3)
    filled[1:, 0] = x[0]
    turned = x.t() + 1
    turned.t().view(-1)[::2].mul_(y.flatten()[:6])
    copied = turned.reshape(-1)
    copied += 5
    literal = torch.tensor([1.0, 2.0, 3.0])
    literal += y[0]
    return filled, turned, copied, literal, (y * 2).unsqueeze_(0).masked_fill_(x > 0, 1)


@program
def writes_that_autograd_does_not_see(x, y):
    clipped = x * 2
    with torch.no_grad():
        clipped.clamp_(-1, 1)
        factor, view = y * 3, y[0]
    restarted = (x * 3).detach()
    restarted[0] += y[1]
    return clipped * factor + view, restarted, x.detach()[1] * y


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor, rate):
        context.save_for_backward(factor)
        context.rate = rate
        return x.view_as(x), x.sign()

    @staticmethod
    def backward(context, first, second):
        return -context.rate * first * context.saved_tensors[0] + second, None, None


_reverse = Reversal.apply


@program
def a_function_with_its_own_gradient(x, y):
    return _reverse(x.sin(), y.exp(), 0.5)


@program
def a_checkpoint(x, y):
    return checkpoint(lambda a: ((a * y).tanh(), a @ y.t()), x.exp(), use_reentrant=False)


@program
def promotion(x, y):
    counts = (x * 10).int()
    return (
        counts / 3 + y,
        counts // -4 * 0.5,
        (counts > y.double()[0, 0]) + x,
        x.double().sum(dtype=torch.float32),
    )


@program
def complex_numbers(x, y):
    return ((torch.fft.rfft(x) * torch.complex(y, x)[:, :2].conj()).imag,)
