"""PyTorch's backend: the engine for plain CPU and CUDA tensors, and native kernels for the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from anyops.backends.patched import Patched
from anyops.backends.torch.cuda import (
    TorchMemory,
    can_launch_on,
    is_truncated_by_tf32,
    multiply_in_double_precision,
    multiply_integers,
)
from anyops.core.aliases import HostArray
from anyops.core.dtypes import FLOATING
from anyops.core.shapes import Shape, has_large_array
from anyops.core.task import Arrays, KernelResult, Runner, Task
from anyops.core.triangle import Triangle
from anyops.engine.cpu.dispatch import MIN_LOGICAL_COUNT
from anyops.engine.cpu.host import get_cpu_runner, host
from anyops.engine.cpu.ufuncs import UFUNCS
from anyops.engine.cuda.backend import CudaBackend
from anyops.frameworks.torch.autograd import EngineCall, WithPullback
from anyops.frameworks.torch.numpy_views import (
    call_on_views,
    can_view_as_numpy,
    is_traced,
    materialize,
)
from anyops.frameworks.torch.operator import can_call_engine
from anyops.frameworks.torch.transforms import TransformableOperator
from anyops.portable import guards, matrices
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode
from anyops.portable.opaque import OpaqueCall

_NATIVE_TRUTH = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}
_REAL = {torch.float32, torch.float64}
_WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
_MAX_NATIVE_SIZE = 4096
_MAX_NATIVE_TRIANGLE_SIZE = 65_536
_LU_PANEL_WIDTH = 64


def _is_small_ufunc(task: Task, shapes: Sequence[Any], dtype: str) -> bool:
    """Return whether the body is one of PyTorch's operators, and cheaper than views for NumPy."""
    if task.routine not in UFUNCS or (any(task.axes.operands) and dtype not in FLOATING):
        return False
    sizes = list(map(math.prod, shapes))
    return all(isinstance(size, int) and 0 < size <= _MAX_NATIVE_SIZE for size in sizes)


@cache
def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _records_gradient(tensors: Sequence[Tensor]) -> bool:
    return _any_requires_grad(*tensors) and torch.is_grad_enabled()


def _detach(x: Tensor) -> Tensor:
    if not (torch.compiler.is_exporting() and (x.is_floating_point() or x.is_complex())):
        return x.detach()
    # An exported graph loses `detach`, but no derivative passes through integers.
    return x.resolve_conj().contiguous().flatten().view(torch.int32).view(x.dtype).view(x.shape)


def _symmetrize_tangent(x: Tensor) -> Tensor:
    """Return the values of `x`, with the Hermitian part of its forward-mode tangent.

    `cholesky_ex` reads one triangle and has a Hermitian gradient, but its forward derivative
    assumes a Hermitian tangent.
    """
    if torch.compiler.is_exporting():  # Its graphs keep neither `detach` nor untracked writes.
        finite = torch.where(x.isfinite(), x, 0)
        zero = finite - _detach(finite)
    elif forward_ad._current_level >= 0:
        # `x - x.detach()` would keep NaN from the unread triangle. `linearize` folds constants:
        # it would miss a write through `zero.detach()`, and make a plain `x.clone()` a leaf.
        zero = x + x.new_empty(()).zero_()
        with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
            zero.zero_()
    else:
        return x
    return x + (zero.mH - zero) / 2  # `zero` has the value 0 and the tangent of `x`.


