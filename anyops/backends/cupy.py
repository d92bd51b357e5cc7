"""CuPy's backend: the engine's kernels, and cuBLAS and cuSOLVER for larger matrices."""

from collections.abc import Sequence
from functools import partial

import cupy
import cupyx.scipy.linalg
import numpy as np
from cupy_backends.cuda.libs import cublas, cusolver

from anyops.core.aliases import Array
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, Runner, Task
from anyops.engine.cuda.backend import CudaBackend
from anyops.portable import guards

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_MAX_BATCHED_LU_SIZE = 512


class _CuPyMemory:
    def get_address(self, x: Array) -> int:
        return int(x.data.ptr)

    def get_strides(self, x: Array) -> tuple[int, ...]:
        return tuple([stride // x.itemsize for stride in x.strides])

    def get_stream(self, x: Array) -> int:
        return int(cupy.cuda.get_current_stream().ptr)

    def is_capturing(self, x: Array) -> bool:
        return bool(cupy.cuda.get_current_stream().is_capturing())

    def allocate(self, x: Array, shape: tuple[int, ...], dtype: str) -> Array:
        return cupy.empty(shape, dtype)

    def allocate_mask(self, x: Array, shape: tuple[int, ...]) -> Array:
        return cupy.zeros(shape, bool)


class CuPyBackend(CudaBackend):
    memory = _CuPyMemory()

    def get_ordinal(self, x: Array) -> int:
        return int(x.device.id)

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        run = super().prepare(task, shapes, dtype)

        def run_on_device(*arrays: Array) -> Arrays:
            ordinals = {name: x.device.id for name, x in zip(task.operands, arrays, strict=True)}
            if len(set(ordinals.values())) > 1:
                received = " and ".join(f"{name} on device {i}" for name, i in ordinals.items())
                raise ValueError(f"{task.name}: the operands must be on one device, got {received}")
            with arrays[0].device:
                return run(*map(_copy_if_misaligned, arrays))

        return run_on_device

    def cholesky(self, x: Array) -> Array:
        with cupyx.errstate(linalg="ignore"):
            return guards.cholesky_in_range(self, cupy.linalg.cholesky, x)

    def lu_factor(self, x: Array) -> tuple[Array, Array]:
        return guards.factor_in_range(self, self._factor_lu, x)

    def _factor_lu(self, x: Array) -> tuple[Array, Array]:
        *batch, rows, cols = x.shape
        # A copy in column-major order, which is factored in place.
        lu = x.swapaxes(-1, -2).copy().reshape(-1, cols, rows)
        pivots = cupy.empty((len(lu), min(rows, cols)), np.int32)
        statuses, prefix = cupy.empty(len(lu), np.int32), _PREFIXES[x.dtype.name]
        if rows == cols <= _MAX_BATCHED_LU_SIZE and len(lu) > 1:
            addresses = cupy.arange(len(lu), dtype=np.int64) * lu[0].nbytes + lu.data.ptr
            pointers = addresses.data.ptr, rows, pivots.data.ptr, statuses.data.ptr
            getattr(cublas, f"{prefix}getrfBatched")(
                x.device.cublas_handle, rows, *pointers, len(lu)
            )
        elif len(lu) > 16 * min(rows, cols):  # A loop over the columns is the shorter one.
            return super().lu_factor(x)
        else:
            handle, name = x.device.cusolver_handle, f"{prefix}getrf"
            size = getattr(cusolver, f"{name}_bufferSize")(handle, rows, cols, lu.data.ptr, rows)
            workspace = cupy.empty(size, x.dtype)
            for matrix, swaps in zip(lu, pivots, strict=True):
                buffers = workspace.data.ptr, swaps.data.ptr, statuses.data.ptr
                getattr(cusolver, name)(handle, rows, cols, matrix.data.ptr, rows, *buffers)
        return lu.swapaxes(-1, -2).reshape(x.shape), pivots.reshape(*batch, -1)

    def solve_triangular(
        self, a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
    ) -> Array:
        if adjoint:
            a, upper = a.swapaxes(-1, -2).conj(), not upper
        solve = partial(
            cupyx.scipy.linalg.solve_triangular, lower=not upper, unit_diagonal=unit_diagonal
        )
        return solve(a, b) if unit_diagonal else guards.substitute_in_range(self, solve, a, b)

    def diagonal(self, x: Array) -> Array:
        return x.diagonal(0, -2, -1)


def _copy_if_misaligned(x: Array) -> Array:
    """Kernels count strides in entries, which those of a reinterpreted view need not be."""
    return x.copy() if any(stride % x.itemsize for stride in x.strides) else x
