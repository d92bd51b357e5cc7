"""What a job provides, and the libraries that run its batched form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

type Call = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Job:
    title: str
    target: float
    """The speedup that is expected over the fastest of NumPy, PyTorch and jitted JAX."""
    run: Callable[..., Sequence[Any]]
    """The vectorized function."""
    arrays: Sequence[np.ndarray]
    """Its operands, with the items along the first axis."""
    run_batched: Callable[..., Sequence[Any]]
    """`(xp, *arrays)`: the same job as batched calls of one library."""
    libraries: Sequence[str] = ("numpy", "torch", "jax")
    others: Mapping[str, Callable[[], Call]] = field(default_factory=dict)
    """A function that prepares each further contender."""
    tolerance: float = 0.0
    """Relative to the largest entry of a result, where rounding is not the only difference."""


def is_jax(xp: Any) -> bool:
    return xp.__name__ == "jax.numpy"


def scan_batched(xp: Any, step: Callable[..., Any], carry: Any, xs: tuple[Any, ...]) -> Any:
    """`jax.lax.scan` for tuples, in the fastest form that the library has."""
    if is_jax(xp):
        import jax

        return jax.lax.scan(step, carry, xs)
    ys = []
    for x in zip(*xs, strict=True):
        carry, y = step(carry, x)
        ys.append(y)
    return carry, tuple(map(xp.stack, zip(*ys, strict=True)))


def make_covariances(rng: np.random.Generator, count: int, size: int, dtype: str) -> np.ndarray:
    x = rng.standard_normal((count, size, size), dtype)
    return x @ x.mT / size + np.eye(size, dtype=dtype)
