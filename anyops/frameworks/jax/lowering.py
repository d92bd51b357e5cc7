"""Lower a call to a callback into the engine, where that is possible and faster."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from anyops.core.aliases import Array
from anyops.core.dtypes import FLOATING
from anyops.engine.cpu.buffers import is_worth_callback
from anyops.engine.cuda.dispatch import IS_ENABLED
from anyops.engine.cuda.fusion import compute_dense_strides
from anyops.engine.cuda.launch import Launch
from anyops.engine.cuda.runners import narrow_pivots, select_fused_body
from anyops.frameworks.jax import ffi
from anyops.frameworks.jax.primitive import Call, primitive
from anyops.portable.opaque import OpaqueCall


def has_cuda_backend() -> bool:
    return IS_ENABLED and "cuda" in jax.local_devices()[0].client.platform_version


def _get_engine_call(context: Any, call: Call) -> OpaqueCall | None:
    """Return `None` for a JVP, in an export, and for operands narrowed since x64 was turned off."""
    if not call.opaque or context.module_context.lowering_parameters.for_export:
        return None
    pairs = zip(context.avals_in, call.opaque.task.operand_dtypes, strict=True)
    return call.opaque if all(x.dtype == own or own not in FLOATING for x, own in pairs) else None


def _is_local(context: Any) -> bool:
    """Return whether the operands are whole on each device, so that a callback gathers nothing."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # Under `shard_map`.
        return all(size == 1 or x in axes.manual_axes for x, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", None) == 1


def _can_partition(call: OpaqueCall, shapes: Sequence[Any]) -> bool:
    """XLA divides a callback only along batch axes that all of its arrays have."""
    return call.has_uniform_batch(shapes) and bool(call.task.axes.batches(shapes)[0])


def _lower_function(function: Callable[..., Any], context: Any, values: Sequence[Any]) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _lower_native(context: Any, *values: Any, call: Call) -> Any:
    return _lower_function(call.evaluate_flat, context, values)


def _map_matrices(call: Call, device_count: int, *arrays: Array) -> list[Array]:
    """Give each device one matrix at a time, since two batched LAPACK calls can deadlock."""
    batch = arrays[0].shape[:-2]
    shard_count = math.gcd(batch[0], device_count) if isinstance(batch[0], int) else 1
    step_count = math.prod(batch) // shard_count
    steps = [x.reshape(shard_count, step_count, *x.shape[-2:]).swapaxes(0, 1) for x in arrays]
    outputs = jax.lax.map(lambda matrices: call.evaluate_flat(*matrices), steps)
    return [x.swapaxes(0, 1).reshape(*batch, *x.shape[2:]) for x in outputs]


def _lower_cpu(context: Any, *values: Any, call: Call) -> Any:
    opaque, shapes = _get_engine_call(context, call), [x.shape for x in context.avals_in]
    is_local = _is_local(context)
    if opaque and is_local and (function := ffi.create_direct_function(call, context)):
        return _lower_function(function, context, values)
    if (
        opaque
        and (is_local or _can_partition(opaque, shapes))
        and is_worth_callback(opaque, shapes)
    ):
        return ffi.lower_callback(call, context, values, is_partitioned=not is_local)
    kernel = call.opaque if call.opaque and call.opaque.is_kernel else None
    is_exported = context.module_context.lowering_parameters.for_export
    if is_exported and kernel and kernel.has_uniform_batch(shapes) and len(shapes[0]) > 2:
        device_count = getattr(context.module_context.axis_context, "num_devices", 1)
        return _lower_function(partial(_map_matrices, call, device_count), context, values)
    return _lower_native(context, *values, call=call)


def _lower_cuda(context: Any, *values: Any, call: Call) -> Any:
    opaque, shapes = _get_engine_call(context, call), [x.shape for x in context.avals_in]
    is_possible = has_cuda_backend() and _is_local(context)
    if not (opaque and is_possible and opaque.is_itemwise(shapes)):
        return _lower_native(context, *values, call=call)
    task, devices = opaque.task, jax.local_devices()

    @cache
    def get_launch(ordinal: int) -> Launch | None:
        fused = select_fused_body(task, shapes, opaque.dtype, ordinal)
        layouts = tuple(map(compute_dense_strides, shapes))
        return fused.get_launch(layouts, has_dense_masks=True) if fused else None

    if not get_launch(devices[0].local_hardware_id):
        return _lower_native(context, *values, call=call)
    operand_count, result_count = len(shapes), len(task.dtypes)

    def launch_kernel(execution: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        device = devices[execution.device_ordinal if len(devices) > 1 else 0]
        launch = get_launch(device.local_hardware_id)
        assert launch
        addresses = list(map(_get_address, (*inputs[:operand_count], *outputs)))
        # The kernel may have more masks than the call, or fewer.
        addresses += [0] * launch.array_count
        launch(_get_stream(execution), addresses[: launch.array_count])

    def call_kernel(*arrays: Array) -> Any:
        masks = [jnp.zeros(x.shape, bool) for x in context.avals_out[result_count:]]
        aliases = {operand_count + i: result_count + i for i in range(len(masks))}
        callback = buffer_callback(launch_kernel, context.avals_out, input_output_aliases=aliases)
        return callback(*narrow_pivots(call.backend, task, arrays), *masks)

    return _lower_function(call_kernel, context, values)


def _get_address(buffer: Any) -> int:
    return int(buffer.__cuda_array_interface__["data"][0])


def _get_stream(execution: Any) -> int:
    return int(execution.stream)


mlir.register_lowering(primitive, _lower_native)
mlir.register_lowering(primitive, _lower_cpu, platform="cpu")
mlir.register_lowering(primitive, _lower_cuda, platform="cuda")
