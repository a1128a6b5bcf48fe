"""Attention and its gradient, as ops whose kernels never store the scores.

All operands have one rank. Keys and values share their leading axes, each of which is the queries' or has
size 1, as where a group of heads shares them. Beside its output, attention gives each query's `shift` and
`total`, from which the gradient gets a weight back as exp(score - shift) / total.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import Layout, Node, Shape, Type
from gradloom.ir.primitive import Rule, registry
from gradloom.ir.settings import Settings
from gradloom.ir.sizes import is_at_most, is_static
from gradloom.ir.types import uint64
from gradloom.ops.composite import compose, composite, keeps_whole
from gradloom.ops.contract import stacked_product
from gradloom.ops.creation import iota
from gradloom.ops.elementary import exp
from gradloom.ops.elementwise import scale_p, where
from gradloom.ops.manipulation import broadcast_to
from gradloom.ops.reduction import stable_shift
from gradloom.ops.rules import Tangents, batch_size, repeated, zeros_of
from gradloom.ops.threefry import threefry_p, unit_interval
from gradloom.ops.views import arrange_p

WIDEST_HEAD = 256
# A kernel's vectors run along the queries, so for a few of them separate products are faster.
_LEAST_QUERIES = 8


class Extras(NamedTuple):
    """The operands that may be absent. Those that are there come last, in this order."""

    mask: Any = None  # false where a score is replaced by `fill`
    bias: Any = None  # added after that
    state: Any = None  # for dropout: the generator's key, and the first of a counter for each score
    rate: Any = None  # the share of weights that become 0. The others are not scaled up

    @staticmethod
    def named(names: Sequence[str], operands: Sequence[Any]) -> "Extras":
        return Extras(**dict(zip(names, operands[len(operands) - len(names) :], strict=True)))

    def present(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}


class Attending(Settings):
    scale: float
    extras: tuple[str, ...]
    fill: float
    causal: bool
    zeros: bool  # whether a query that sees no key gives zeros, where softmax gives NaN


class AttendingBackward(Attending):
    gives_scores: bool  # whether their cotangent is a fourth result


def _scores(query: Tensor, key: Tensor, extras: Extras, settings: Attending) -> Tensor:
    scores = stacked_product(query, key.mT) * settings.scale
    if extras.mask is not None:
        scores = where(extras.mask, scores, settings.fill)
    if extras.bias is not None:
        scores = scores + extras.bias
    if settings.causal:
        scores = where(iota(scores.shape[-2])[:, None] < iota(scores.shape[-1]), -math.inf, scores)
    return scores


def _inverse(total: Tensor, settings: Attending) -> Tensor:
    return 1 / (where(total == 0, 1, total) if settings.zeros else total)


def _dropped(weights: Tensor, extras: Extras) -> Tensor:
    if extras.state is None:
        return weights
    counters = iota(weights.size).reshape(weights.shape).astype(uint64) + extras.state[1]
    bits = bind(threefry_p, broadcast_to(extras.state[0], weights.shape), counters)
    return where(unit_interval(bits, extras.rate.dtype) < extras.rate, 0, weights)


def attention_weights(query: Tensor, key: Tensor, extras: Extras, settings: Attending) -> list[Tensor]:
    """With their shift and their total."""
    scores = _scores(query, key, extras, settings)
    shift = stable_shift(scores, -1)
    weights = exp(scores - shift)
    total = weights.sum(-1, keepdims=True)
    return [_dropped(weights * _inverse(total, settings), extras), shift, total]


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor, **keywords: Any) -> list[Tensor]:
    settings = Attending(**keywords)
    weights, shift, total = attention_weights(query, key, Extras.named(settings.extras, rest), settings)
    return [stacked_product(weights, value), shift, total]


def _attention_types(query: Type, key: Type, value: Type, *_: Type, **__: Any) -> list[Type]:
    return [Type((*query.shape[:-1], width), query.dtype) for width in (value.shape[-1], 1, 1)]


def _summed_to(x: Tensor, shape: Shape) -> Tensor:
    axes = [axis for axis, extent in enumerate(shape) if extent == 1 and x.shape[axis] != 1]
    return x.sum(axes, keepdims=True) if axes else x


def _gradient(*operands: Tensor, **keywords: Any) -> list[Tensor]:
    """`mean` is that of a query's weights' cotangents, under those weights."""
    (query, key, value, cotangent, shift, total, mean), settings = operands[:7], AttendingBackward(**keywords)
    extras = Extras.named(settings.extras, operands)
    weights = exp(_scores(query, key, extras, settings) - shift) * _inverse(total, settings)
    by_score = bind(scale_p, _dropped(stacked_product(cotangent, value.mT), extras) - mean, weights)
    by_product = (by_score if extras.mask is None else where(extras.mask, by_score, 0)) * settings.scale
    results = [
        stacked_product(by_product, key),
        _summed_to(stacked_product(by_product.mT, query), key.shape),
        _summed_to(stacked_product(_dropped(weights, extras).mT, cotangent), value.shape),
    ]
    return [*results, by_score] if settings.gives_scores else results


def _gradient_types(
    query: Type, key: Type, value: Type, *_: Type, gives_scores: bool, **__: Any
) -> list[Type]:
    scores = Type((*query.shape[:-1], key.shape[-2]), query.dtype)
    return [query, key, value, scores] if gives_scores else [query, key, value]


def _pullback(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    (query, key, value, *rest), settings = map(Tensor.of_value, node.inputs), Attending.of(node)
    output, shift, total = map(Tensor.of_value, node.outputs)
    cotangent = zeros_of(output) if cotangents[0] is None else cotangents[0]
    mean = bind(scale_p, cotangent, output).sum(-1, keepdims=True)
    if cotangents[2] is not None:  # as in a second derivative
        mean = mean - cotangents[2] * total
    gives_scores = bool(Extras.named(settings.extras, wanted).bias)
    operands = query, key, value, cotangent, shift.detach(), total, mean, *rest
    found = bind_all(attention_gradient_p, *operands, **settings, gives_scores=gives_scores)
    by_extras = [
        _summed_to(found[3], x.shape) if name == "bias" and gives_scores else None
        for name, x in zip(settings.extras, rest, strict=True)
    ]
    return [*found[:3], *by_extras]


def _unless_it_has_a_kernel(definition: Rule) -> Rule:
    def expand(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor, **settings: Any) -> Any:
        widths = query.shape[-1], value.shape[-1]
        is_empty = any(0 in x.shape for x in (query, key, value))
        fits = not is_empty and is_static(*widths) and max(widths) <= WIDEST_HEAD
        if fits and not is_at_most(query.shape[-2], _LEAST_QUERIES - 1):
            return None
        return definition(query, key, value, *rest, **settings)

    return expand


def _batch_rule(name: str) -> Rule:
    def batch(batched: Sequence[bool], *operands: Tensor, **settings: Any) -> list[Tensor] | None:
        if "state" in settings["extras"]:  # each example counts its draws from its own start
            return None
        size, first_extra = batch_size(batched, operands), len(operands) - len(settings["extras"])
        stacked = [
            x if has_axis else repeated(x, size if place < first_extra else 1)
            for place, (x, has_axis) in enumerate(zip(operands, batched, strict=True))
        ]
        return bind_all(registry[name], *stacked, **settings)

    return batch


def _order_like(layout: Layout) -> tuple[int, ...]:
    """Heads that were split from the features can then be joined to them again without a copy."""
    last = len(layout.shape) - 1
    return (*(axis for axis in layout.order if axis != last), last)


def _queries_last(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


attention_p = composite(
    "attention",
    _attention,
    _attention_types,
    settings=Attending,
    pullback=_pullback,
    expand=_unless_it_has_a_kernel(_attention),
    batch=_batch_rule("attention"),
    orders=lambda query, *_: [_order_like(query), None, None],
)
attention_gradient_p = composite(
    "attention_gradient",
    _gradient,
    _gradient_types,
    settings=AttendingBackward,
    expand=_unless_it_has_a_kernel(_gradient),
    batch=_batch_rule("attention_gradient"),
    orders=lambda *x: [*map(_order_like, x[:3]), _queries_last(len(x[0].shape))],
)


def attend(query: Tensor, key: Tensor, value: Tensor, extras: Extras, **settings: Any) -> Tensor:
    """The output, for operands whose leading axes broadcast together."""
    given = extras.present()
    along_scores = [name for name in ("mask", "bias") if name in given]
    rank = max(x.ndim for x in (query, key, value, *map(given.get, along_scores)) if x is not None)

    def of_rank(x: Tensor) -> Tensor:
        return x if x.ndim == rank else x.reshape((1,) * (rank - x.ndim) + x.shape)

    def leading(*tensors: Tensor) -> Shape:
        columns = zip(*(x.shape[:-2] for x in tensors), strict=True)
        return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)

    def widened(x: Tensor, *like: Tensor) -> Tensor:
        return broadcast_to(x, (*leading(x, *like), *x.shape[-2:]))

    query, key, value = map(of_rank, (query, key, value))
    given |= {name: of_rank(given[name]) for name in along_scores}
    key, value = widened(key, value), widened(value, key)
    query = widened(query, key, *(given[name] for name in along_scores))
    for name in along_scores if keeps_whole([query, key, value, *given.values()]) else ():
        given[name] = bind(arrange_p, given[name], order=_queries_last(rank))
    return compose(attention_p, query, key, value, *given.values(), extras=tuple(given), **settings)[0]
