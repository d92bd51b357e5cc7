"""The backend that serves any compliant library, and that faster ones subclass."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from anyops.core import errors
from anyops.core.aliases import Array
from anyops.core.shapes import Shape, shape_of
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.portable import folding, householder, kernels, matrices, rotations, spectra
from anyops.portable.scaling import ScaledTriangle, scale_into_range
from anyops.portable.steps import Steps

MAX_STATIC_STEP_COUNT = 32
"""The length of a loop whose data-dependent length cannot be known."""


class _MaskBuffers(threading.local):
    current: KernelResult | None = None
    """While it is set, a call on this thread writes its masks here instead of raising."""


mask_buffers = _MaskBuffers()


class Backend(Steps):
    """Computes for one array library, whose namespace is `self.xp`.

    To be faster than the portable defaults, override the kernels `cholesky` and `matmul`, and
    if you like `lu_factor` and `solve_triangular`. Kernels get validated, non-empty stacks of
    one dtype: float32, float64, complex64 or complex128. They never raise for their values,
    change their inputs or return them. The other methods are internal.
    """

    def cholesky(self, x: Array) -> Array:
        """The lower factor, with zeros above, from the lower triangle of `x` alone.

        A failed matrix shows as a diagonal entry that is not positive and finite.
        """
        # The standard says neither which triangle is read nor what a failure raises, and
        # `linalg` is optional. If the library raises, use the portable kernel.
        with suppress(Exception):
            return self.xp.linalg.cholesky(matrices.mirror_lower(self, x))
        return kernels.cholesky(self, x)

    def matmul(self, x: Array, y: Array) -> Array:
        """The product of stacks of matrices, whose batch axes broadcast."""
        return self.xp.matmul(x, y)

    def lu_factor(self, x: Array) -> tuple[Array, Array]:
        """LAPACK's `getrf`: the packed factors, and 1-based int32 row swaps."""
        return kernels.lu_factor(self, x)

    def solve_triangular(
        self, a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
    ) -> Array:
        """Solve `a x = b` (`aᴴ x = b`) from one triangle of `a`. The batch shapes are equal."""
        if adjoint:
            a, upper = matrices.adjoint(self, a), not upper
        return kernels.solve_triangular(self, a, b, upper, unit_diagonal)

    def qr(self, x: Array, mode: householder.QRMode) -> tuple[Array | None, Array]:
        """`(Q, R)` as `anyops.qr` shapes them. The diagonal of `R` is real, and of any sign."""
        return householder.factor_qr(self, x, mode)

    def eigh(self, x: Array, *, vectors: bool) -> Arrays:
        """`(w,)` or `(w, V)` for finite Hermitian `x`: `w` ascends, and `V` has any phases.

        A matrix for which the iteration does not converge gives NaN.
        """
        with suppress(Exception):  # LAPACK's `eigvalsh` can be far off where a square underflows.
            return tuple(self.xp.linalg.eigh(x))[: 1 + vectors]
        return spectra.decompose_hermitian(self, x)[: 1 + vectors]

    def svd(self, x: Array, mode: spectra.SvdMode) -> Arrays:
        """`(S,)` in mode `"values"`, or `(U, S, Vh)`, for finite `x` that is square or tall.

        `U` is square in mode `"complete"`. The rest is as for `eigh`, but `S` descends.
        """
        with suppress(Exception):
            if mode == "values":
                return (self.xp.linalg.svdvals(x),)
            return tuple(self.xp.linalg.svd(x, full_matrices=mode == "complete"))
        return spectra.decompose_singular(self, self.qr, x, mode)

    # Running a task.

    plans_by_type = False
    """Whether an array's type, shape and dtype decide all that a plan depends on."""

    has_chunks = False

    differentiates_bodies = False
    """Whether the library may differentiate any body itself, instead of calling its pullback."""

    fuses_pullbacks = False
    """Whether `prepare` runs a whole pullback faster than its operators one by one."""

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        """A function from operands of these shapes and this working dtype to the results.

        This is where a backend slices the work over independent axes, or fuses it.
        """
        return partial(self.run, task)

    def run(self, task: Task, *arrays: Array) -> Arrays:
        with np.errstate(all="ignore"):  # Many libraries compute with NumPy underneath.
            result = task.evaluate(self, *arrays)
        return self.raise_on_failure(task, result, arrays)

    def run_stages(self, stages: tuple[Task, Task], dtype: str, a: Array, b: Array) -> Arrays:
        """Run a task in its two stages, so that the slices of `b` share the work on `a`."""
        arrays = (*self.prepare(stages[0], [shape_of(a)], dtype)(a), b)
        return self.prepare(stages[1], list(map(shape_of, arrays)), dtype)(*arrays)

    def pull_back(self, task: Task, needs_gradient: Sequence[bool], *arrays: Array) -> Arrays:
        """The gradients that are needed, from the cotangents, the results and the operands."""
        pullback, shapes = task.derive_pullback(needs_gradient), list(map(shape_of, arrays))
        if pullback.dtypes and (self.fuses_pullbacks or pullback.axes.sums_items):
            # The gradient of a broadcast operand is a sum, which no item can compute alone.
            batch, *others = pullback.axes.batches(shapes)
            may_broadcast = None in batch and len(task.operands) > 1
            is_uniform = not may_broadcast and all(other == batch for other in others)
            if is_uniform or pullback.axes.sums_items:
                return self.prepare(pullback, shapes, pullback.dtypes[0])(*arrays)
        with np.errstate(all="ignore"):
            return pullback.evaluate(self, *arrays).outputs

    def raise_on_failure(self, task: Task, result: KernelResult, arrays: Sequence[Array]) -> Arrays:
        """The results, after raising for whatever went wrong and can be seen."""
        if result.invalid_pivots is not None:
            pivots = arrays[task.pivots_index or 0]
            self.check_pivots(task, result.invalid_pivots, pivots, arrays[0].shape[-2])
        if result.failed is not None and task.failure:
            self.check_matrices(task, result.failed)
        return result.outputs

    def check_pivots(self, task: Task, invalid: Array, pivots: Array, rows: int) -> None:
        if (position := self.first_true(invalid)) is not None:
            if buffers := mask_buffers.current:
                _record_mask(buffers.invalid_pivots, invalid, task.origin)
                return
            index, value = task.locate(position[:-1]), int(pivots[position])
            raise errors.invalid_pivot(task.name, index, position[-1], value, rows)

    def check_matrices(self, task: Task, failed: Array) -> None:
        if task.failure and (index := self.first_true(failed)) is not None:
            if not (buffers := mask_buffers.current):
                raise task.create_error(index)
            _record_mask(buffers.failed, failed, task.origin)

    # Steps that are made of kernels or tasks.

    def pairwise_matmul(self, x: Array, y: Array) -> Array:
        """`sum_pairwise_products`, from the square of the sum where that does not cancel."""
        xp, product, squares = self.xp, self.matmul(x, y), self.matmul(x * x, y * y)
        x_moduli, y_moduli = xp.abs(x), xp.abs(y)
        total = self.matmul(x_moduli, y_moduli)
        is_complex = matrices.is_complex(self, x)
        diagonal = self.matmul(x_moduli**2, y_moduli**2) if is_complex else squares
        # The moduli of the pairwise products add up to total² - diagonal.
        cancels = (diagonal > 0.875 * (total * total)) | ~xp.isfinite(total * total + diagonal)
        estimate = (product * product - squares) / 2
        return self.redo_where(
            cancels, lambda x: (self.sum_pairwise_products(x, y),), x, (estimate,)
        )[0]

    def find_column_order(self, x: Array) -> Array:
        """The order of a QR factorization's column pivoting, for columns of norm near 1 or 0."""
        return householder.find_column_order(self, x)

    def evaluate_with_pullback(
        self,
        body: Callable[..., KernelResult],
        pullback: Callable[..., Arrays],
        x: Array,
        options: Mapping[str, object],
    ) -> KernelResult:
        """Run an operator's body. A framework that would differentiate it uses `pullback`."""
        return body(self, x, **options)

    def iterate_per_item(
        self, update: Callable[..., Arrays], counts: Array, state: Arrays, *, is_linearized: bool
    ) -> tuple[Arrays, Array]:
        """Replace each item's `state` by `update(*state)`, as many times as its count says.

        Where values cannot be seen, the loop may stop after `MAX_STATIC_STEP_COUNT` steps. The
        second result masks the items that it left unfinished. `is_linearized` tells that a
        framework may differentiate or transpose the loop.
        """
        for step in itertools.count():
            is_running = self.try_evaluate_any(is_active := counts > step)
            if is_running is False or (is_running is None and step == MAX_STATIC_STEP_COUNT):
                break
            state = self.select_items(is_active, update(*state), state)
        return state, is_active

    def select_items(self, mask: Array, new: Arrays, old: Arrays) -> Arrays:
        return tuple(
            self.xp.where(matrices.per_matrix(mask, x.ndim - mask.ndim), x, kept)
            for x, kept in zip(new, old, strict=True)
        )

    def project_onto_basis(self, basis: Array, b: Array) -> tuple[Array, Array]:
        """`basisᴴ b`, and the squared norms of what it leaves of `b`, shape `(*, 1, r)`."""
        coordinates = matrices.multiply(self, matrices.adjoint(self, basis), b)
        errors = self.subtract_product(b, basis, coordinates)
        return coordinates, householder.sum_column_squares(self, errors)

    def reduce_to_triangle(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        """`R` and `project_onto_basis(Q, b)`, for the reduced factorization `a = Q R`."""
        q, r = self.qr(a, "reduced")
        return r, *self.project_onto_basis(q, b)

    def reduce_in_range(self, a: Array, b: Array) -> ScaledTriangle:
        """`reduce_to_triangle` of multiples of `a` and `b` whose norms do not overflow."""
        (a, a_scales), (b, b_scales) = scale_into_range(self, a), scale_into_range(self, b)
        return ScaledTriangle(*self.reduce_to_triangle(a, b), a_scales, b_scales)

    def update_cholesky(self, factor: Array, v: Array, downdate: bool) -> Array:
        """The lower factor of `factor factorᴴ ± v vᴴ`, which fails as `cholesky` does.

        The batch shapes are equal, and `factor` has zeros above its diagonal.
        """
        return rotations.update_cholesky(self, factor, v, downdate=downdate)

    def subtract_product(self, total: Array, x: Array, y: Array) -> Array:
        return total - matrices.multiply(self, x, y)

    def solution(self, a: Array, solve: Callable[..., Array], b: Array) -> Array:
        """`solve(b, adjoint=False)`. A framework may differentiate it as `a⁻¹ b`."""
        return solve(b, adjoint=False)

    def sum_outer(self, u: Array, v: Array, batch: Shape) -> Array:
        """`u vᴴ` summed down to the batch shape `batch`, without a product for each term."""
        u, v = (self.fold(batch, x)[0] for x in folding.broadcast_batches(self.xp, u, v))
        return matrices.multiply(self, u, matrices.adjoint(self, v))

    def retry(
        self, attempt: Callable[..., Arrays], parameters: Sequence[float], x: Array, outputs: Arrays
    ) -> Arrays:
        """Replace each failed item's `outputs` by `attempt(parameter, x)`, until one succeeds.

        The last of `outputs` is the mask of failures. They may be overwritten.
        """
        for parameter in parameters:
            outputs = self.redo_where(outputs[-1], partial(attempt, parameter), x, outputs)
        return outputs

    def redo_where(
        self, mask: Array, redo: Callable[[Array], Arrays], x: Array, old: Arrays
    ) -> Arrays:
        """`redo(x)` for the matrices under `mask`, and `old` for the others."""
        if self.try_evaluate_any(mask) is False:
            return old
        return self.select_items(mask, redo(x), old)


def _record_mask(buffer: Array | None, mask: Array, origin: errors.Index | None) -> None:
    """Write the mask of the slice that starts at `origin` into that of the whole batch."""
    if buffer is not None:
        starts = zip(origin or (), mask.shape, strict=False)
        buffer[(*(slice(start, start + size) for start, size in starts), ...)] = mask
