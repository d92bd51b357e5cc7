"""The backend of tracers, whose kernels and steps are the primitives of a `Program`."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.dtypes import real_part
from anyops.core.region import Region
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.portable import matrices
from anyops.portable.backend import MAX_STATIC_STEP_COUNT, Backend
from anyops.portable.householder import QRMode, sum_column_squares
from anyops.portable.scaling import HUGE_SCALE, ScaledTriangle
from anyops.portable.spectra import SvdMode
from anyops.tracing import namespace
from anyops.tracing.functions.conversion import to_tracer
from anyops.tracing.loops import record_scan
from anyops.tracing.operators import OperatorCall, get_operator_call, record_operator
from anyops.tracing.program import Loop, TracedBody, Variable
from anyops.tracing.scope import get_scope
from anyops.tracing.tracer import Tracer, get_dtype_name, record, record_many, trace_function

_MAX_STEP_COUNT = 2048
"""More than the exponent of any float."""
_MAX_ORTHOGONALIZED_COLUMNS = 16
"""The code grows with the square of this. Beyond it, blocked reflectors are as fast."""
_MAX_SWAPPED_COLUMNS = 2
"""For more columns, gathering each row once is faster than swapping it."""


class TracingBackend(Backend):
    plans_by_type = True

    def cholesky(self, x: Tracer) -> Tracer:
        return record("cholesky", [x], x.shape, x.dtype)

    def matmul(self, x: Tracer, y: Tracer) -> Tracer:
        return record("matmul", [x, y], (x.shape[0], y.shape[1]), x.dtype)

    def pairwise_matmul(self, x: Tracer, y: Tracer) -> Tracer:
        return record("pairwise_matmul", [x, y], (x.shape[0], y.shape[1]), x.dtype)

    def lu_factor(self, x: Tracer) -> tuple[Tracer, Tracer]:
        results = Variable(x.shape, x.dtype.name), Variable((min(x.shape),), "int32")
        lu, pivots = record_many("lu_factor", [x], results)
        return lu, pivots

    def qr(self, x: Tracer, mode: QRMode) -> tuple[Tracer | None, Tracer]:
        reflectors = self._make_reflectors(x)
        height = x.shape[0] if mode == "complete" else min(x.shape)
        r = matrices.triangle(self, reflectors[0][:height], upper=True)
        if mode == "r":
            return None, r
        return record("qr_form", reflectors, (x.shape[0], height), x.dtype), r

    def _make_reflectors(self, x: Tracer) -> list[Tracer]:
        results = Variable(x.shape, x.dtype.name), Variable((min(x.shape),), x.dtype.name)
        return record_many("qr_factor", [x], results)

    def reduce_to_triangle(self, a: Tracer, b: Tracer) -> tuple[Tracer, Tracer, Tracer]:
        k = min(a.shape)
        rotated = record("qr_apply", [*self._make_reflectors(a), b], b.shape, b.dtype)
        squares = sum_column_squares(self, rotated[k:] if k < len(b) else self.xp.zeros_like(b[:1]))
        return self.qr(a, "r")[1], rotated[:k], squares

    def reduce_in_range(self, a: Tracer, b: Tracer) -> ScaledTriangle:
        (m, n), rhs_count = a.shape, b.shape[1]
        if m <= n or max(n, rhs_count) > _MAX_ORTHOGONALIZED_COLUMNS:
            return super().reduce_in_range(a, b)
        xp, dtype, kind = self.xp, a.dtype.name, real_part(a.dtype.name)
        results = [Variable((m, n), dtype), Variable((n, n), dtype)]
        results += [Variable((n,), kind) for _ in range(2)]
        v, factor, weights, a_units = record_many("orthogonalize", [a], results)
        results = [Variable((n, rhs_count), dtype)]
        results += [Variable((rhs_count,), kind) for _ in range(2)]
        coefficients, squares, b_units = record_many("project", [v, weights, b], results)
        norms = xp.where(weights == 0, 0, 1 / xp.sqrt(weights))[:, None]
        a_scale, b_scale = (
            xp.where(xp.any(xp.isinf(units * units)), HUGE_SCALE, xp.ones_like(units[0]))
            for units in (a_units, b_units)
        )
        a_units, b_units = a_units * a_scale, b_units * b_scale
        r = matrices.triangle(self, factor * norms * a_units, upper=True)
        tail = (squares * b_units * b_units)[None, :]
        return ScaledTriangle(r, coefficients * norms * b_units, tail, a_scale, b_scale)

    def update_cholesky(self, factor: Tracer, v: Tracer, downdate: bool) -> Tracer:
        return record("cholesky_update", [factor, v], factor.shape, v.dtype, downdate=downdate)

    def find_column_order(self, x: Tracer) -> Tracer:
        return record("column_order", [x], (x.shape[1], 1), "int32")[:, 0]

    def eigh(self, x: Tracer, *, vectors: bool) -> Arrays:
        results = Variable(x.shape[1:], real_part(x.dtype.name)), Variable(x.shape, x.dtype.name)
        return tuple(record_many("eigh", [x], results[: 1 + vectors], vectors=vectors))

    def svd(self, x: Tracer, mode: SvdMode) -> Arrays:
        (m, n), dtype = x.shape, x.dtype.name
        results = [Variable((n,), real_part(dtype))]
        if mode != "values":
            u = Variable((m, m if mode == "complete" else n), dtype)
            results = [u, *results, Variable((n, n), dtype)]
        return tuple(record_many("svd", [x], results, mode=mode))

    def iterate_per_item(
        self, update: Callable[..., Arrays], counts: Tracer, state: Arrays, *, is_linearized: bool
    ) -> tuple[Arrays, Tracer]:
        def advance(is_active: Tracer, remaining: Tracer, *state: Tracer) -> list[Tracer]:
            return [remaining > 1, remaining - 1, *update(*state)]

        # The derivative of a user's program stores the state of every step that the loop may take.
        is_stored = is_linearized and get_scope().trace.keeps_operators
        length = MAX_STATIC_STEP_COUNT if is_stored else _MAX_STEP_COUNT
        loop = Loop(2 + len(state), 0, length, guard=0)
        is_unfinished, _, *results = record_scan(advance, [counts > 0, counts, *state], loop)
        return tuple(results), is_unfinished

    def solve_triangular(
        self, a: Tracer, b: Tracer, *, upper: bool, adjoint: bool, unit_diagonal: bool
    ) -> Tracer:
        a = matrices.adjoint(self, a) if adjoint else a
        options = {"upper": upper != adjoint, "unit_diagonal": unit_diagonal}
        return record("solve_triangular", [a, b], b.shape, b.dtype, **options)

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        calls: list[OperatorCall] = []

        def run(*arrays: Tracer) -> Arrays:
            is_elementwise = not any(task.axes.operands)
            if is_elementwise or not get_scope().trace.keeps_operators:
                return self.run(task, *arrays)
            if not calls:
                operands = tuple(
                    (x.shape[x.ndim - len(core) :], x.variable.dtype)
                    for x, core in zip(arrays, task.axes.operands, strict=True)
                )
                body = trace_body(task.body, tuple(task.options.items()), operands)
                calls.append(get_operator_call(task, body))
            return record_operator(calls[0], partial(self.run, task), *arrays)

        return run

    def from_numpy(self, x: HostArray, device: object) -> Tracer:
        return to_tracer(x)

    def nearest_dtype(self, name: str, device: object) -> str:
        return name

    def device(self, x: Tracer) -> None:
        return None

    def dtype_name(self, dtype: np.dtype[np.generic]) -> str:
        return get_dtype_name(dtype)

    def dtype(self, name: str) -> np.dtype[np.generic]:
        return np.dtype(name)

    def default_dtype(self, kind: str, device: object) -> str:
        return "int32" if kind == "indexing" else "float64"

    def try_evaluate_any(self, mask: Tracer) -> None:
        return None

    def make_region_mask(self, x: Tracer, region: Region) -> Tracer:
        return record("region_mask", [], x.shape, bool, region=region)

    def diagonal(self, x: Tracer) -> Tracer:
        return record("diagonal", [x], (min(x.shape),), x.dtype)

    def row_order(self, rows: Tracer, pivots: Tracer, *, inverse: bool) -> Tracer:
        return self.swap_rows(rows[:, None], pivots, reverse=inverse)[:, 0]

    def take_rows(self, x: Tracer, order: Tracer) -> Tracer:
        return record("take_rows", [x, order], x.shape, x.dtype)

    def swap_rows(self, x: Tracer, pivots: Tracer, *, reverse: bool) -> Tracer:
        if x.shape[1] > _MAX_SWAPPED_COLUMNS:
            order = self.row_order(self.positions(x, 0), pivots, inverse=reverse)
            return self.take_rows(x, order)
        return record("swap_rows", [x, pivots], x.shape, x.dtype, reverse=reverse)

    def retry(
        self,
        attempt: Callable[..., Arrays],
        parameters: Sequence[float],
        x: Tracer,
        outputs: Arrays,
    ) -> Arrays:
        parameter = Variable((), real_part(x.dtype.name))
        program, captured = trace_function(lambda own: attempt(own, x), [parameter])
        results = [Variable(output.shape, output.dtype.name) for output in outputs]
        attributes: dict[str, Hashable] = {"attempt": program, "parameters": tuple(parameters)}
        return tuple(
            record_many("retry", [*outputs, *map(Tracer, captured)], results, **attributes)
        )


@lru_cache(1024)
def trace_body(
    body: Callable[..., KernelResult],
    options: tuple[tuple[str, Hashable], ...],
    operands: tuple[tuple[tuple[int, ...], str], ...],
) -> TracedBody:
    """Record a body on one item, whose operands have these shapes and dtypes."""
    mask_names: list[str] = []

    def run_body(*tracers: Tracer) -> list[Tracer]:
        result = body(TracingBackend(namespace), *tracers, **dict(options))
        masks = {name: x for name, x in result._asdict().items() if isinstance(x, Tracer)}
        mask_names.extend(masks)
        return [*result.outputs, *masks.values()]

    program, _ = trace_function(run_body, [Variable(*operand) for operand in operands])
    return TracedBody(program, tuple(mask_names))