def _has_gradient(x: Tensor) -> bool:
    while torch._C._functorch.is_batchedtensor(x):  # It hides `requires_grad`.
        x = torch._C._functorch.get_unwrapped(x)
    return (x.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_exporting()


def _is_mapped_over_nothing(x: Tensor) -> bool:
    size = torch.func.debug_unwrap(x).numel()
    return isinstance(size, int) and size == 0 and x.numel() > 0


def _can_call_opaquely(task: Task, tensors: Sequence[Tensor]) -> bool:
    """Without a pullback, a derivative belongs to PyTorch's factors, whose signs may differ."""
    needs_replay = (
        task.pullback is None
        and task.dtypes[0] in FLOATING
        and (
            torch.is_grad_enabled()
            or torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        )
    )
    return not needs_replay and can_call_engine(tensors)


class TorchBackend(Backend):
    plans_by_type = True
    differentiates_bodies = True

    def __init__(self, xp: Any) -> None:
        # The forms that `jacobian(vectorize=True)` can batch.
        views = {"matrix_transpose": lambda x: x.transpose(-1, -2), "broadcast_to": Tensor.expand}
        views["conj"] = lambda x: x.conj().resolve_conj()
        super().__init__(Patched(xp, concat=torch.cat, **views))

    @cached_property
    def _cuda_backend(self) -> "TorchCudaBackend":
        return TorchCudaBackend(self.xp)

    def cholesky(self, x: Tensor) -> Any:
        return guards.cholesky_in_range(self, self._factor_cholesky, x)

    def _factor_cholesky(self, x: Tensor) -> Tensor:
        if not (is_traced() or (x.requires_grad and torch.is_grad_enabled())):
            factor, info = torch.linalg.cholesky_ex(x)
            return matrices.fill_failed(self, factor, info != 0)  # type: ignore[no-any-return]
        x = _symmetrize_tangent(x)
        factor, info = torch.linalg.cholesky_ex(x)
        failed = (info != 0) | ~self.diagonal(factor).isfinite().all(-1)
        # A failed factor would make its gradient NaN.
        if self.try_evaluate_any(failed) is not False:
            identity = matrices.identity_like(self, x)
            factor = torch.linalg.cholesky_ex(torch.where(failed[..., None, None], identity, x)).L
        if factor.is_complex():
            # The phases are zero. Their derivative cancels the anti-Hermitian part of the gradient.
            diagonal = self.diagonal(factor)[..., None, :]
            factor = factor * (1 - 1j * (diagonal.imag / diagonal.real))
        return matrices.fill_failed(self, factor, failed)  # type: ignore[no-any-return]

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        kind = "cpu" if x.is_cpu else x.device.type
        if x.is_cuda and is_truncated_by_tf32(x):
            return multiply_in_double_precision(x, y)
        is_available = kind == "cpu" or torch.amp.is_autocast_available(kind)
        if not (is_available and torch.is_autocast_enabled(kind)):
            return x @ y
        with torch.autocast(kind, enabled=False):  # The result's precision is promised.
            return x @ y

    def integer_matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return multiply_integers(x, y) if x.is_cuda else x @ y

    def lu_factor(self, x: Tensor) -> tuple[Tensor, Tensor]:
        factor = partial(guards.factor_in_range, self, self._factor_in_panels)
        if _has_gradient(x):
            return guards.factor_with_finite_gradient(self, factor, x)
        return factor(x)

    def _factor_in_panels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """After `torch.set_num_threads`, MKL hangs or is wrong for a stack with more columns."""
        row_count, column_count = x.shape[-2:]
        is_static = isinstance(row_count, int) and isinstance(column_count, int)
        if not (x.is_cpu and is_static and column_count > _LU_PANEL_WIDTH):
            return torch.linalg.lu_factor_ex(x)[:2]  # type: ignore[no-any-return]
        width = min(row_count, _LU_PANEL_WIDTH)
        panel, pivots = torch.linalg.lu_factor_ex(x[..., :width])[:2]
        right = self.swap_rows(x[..., width:], pivots, reverse=False)
        diagonal_block, lower = panel[..., :width, :], panel[..., width:, :]
        upper = torch.linalg.solve_triangular(
            diagonal_block, right[..., :width, :], upper=False, unitriangular=True
        )
        top = torch.cat([diagonal_block, upper], -1)
        if row_count == width:
            return top, pivots
        trailing, swaps = self._factor_in_panels(right[..., width:, :] - self.matmul(lower, upper))
        bottom = torch.cat([self.swap_rows(lower, swaps, reverse=False), trailing], -1)
        return torch.cat([top, bottom], -2), torch.cat([pivots, swaps + width], -1)

    def qr(self, x: Tensor, mode: QRMode) -> tuple[Tensor | None, Tensor]:
        # An exported graph loses `detach`, and the derivative of `R` needs `Q`.
        is_differentiable = mode == "r" and torch.compiler.is_exporting()
        q, r = torch.linalg.qr(x, "reduced" if is_differentiable else mode)
        return None if mode == "r" else q, r

    def solve_triangular(
        self, a: Tensor, b: Tensor, *, upper: bool, adjoint: bool, unit_diagonal: bool
    ) -> Any:
        a = a.mH.resolve_conj() if adjoint else a
        solve = partial(
            torch.linalg.solve_triangular, upper=upper != adjoint, unitriangular=unit_diagonal
        )
        if not unit_diagonal:
            solve = partial(guards.substitute_in_range, self, solve)
        if _has_gradient(a) or _has_gradient(b):
            return guards.substitute_with_finite_gradient(self, solve, a, b, unit_diagonal)
        return solve(a, b)

    def prepare(self, task: Task, shapes: Sequence[Shape], dtype: str) -> Runner:
        select_cpu_runner = get_cpu_runner(task, shapes, dtype)
        describe_call = cache(partial(OpaqueCall.describe, task, dtype))
        is_logical = task.routine is not None and not any(task.axes.operands)
        has_real_kernel = is_logical and has_large_array(shapes, MIN_LOGICAL_COUNT)
        select_logical_runner = cache(partial(host.prepare, task, shapes, dtype))
        select_cuda_runner = cache(partial(self._cuda_backend.prepare, task, shapes, dtype))
        native: Callable[..., Tensor] | None = None
        if _is_small_ufunc(task, shapes, dtype):
            native = partial(self.logical, task.routine or "") if is_logical else self.matmul

        def run_on_cuda(*tensors: Tensor) -> Arrays:
            return select_cuda_runner()(*map(materialize, tensors))

        def run(*tensors: Tensor) -> Arrays:
            is_plain = can_view_as_numpy(tensors)
            if is_plain and native and not _records_gradient(tensors):
                return (native(*tensors),)
            if is_plain and has_real_kernel and all(x.dtype in _REAL for x in tensors):
                return call_on_views(select_logical_runner(), *tensors)
            if is_plain and (tuned := select_cpu_runner()):
                if not _records_gradient(tensors):
                    return call_on_views(tuned, *tensors)
                forward: Runner = partial(call_on_views, tuned)
            elif can_launch_on(tensors):
                if not _records_gradient(tensors):
                    return run_on_cuda(*tensors)
                forward = run_on_cuda
            elif dtype in FLOATING and not is_logical and _can_call_opaquely(task, tensors):
                *outputs, failed, invalid = EngineCall.apply(self, describe_call(), *tensors)
                result = KernelResult(tuple(outputs), failed, invalid)
                return self.raise_on_failure(task, result, tensors)
            else:
                return self.run(task, *tensors)
            if task.pullback is None:
                return self.run(task, *tensors)
            return WithPullback.apply(self, task, forward, *tensors)  # type: ignore[no-any-return]

        return run

    def evaluate_with_pullback(
        self,
        body: Callable[..., KernelResult],
        pullback: Callable[..., Arrays],
        x: Tensor,
        options: Mapping[str, object],
    ) -> KernelResult:
        functions = (partial(function, self, **options) for function in (body, pullback))
        *outputs, failed = TransformableOperator.apply(*functions, x)
        return KernelResult(tuple(outputs), failed)

    def pull_back(self, task: Task, needs_gradient: Sequence[bool], *arrays: Tensor) -> Arrays:
        if can_launch_on(arrays) and not _records_gradient(arrays):
            return Backend.pull_back(
                self._cuda_backend, task, needs_gradient, *map(materialize, arrays)
            )
        return super().pull_back(task, needs_gradient, *arrays)

    def run(self, task: Task, *arrays: Tensor) -> Arrays:
        for name, x in zip(task.operands, arrays, strict=True):
            if x.layout != torch.strided:
                raise TypeError(f"{task.name}: {name} is a sparse tensor. Pass {name}.to_dense()")
        devices = {name: x.device for name, x in zip(task.operands, arrays, strict=True) if x.ndim}
        if len(set(devices.values())) > 1:
            received = " and ".join(f"{name} on {device}" for name, device in devices.items())
            raise ValueError(f"{task.name}: the operands must be on one device, got {received}")
        # PyTorch has few kernels for wide unsigned dtypes, and int64 gives the same low bits.
        signed = [x.long() if x.dtype in _WIDE_UNSIGNED else x for x in arrays]
        if task.axes.shares_batch and any(map(_is_mapped_over_nothing, arrays)):
            # PyTorch cannot map arithmetic on a 0-d tensor over an empty batch.
            outputs = tuple(x[0] for x in task.evaluate(self, *(x[None] for x in signed)).outputs)
        else:
            outputs = self.raise_on_failure(task, task.evaluate(self, *signed), arrays)
        return tuple(map(self.cast, outputs, task.dtypes))

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def dtype_name(self, dtype: Any) -> str:
        return _get_dtype_name(dtype)

    def default_dtype(self, kind: str, device: Any) -> str:
        return "int64" if kind == "indexing" else self.dtype_name(torch.get_default_dtype())

    def nearest_dtype(self, name: str, device: Any) -> str:
        on_mps = device is not None and torch.device(device).type == "mps"
        return {"float64": "float32", "complex128": "complex64"}.get(name, name) if on_mps else name

    def from_numpy(self, x: HostArray, device: Any) -> Tensor:
        return torch.from_numpy(x.copy()).to(device)

    def try_evaluate_any(self, mask: Tensor) -> bool | None:
        if mask.is_meta or is_fake(mask) or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return None
        try:
            return bool(mask.any())
        except RuntimeError:  # Under vmap.
            return None

    def logical(self, name: str, *arrays: Tensor) -> Any:
        # PyTorch would promote mixed dtypes first, and lacks some kernels for the rarer ones.
        is_native = arrays[0].dtype == arrays[-1].dtype in _NATIVE_TRUTH
        return getattr(torch, name)(*(arrays if is_native else map(Tensor.bool, arrays)))

    def has_derivative(self, x: Tensor) -> bool:
        return is_traced() or _has_gradient(x)

    def stop_gradient(self, x: Tensor) -> Tensor:
        return _detach(x)

    def diagonal(self, x: Tensor) -> Tensor:
        return x.diagonal(0, -2, -1)

    def row_order(self, rows: Tensor, pivots: Tensor, *, inverse: bool) -> Tensor:
        # PyTorch applies swaps only to give a whole permutation matrix.
        lu = pivots.new_zeros((), dtype=torch.float32).expand(
            *pivots.shape[:-1], rows.shape[0], pivots.shape[-1]
        )
        permutation = torch.lu_unpack(lu, pivots.int(), unpack_data=False)[0]
        return permutation.argmax(-1 if inverse else -2)

    def take_rows(self, x: Tensor, order: Tensor) -> Tensor:
        return x.gather(-2, order[..., None].expand(*order.shape, x.shape[-1]))

    def triangle_range(
        self, triangle: Triangle, entry_range: range, dtype: str, device: Any
    ) -> Any:
        rows, cols = triangle.rows, triangle.cols
        if rows * cols <= _MAX_NATIVE_TRIANGLE_SIZE and 0 < len(entry_range) == triangle.size:
            create = torch.triu_indices if triangle.upper else torch.tril_indices
            indices = create(rows, cols, triangle.offset, device=device)
            return indices if dtype == "int64" else self.cast(indices, dtype)
        device = torch.get_default_device() if device is None else torch.device(device)
        if device.type != "cpu" or is_traced():
            return super().triangle_range(triangle, entry_range, dtype, device)
        return torch.from_numpy(host.triangle_range(triangle, entry_range, dtype, None))

    def repeat_positions(self, ends: Tensor, total: int) -> Tensor:
        return torch.searchsorted(ends, self.arange(total, ends.device), right=True)


class TorchCudaBackend(CudaBackend, TorchBackend):
    """For plain tensors on one GPU, whose operations autograd need not record."""

    differentiates_bodies = False
    memory = TorchMemory()

    def get_ordinal(self, x: Tensor) -> int:
        return x.get_device()
