"""Shapes with unknown sizes, and the checks that shape rules are made of."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

Size = int | None
Shape = tuple[Size, ...]


@dataclass(frozen=True)
class Spec:
    """An array without its data.

    Attributes:
        shape: The sizes of the axes; `None` is an unknown size.
        dtype: A dtype's name, such as `"float32"`.
    """

    shape: Shape
    dtype: str

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str):
            raise TypeError(f'Spec: dtype must be a name such as "float32", got {self.dtype!r}')
        shape = tuple(None if size is None else operator.index(size) for size in self.shape)
        if any(size is not None and size < 0 for size in shape):
            raise ValueError(f"Spec: sizes must be None or at least 0, got shape {shape}")
        object.__setattr__(self, "shape", shape)


def shape_of(x: Any) -> Shape:
    # Dask marks an unknown size with NaN where the standard has None.
    return tuple(None if isinstance(size, float) else size for size in x.shape)


def has_large_array(shapes: Sequence[Any], min_size: int) -> bool:
    """Return whether one of `shapes` has a static size of at least `min_size` entries."""
    return any(isinstance(size, int) and size >= min_size for size in map(math.prod, shapes))


def differ(first: Size, second: Size) -> bool:
    """Whether two sizes are known to be different."""
    return first is not None and second is not None and first != second


def smaller(first: Size, second: Size) -> Size:
    return None if first is None or second is None else min(first, second)


def broadcast(shapes: Mapping[str, Shape], what: str = "batch shapes") -> Shape:
    """The shape to which the named `shapes` broadcast."""
    result: list[Size] = []
    for sizes in zip_longest(*(reversed(shape) for shape in shapes.values()), fillvalue=1):
        known = [size for size in sizes if size is not None and size != 1]
        if any(size != known[0] for size in known):
            received = " and ".join(f"{shape} for {name}" for name, shape in shapes.items())
            raise ValueError(f"the {what} must broadcast, got {received}")
        result.append(known[0] if known else None if None in sizes else 1)
    return tuple(reversed(result))


def require_rank(name: str, shape: Shape, rank: int) -> None:
    if len(shape) < rank:
        axes = "1 axis" if rank == 1 else f"{rank} axes"
        raise ValueError(f"{name} must have at least {axes}, got shape {shape}")


def require_square(name: str, shape: Shape) -> None:
    require_rank(name, shape, 2)
    if differ(shape[-2], shape[-1]):
        raise ValueError(f"{name} must be square in its last two axes, got shape {shape}")


def require_pivots(lu: Shape, pivots: Shape) -> None:
    expected = (*lu[:-2], smaller(lu[-2], lu[-1]))
    if len(pivots) != len(expected) or any(map(differ, pivots, expected)):
        raise ValueError(f"pivots must have shape {expected} for lu of shape {lu}, got {pivots}")


def square_rule(name: str) -> Callable[..., None]:
    """The shape rule of an operator on one stack of square matrices."""
    return lambda shape, **options: require_square(name, shape)


def solve_rule(name: str) -> Callable[..., str]:
    """The shape rule of an operator on square matrices and their right-hand sides."""
    return lambda a, b, vector, **options: "nn,{0}->{0}".format(right_hand_side(name, a, b, vector))


def right_hand_side(name: str, a: Shape, b: Shape, vector: bool, rhs_name: str = "b") -> str:
    """Check `b` against the square matrices `a`, and give its core axes."""
    require_square(name, a)
    require_rank(rhs_name, b, 1)
    if vector or len(b) == 1:
        _require_rows(name, rhs_name, a, b, rank=1)
        return "n"
    try:
        _require_rows(name, rhs_name, a, b, rank=2)
    except ValueError as error:
        if differ(a[-1], b[-1]):
            raise
        raise ValueError(
            f"{error}. If {rhs_name} is a stack of vectors, pass vector=True"
        ) from None
    return "nr"


def _require_rows(name: str, rhs_name: str, a: Shape, b: Shape, rank: int) -> None:
    if differ(a[-1], b[-rank]):
        unit = "entries in its last axis" if rank == 1 else "rows"
        raise ValueError(
            f"{rhs_name} must have {a[-1]} {unit} for {name} of shape {a}, got shape {b}"
        )
    broadcast({name: a[:-2], rhs_name: b[:-rank]})
