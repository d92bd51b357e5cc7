"""Keeping bodies traceable whatever the caller's settings and sharding."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from anyops.core.aliases import Array
from anyops.core.task import KernelResult
from anyops.portable.opaque import OpaqueCall


def broadcasting[F: Callable[..., Any]](function: F) -> F:
    """`function` under the standard's broadcasting rule, which users may have made stricter."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return cast(F, run)


def vary_with(x: Array, other: Array) -> Array:
    """Return `x`, typed under `shard_map` as varying wherever `other` does. XLA drops the sum."""
    return x + jnp.zeros_like(other, x.dtype, shape=())


def unify_sharding(body: Callable[..., KernelResult], *arrays: Array) -> KernelResult:
    """Evaluate `body` on operands that all vary alike, since a gradient has its operand's type."""
    return body(*(reduce(vary_with, (y for y in arrays if y is not x), x) for x in arrays))


def map_shards(call: OpaqueCall, body: Callable[..., KernelResult], *arrays: Array) -> Any:
    """Evaluate `body`, on each device's part of the batch if the sharding is explicit."""
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next((x.mesh for x in shardings if x.mesh.explicit_axes), None)
    if mesh is None:
        return body(*arrays)
    batches: list[Any] = call.task.axes.batches([x.shape for x in arrays])
    by_axis: dict[int, Any] = {}  # Counted from the last batch axis.
    names: set[str] = set()
    for sharding, batch in zip(shardings, batches, strict=True):
        for axis, entry in zip(range(-len(batch), 0), sharding.spec, strict=False):
            if entry and axis not in by_axis and names.isdisjoint(jax.tree.leaves(entry)):
                by_axis[axis] = entry
                names.update(jax.tree.leaves(entry))

    def create_spec(batch: tuple[int, ...]) -> PartitionSpec:
        sizes = enumerate(batch, -len(batch))
        return PartitionSpec(*(None if size == 1 else by_axis.get(axis) for axis, size in sizes))

    def select_sharding(x: Array, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(mesh, shardings[0].spec if x.shape == arrays[0].shape else spec)

    with jax.sharding.use_abstract_mesh(mesh):
        if not call.task.axes.shares_batch:
            return jax.sharding.auto_axes(body, out_sharding=PartitionSpec())(*arrays)
        in_specs = tuple(map(create_spec, batches))
        whole = create_spec(jnp.broadcast_shapes(*batches))
        mask_spec = whole if call.task.axes.sums_items else in_specs[0]
        out_specs = KernelResult(whole, mask_spec, mask_spec)  # type: ignore[arg-type]
        if not names:  # `vmap` may hide a sharded axis.
            result = jax.sharding.auto_axes(body, out_sharding=PartitionSpec())(*arrays)
        else:
            mapped = jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, axis_names=names)
            result = mapped(*map(jax.reshard, arrays, in_specs))
        outputs = tuple(jax.reshard(x, select_sharding(x, whole)) for x in result.outputs)
        return result._replace(outputs=outputs)
