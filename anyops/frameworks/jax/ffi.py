"""Custom calls to the CPU engine's handlers for XLA's foreign function interface."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from anyops.core.aliases import Array
from anyops.core.task import KernelResult
from anyops.engine.cpu.host import host
from anyops.engine.cpu.xla.abi import read_minor_version
from anyops.engine.cpu.xla.callback import Callback, create_callback_handler
from anyops.engine.cpu.xla.direct import create_direct_handler
from anyops.engine.cuda.runners import narrow_pivots
from anyops.frameworks.jax.primitive import Call

_CALLBACK_TARGET = "anyops_callback"
_SHARDED_TARGET = "anyops_sharded_callback"


@cache
def _register_target(name: str, address: int) -> None:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    if name == _SHARDED_TARGET:
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


@cache
def _get_callback_handler() -> Any:
    return create_callback_handler(read_minor_version(jax.ffi.include_dir()))


def _reduce_to(x: Array, aval: Any) -> Array:
    """Sum a gradient, or combine a mask, over the batch axes that `aval` lacks."""
    padded = (1,) * (x.ndim - aval.ndim) + aval.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (jnp.any if x.dtype == bool else jnp.sum)(x, axes).reshape(aval.shape).astype(aval.dtype)


def create_direct_function(call: Call, context: Any) -> Callable[..., list[Array]] | None:
    """Return the call as one compiled kernel, or `None` if it is not short."""
    assert call.opaque
    task, shapes = call.opaque.task, [x.shape for x in context.avals_in]
    if not (handler := create_direct_handler(call.opaque, shapes, _get_callback_handler())):
        return None
    _register_target(handler.name, handler.address)
    program, mask_names = handler.body
    types = [jax.ShapeDtypeStruct(handler.batch + x.shape, x.dtype) for x in program.outputs]
    count = len(task.dtypes)

    def call_kernel(*arrays: Array) -> list[Array]:
        operands = map(jnp.astype, narrow_pivots(call.backend, task, arrays), task.operand_dtypes)
        outputs = jax.ffi.ffi_call(handler.name, types)(*operands)
        result = KernelResult((), **dict(zip(mask_names, outputs[count:], strict=True)))
        leaves = jax.tree.leaves([outputs[:count], call.complete_masks(result[1:], arrays)])
        return list(map(_reduce_to, leaves, context.avals_out))

    return call_kernel


def _create_sharding_rule(context: Any, batch: Sequence[int]) -> Any:
    """Tie the batch axes of all operands and results, and nothing else."""
    sizes, mappings = list(batch), []
    for aval in *context.avals_in, *context.avals_out:
        core = aval.shape[len(batch) :]
        factors = [*range(len(batch)), *range(len(sizes), len(sizes) + len(core))]
        sizes += core
        dims = [sdy.DimMappingAttr.get(factor_indices=[factor]) for factor in factors]
        mappings.append(sdy.TensorMappingAttr.get(dims))
    count = len(context.avals_in)
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes,
        operand_mappings=mappings[:count],
        result_mappings=mappings[count:],
        need_replication_factors=list(range(len(batch), len(sizes))),
        is_custom=True,
    )


def lower_callback(call: Call, context: Any, values: Sequence[Any], *, is_partitioned: bool) -> Any:
    """With `is_partitioned`, XLA runs the callback on each device's part of the batch."""
    assert call.opaque
    name, attributes = _SHARDED_TARGET if is_partitioned else _CALLBACK_TARGET, {}
    _register_target(name, ctypes.cast(_get_callback_handler(), ctypes.c_void_p).value)
    dtypes = [x.dtype for x in (*context.avals_in, *context.avals_out)]
    has_masks = [shape is not None for shape in call.compute_mask_shapes(context.avals_in)]
    callback = Callback(host, call.opaque, dtypes, has_masks)
    # The executable then owns the callback and runs synchronously, so none is pending at exit.
    context.module_context.add_host_callback(callback)
    if is_partitioned:
        batch: Any = call.opaque.task.axes.batches([x.shape for x in context.avals_in])[0]
        attributes["sdy.sharding_rule"] = _create_sharding_rule(context, batch)
        attributes["mhlo.frontend_attributes"] = mlir.ir_attribute(
            {"num_batch_dims": str(len(batch))}
        )
    lower = jax.ffi.ffi_lowering(name, extra_attributes=attributes)
    return lower(context, *values, key=np.int64(callback.key))
