"""The partial derivatives of the elementwise functions that are holomorphic or real."""

import math
from collections.abc import Callable
from typing import Any

from anyops.tracing import namespace as xp
from anyops.tracing.tracer import Tracer

type Partial = Callable[..., Tracer | float]
"""Takes the result and the operands."""


def _share_ties(is_chosen: Tracer, x: Tracer, y: Tracer) -> Any:
    return xp.where(x == y, 0.5, xp.astype(is_chosen, x.dtype))


def _divide_safely(x: Tracer, y: Tracer) -> Any:
    return x / xp.where(y == 0, 1, y)


PARTIALS: dict[str, tuple[Partial, ...]] = {
    "acos": (lambda z, x: -1 / xp.sqrt((1 - x) * (1 + x)),),
    "acosh": (lambda z, x: 1 / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),),
    "add": (lambda z, x, y: 1, lambda z, x, y: 1),
    "asin": (lambda z, x: 1 / xp.sqrt((1 - x) * (1 + x)),),
    "asinh": (lambda z, x: 1 / xp.cosh(z),),
    "atan": (lambda z, x: 1 / (1 + x * x),),
    "atan2": (
        lambda z, x, y: y / xp.hypot(x, y) / xp.hypot(x, y),
        lambda z, x, y: -x / xp.hypot(x, y) / xp.hypot(x, y),
    ),
    "atanh": (lambda z, x: 1 / ((1 - x) * (1 + x)),),
    "copysign": (lambda z, x, y: xp.sign(x) * xp.sign(z), lambda z, x, y: 0),
    "cos": (lambda z, x: -xp.sin(x),),
    "cosh": (lambda z, x: xp.sinh(x),),
    "divide": (lambda z, x, y: 1 / y, lambda z, x, y: -z * (1 / y)),
    "exp": (lambda z, x: z,),
    "expm1": (lambda z, x: xp.exp(x),),
    "hypot": (lambda z, x, y: _divide_safely(x, z), lambda z, x, y: _divide_safely(y, z)),
    "log": (lambda z, x: 1 / x,),
    "log10": (lambda z, x: math.log10(math.e) / x,),
    "log1p": (lambda z, x: 1 / (1 + x),),
    "log2": (lambda z, x: math.log2(math.e) / x,),
    "logaddexp": (lambda z, x, y: xp.exp(x - z), lambda z, x, y: xp.exp(y - z)),
    "maximum": (lambda z, x, y: _share_ties(x > y, x, y), lambda z, x, y: _share_ties(x < y, x, y)),
    "minimum": (lambda z, x, y: _share_ties(x < y, x, y), lambda z, x, y: _share_ties(x > y, x, y)),
    "multiply": (lambda z, x, y: y, lambda z, x, y: x),
    "negative": (lambda z, x: -1,),
    "nextafter": (lambda z, x, y: 1, lambda z, x, y: 0),
    "pow": (
        lambda z, x, y: y * x ** xp.where(y == 0, 1, y - 1),
        lambda z, x, y: z * xp.log(xp.where(x == 0, 1, x)),
    ),
    "reciprocal": (lambda z, x: -z * z,),
    "remainder": (lambda z, x, y: 1, lambda z, x, y: -(x // y)),
    "sin": (lambda z, x: xp.cos(x),),
    "sinh": (lambda z, x: xp.cosh(x),),
    "sqrt": (lambda z, x: 0.5 / z,),
    "square": (lambda z, x: 2 * x,),
    "subtract": (lambda z, x, y: 1, lambda z, x, y: -1),
    "tan": (lambda z, x: 1 + z * z,),
    "tanh": (lambda z, x: 1 - z * z,),
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), (lambda z, x: 0,)),
    "floor_divide": (lambda z, x, y: 0, lambda z, x, y: 0),
}


def scale_by_partial(x: Tracer, partial: Tracer | float) -> Tracer | None:
    """Return `x * partial`, or `None` for a constant zero."""
    if isinstance(partial, Tracer):
        return x * partial
    return {0: None, 1: x}[int(partial)] if partial >= 0 else -x
