"""The derivative of a solution, for bodies that JAX differentiates itself."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from anyops.core.aliases import Array
from anyops.core.task import Arrays


def _is_perturbed(tangent: Array) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


@jax.custom_jvp
def multiply_solution(a: Array, x: Array) -> Array:
    """Return `a @ x`, whose derivative by `a` leaves out the failed entries of `x`."""
    return jnp.matmul(a, x, precision="highest")


@partial(multiply_solution.defjvp, symbolic_zeros=True)
def _differentiate_product(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (a, x), (da, dx) = primals, tangents
    terms = [multiply_solution(a, dx)] if _is_perturbed(dx) else []
    if _is_perturbed(da):
        terms.append(multiply_solution(da, jnp.where(jnp.isfinite(x), x, 0)))
    return multiply_solution(a, x), sum(terms[1:], terms[0])
