"""pydata/sparse. Products and logical operators stay sparse; the others run on dense copies.

A factor or an inverse of a sparse matrix is dense in general, and sparse lacks the `arange`,
`take` and `linalg` that the portable kernels need.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from anyops.core.aliases import Array, HostArray
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, Runner, Task
from anyops.core.triangle import Triangle
from anyops.portable.backend import Backend
from anyops.registry.lookup import numpy_backend


def _preserves_sparsity(task: Task) -> bool:
    """Return whether each entry of the first result can be computed separately."""
    is_elementwise = not any(task.axes.operands) and task.pullback is None
    return is_elementwise or len(task.independent) == 2


class SparseBackend(Backend):
    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        if _preserves_sparsity(task):
            return super().prepare(task, shapes, dtype)
        return partial(self._run_dense, numpy_backend().prepare(task, shapes, dtype))

    def pull_back(self, task: Task, needs_gradient: Sequence[bool], *arrays: Array) -> Arrays:
        if _preserves_sparsity(task):
            return super().pull_back(task, needs_gradient, *arrays)
        return self._run_dense(partial(numpy_backend().pull_back, task, needs_gradient), *arrays)

    def sum_pairwise_products(self, x: Array, y: Array) -> Array:
        """Add adjacent terms in a tree, since cumulative sums of sparse terms are dense."""
        xp = self.xp
        # Adding 0 removes the negative zeros of `0 * y`, which sparse would store for each row.
        terms = xp.elemwise(lambda x, y: x * y + 0, x[..., :, :, None], y[..., None, :, :])
        total = 0 * xp.sum(terms, axis=-2)  # NaN where a term is not finite.
        while terms.shape[-2] > 1:
            if terms.shape[-2] % 2:
                terms = xp.concat([terms, xp.zeros_like(terms[..., :1, :])], axis=-2)
            even, odd = terms[..., ::2, :], terms[..., 1::2, :]
            total, terms = total + xp.sum(even * odd, axis=-2), even + odd
        return total

    def triangle_indices(
        self, triangle: Triangle, dtype: str, device: Any, chunks: int | None
    ) -> Array:
        return self.xp.asarray(numpy_backend().triangle_indices(triangle, dtype, device, chunks))

    def _run_dense(self, function: Callable[..., Sequence[HostArray]], *arrays: Array) -> Arrays:
        return tuple(map(self.xp.asarray, function(*(x.todense() for x in arrays))))
