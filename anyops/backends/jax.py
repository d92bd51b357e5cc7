"""JAX's backend: each body is one jitted program on native kernels."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state

from anyops.core.aliases import Array
from anyops.core.shapes import Shape, has_large_array
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.core.triangle import Triangle
from anyops.engine.cpu.host import get_cpu_runner, host
from anyops.frameworks.jax import derivatives, lowering, tracing
from anyops.frameworks.jax.primitive import Body, Call, create_call, primitive
from anyops.portable import guards, matrices, rotations
from anyops.portable.backend import MAX_STATIC_STEP_COUNT, Backend
from anyops.portable.householder import QRMode
from anyops.portable.kernel_bodies import bind_kernel_operator
from anyops.portable.opaque import OpaqueCall, describe_kernel
from anyops.portable.spectra import SvdMode

_WIDE_NAMES = ("complex128", "float64", "int64", "uint64")
_WIDE = frozenset(map(np.dtype, _WIDE_NAMES))
_MIN_NUMPY_ENTRY_COUNT = 1 << 20
"""From here, writing a result in place saves more than `device_put` costs."""
_MAX_CONSTANT_INDEX_COUNT = 1024
_MAX_UNROLLED_TERM_COUNT = 12

with jax.ensure_compile_time_eval():
    _NO_TRACE = get_opaque_trace_state()


@lru_cache(256)
def _jit_call(call: Call) -> Body:
    assert call.opaque
    function = partial(tracing.map_shards, call.opaque, partial(tracing.unify_sharding, call.bind))
    # Unused operands too decide the result's device.
    return jax.jit(tracing.broadcasting(function), keep_unused=True)


@lru_cache(256)
def _create_kernel_call(
    backend: Backend, name: str, signature: str, dtype: str, **options: object
) -> Call:
    kernel = partial(_NATIVE_KERNELS[name], backend, **options)
    native = jax.jit(tracing.broadcasting(lambda *arrays: KernelResult(kernel(*arrays))))
    opaque = describe_kernel(name, signature, dtype, **options)
    return Call(backend, native, opaque, operator=bind_kernel_operator(name, **options))


def _factor_cholesky(backend: Backend, x: Array) -> Arrays:
    return (lax.linalg.cholesky(x, symmetrize_input=False),)


def _factor_lu(backend: Backend, x: Array) -> Arrays:
    lu, pivots = guards.factor_in_range(backend, lambda x: lax.linalg.lu(x)[:2], x)
    return lu, pivots + 1


def _solve_triangular(
    backend: Backend, a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
) -> Arrays:
    def substitute(a: Array, b: Array) -> Array:
        return lax.linalg.triangular_solve(
            a.mT,  # Already in LAPACK's memory order.
            b,
            left_side=True,  # Up to twice as fast as the right side on small matrices.
            lower=upper,
            transpose_a=not adjoint,
            conjugate_a=adjoint,
            unit_diagonal=unit_diagonal,
        )

    solve = (
        substitute if unit_diagonal else partial(guards.substitute_in_range, backend, substitute)
    )
    return (matrices.solve_in_turn(backend, a, b, partial(solve, a)),)


def _factor_qr(backend: Backend, x: Array, *, mode: QRMode) -> Arrays:
    return tuple(lax.linalg.qr(x, full_matrices=mode == "complete")[mode == "r" :])


_NATIVE_KERNELS: dict[str, Callable[..., Arrays]] = {
    "cholesky": _factor_cholesky,
    "lu_factor": _factor_lu,
    "solve_triangular": _solve_triangular,
    "qr": _factor_qr,
    "eigh": Backend.eigh,
    "svd": Backend.svd,
}
_QR_RESULTS = {"r": "kn", "reduced": "mk,kn", "complete": "mm,mn"}
_SVD_RESULTS = {"values": "k", "reduced": "mk,k,kn", "complete": "mm,k,nn"}


def _has_few_terms(x: Array) -> bool:
    """Return whether XLA fuses a running sum over the last axis into one fast loop."""
    return isinstance(x.shape[-1], int) and x.shape[-1] <= _MAX_UNROLLED_TERM_COUNT


def _can_view_as_numpy(arrays: Sequence[Array]) -> bool:
    return (
        not any(isinstance(x, jax.core.Tracer) for x in arrays)
        and get_opaque_trace_state() == _NO_TRACE
        and all(getattr(x.device, "platform", None) == "cpu" for x in arrays)
    )


@lru_cache(64)
def _is_one_host_buffer(sharding: Any) -> bool:
    return sharding.is_fully_addressable and [x.platform for x in sharding.device_set] == ["cpu"]


class JaxBackend(Backend):
    plans_by_type = True

    def _bind_kernel(self, name: str, signature: str, *arrays: Array, **options: object) -> Any:
        """Kernels are calls too, since two of XLA's batched LAPACK calls can deadlock."""
        call = _create_kernel_call(self, name, signature, arrays[0].dtype.name, **options)
        return primitive.bind(*arrays, call=call)

    def cholesky(self, x: Array) -> Array:
        return self._bind_kernel("cholesky", "nn->nn", x)[0]

    def matmul(self, x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision="highest")

    def lu_factor(self, x: Array) -> tuple[Array, Array]:
        lu, pivots = self._bind_kernel("lu_factor", "mn->mn,k", x)
        return lu, pivots

    def qr(self, x: Array, mode: QRMode) -> tuple[Array | None, Array]:
        outputs = self._bind_kernel("qr", f"mn->{_QR_RESULTS[mode]}", x, mode=mode)
        return None if mode == "r" else outputs[0], outputs[-1]

    def eigh(self, x: Array, *, vectors: bool) -> Arrays:
        return tuple(self._bind_kernel("eigh", "nn->n" + ",nn" * vectors, x, vectors=vectors))

    def svd(self, x: Array, mode: SvdMode) -> Arrays:
        return tuple(self._bind_kernel("svd", f"mn->{_SVD_RESULTS[mode]}", x, mode=mode))

    def update_cholesky(self, factor: Array, v: Array, downdate: bool) -> Array:
        def update_once(columns: Array, vector: Array) -> tuple[Array, None]:
            rotate = partial(rotations.rotate_column, self, downdate=downdate)
            steps = columns, jnp.arange(len(columns))
            return lax.scan(lambda v, step: rotate(v, *step), vector, steps)[1], None

        columns = jnp.moveaxis(tracing.vary_with(factor, v), -1, 0)
        vectors = jnp.moveaxis(tracing.vary_with(v, factor), -1, 0)
        return jnp.moveaxis(lax.scan(update_once, columns, vectors)[0], 0, -1)

    def iterate(self, update: Callable[..., Arrays], step_count: int, *state: Array) -> Arrays:
        return tuple(lax.fori_loop(0, step_count, lambda step, state: update(step, *state), state))

    def iterate_per_item(
        self, update: Callable[..., Arrays], counts: Array, state: Arrays, *, is_linearized: bool
    ) -> tuple[Arrays, Array]:
        def advance(step: Array, state: Arrays) -> Any:
            return self.redo_where(counts > step, lambda own: update(*own), state, state)

        # JAX can transpose a loop only if its length is static.
        limit = MAX_STATIC_STEP_COUNT if is_linearized else counts.max().astype("int32")
        return lax.fori_loop(0, limit, advance, state), counts > limit

    def solve_triangular(
        self, a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
    ) -> Array:
        is_flipped, options = adjoint, {"upper": upper, "unit_diagonal": unit_diagonal}

        def solve(b: Array, *, adjoint: bool) -> Array:
            adjoint = adjoint != is_flipped
            return self._bind_kernel(
                "solve_triangular", "nn,nr->nr", a, b, adjoint=adjoint, **options
            )[0]

        read = matrices.triangle(self, a, upper=upper, strict=unit_diagonal)
        if unit_diagonal:
            read += matrices.identity_like(self, a)
        return self.solution(matrices.adjoint(self, read) if adjoint else read, solve, b)

    def solution(self, a: Array, solve: Callable[..., Array], b: Array) -> Array:
        def solve_transposed(_: object, b: Array) -> Array:
            # A failed matrix gives NaN even for a zero cotangent, and `b` may be shared.
            x = jnp.conj(solve(jnp.conj(b), adjoint=True))
            return jnp.where(jnp.any(b != 0, axis=-2, keepdims=True), x, 0)

        return lax.custom_linear_solve(
            partial(derivatives.multiply_solution, a),
            tracing.vary_with(b, a),
            solve=lambda _, b: solve(b, adjoint=False),
            transpose_solve=solve_transposed,
        )

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        # Reading a mask would wait for a GPU.
        has_masks = not (task.ignores_failures and lowering.has_cuda_backend())
        program = _jit_call(
            create_call(self, OpaqueCall.describe(task, dtype), has_masks=has_masks)
        )
        select_cpu_runner = get_cpu_runner(task, shapes, dtype)
        is_large = has_large_array(shapes, _MIN_NUMPY_ENTRY_COUNT)

        def run(*arrays: Array) -> Arrays:
            if not jax.enable_x64.value and any(x.dtype in _WIDE for x in arrays):
                # Made while x64 was on. JAX's own functions narrow these too.
                arrays = tuple(x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays)
            elif is_large and _can_view_as_numpy(arrays) and (tuned := select_cpu_runner()):
                devices = {x.device for x in arrays if x.committed}
                if len(devices) <= 1:
                    parts = tuned(*map(np.asarray, arrays))
                    return tuple(jax.device_put(parts, next(iter(devices), None), may_alias=True))
            return self.raise_on_failure(task, program(*arrays), arrays)

        return run

    def default_dtype(self, kind: str, device: Any) -> str:
        return self.nearest_dtype("int64" if kind == "indexing" else "float64", device)

    def nearest_dtype(self, name: str, device: Any) -> str:
        return str(jax.dtypes.canonicalize_dtype(name)) if name in _WIDE_NAMES else name

    def device(self, x: Array) -> None:
        return None  # What anyops creates is uncommitted, and so follows the operands.

    def try_evaluate_any(self, mask: Array) -> bool | None:
        if isinstance(mask, jax.core.Tracer) or not _is_one_host_buffer(mask.sharding):
            return super().try_evaluate_any(mask)
        return 1 in memoryview(mask).tobytes()  # Faster than a view for NumPy.

    def stop_gradient(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def diagonal(self, x: Array) -> Array:
        *batch, rows, cols = x.shape  # A strided slice is quicker than jnp.diagonal's gather.
        flat = x.reshape(*batch, rows * cols)
        return lax.slice_in_dim(flat, 0, min(rows, cols) * cols, cols + 1, axis=-1)

    def pairwise_matmul(self, x: Array, y: Array) -> Array:
        return (self.sum_pairwise_products if _has_few_terms(x) else super().pairwise_matmul)(x, y)

    def sum_pairwise_products(self, x: Array, y: Array) -> Array:
        def add_term(sums: Arrays, factors: Arrays) -> tuple[Arrays, None]:
            term = factors[0][..., :, None] * factors[1][..., None, :]
            return (sums[0] + term * sums[1], sums[1] + term), None

        zeros = jnp.zeros_like(x[..., :, :1] * y[..., :1, :])
        factors = jnp.moveaxis(x, -1, 0), jnp.moveaxis(y, -2, 0)
        (pairs, total), _ = lax.scan(add_term, (zeros, zeros), factors, unroll=_has_few_terms(x))
        return pairs + 0 * total

    def run_loop(
        self,
        step: Callable[..., Sequence[Array]],
        carry: Sequence[Array],
        xs: Sequence[Array],
        steps: range,
        guard: int | None,
    ) -> Sequence[Array]:
        def run_step(carry: list[Array], x: Sequence[Array]) -> tuple[list[Array], list[Array]]:
            results = list(step(*carry, *x))
            return results[: len(carry)], results[len(carry) :]

        if guard is None:
            carry, ys = lax.scan(run_step, list(carry), xs, len(steps), reverse=steps.step < 0)
            return [*carry, *ys]
        return lax.while_loop(
            lambda state: (state[0] < min(len(steps), 2**31 - 1)) & state[1][guard].any(),
            lambda state: (state[0] + 1, run_step(state[1], ())[0]),
            (0, list(carry)),
        )[1]

    def row_order(self, rows: Array, pivots: Array, *, inverse: bool) -> Array:
        order = lax.linalg.lu_pivots_to_permutation(pivots.astype("int32") - 1, len(rows))
        invert = jnp.vectorize(lambda x: x.at[x].set(rows.astype(x.dtype)), signature="(n)->(n)")
        return invert(order) if inverse else order  # A scatter is faster than argsort.

    def take_rows(self, x: Array, order: Array) -> Array:
        return jnp.take_along_axis(x, order[..., None], axis=-2, mode="promise_in_bounds")

    def redo_where(
        self, mask: Array, redo: Callable[[Array], Arrays], x: Array, old: Arrays
    ) -> Any:
        return lax.cond(
            mask.any(), partial(super().redo_where, mask, redo), lambda x, old: old, x, old
        )

    def triangle_range(
        self, triangle: Triangle, entry_range: range, dtype: str, device: Any
    ) -> Array:
        if len(entry_range) <= _MAX_CONSTANT_INDEX_COUNT:
            indices = _create_constant_range(triangle, entry_range, dtype)
        else:
            indices = _jitted_range(self, triangle, entry_range, dtype, None)
        return indices if device is None else jax.device_put(indices, device)

    def repeat_positions(self, ends: Array, total: int) -> Array:
        return jnp.zeros(total, ends.dtype).at[ends].add(1, mode="drop").cumsum()


@partial(jax.jit, static_argnums=range(3))
def _create_constant_range(triangle: Triangle, entry_range: range, dtype: str) -> Array:
    return host.triangle_range(triangle, entry_range, dtype, None)


_jitted_range = jax.jit(Backend.triangle_range, static_argnums=range(5))
