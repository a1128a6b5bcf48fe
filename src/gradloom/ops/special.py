"""The primitives of `gl.special`, with SciPy's functions as their references."""

import math
from collections.abc import Callable
from typing import Any

from gradloom.codegen import special
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Primitive
from gradloom.ir.devices import CPU, moved
from gradloom.ir.primitive import Rule
from gradloom.ir.types import float64
from gradloom.ops.arithmetic import sign
from gradloom.ops.elementary import exp
from gradloom.ops.elementwise import pointwise, scale_p, where
from gradloom.ops.rules import Tangents


def _special(name: str, of_scipy: Callable[..., Any], scalar: Rule, slope: Rule) -> Primitive:
    def reference(x: Array, **settings: int) -> Any:
        import scipy.special  # slow to import

        return of_scipy(scipy.special, moved(x, CPU).astype(float64), **settings).astype(x.dtype)

    def derivative(tangents: Tangents, result: Tensor, x: Tensor, **settings: int) -> Tensor:
        assert tangents[0] is not None
        return bind(scale_p, tangents[0], slope(result, x, **settings))

    return pointwise(name, reference, scalar, derivative, kinds="f")


polygamma_p: Primitive = _special(
    "polygamma",
    lambda scipy, x, order: scipy.polygamma(order, x),
    special.polygamma,
    lambda _, x, order: bind(polygamma_p, x, order=order + 1),
)
gammaln_p = _special(
    "gammaln", lambda scipy, x: scipy.gammaln(x), special.gammaln, lambda _, x: bind(polygamma_p, x, order=0)
)
erfcx_p = _special(
    "erfcx", lambda scipy, x: scipy.erfcx(x), special.erfcx, lambda y, x: 2 * x * y - 2 / math.sqrt(math.pi)
)
ndtri_p = _special(
    "ndtri", lambda scipy, x: scipy.ndtri(x), special.ndtri, lambda y, _: math.sqrt(math.tau) * exp(y * y / 2)
)


def _bessel_slope(y: Tensor, x: Tensor, *, order: int) -> Tensor:
    other = bind(scaled_bessel_p, x, order=1 - order)
    return other - y * sign(x) - (where(x == 0, 0.5, y / x) if order else 0)


scaled_bessel_p: Primitive = _special(
    "scaled_bessel",
    lambda scipy, x, order: (scipy.i0e, scipy.i1e)[order](x),
    special.scaled_bessel,
    _bessel_slope,
)
