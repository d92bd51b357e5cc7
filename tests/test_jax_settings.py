"""JAX beyond one device and its default settings."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from calls import FLOATING, call, parts
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import assert_close

import anyops


@pytest.mark.parametrize("name", FLOATING)
def test_rank_promotion_forbidden(name):
    (x, *others), options = call(name)
    op = partial(anyops.operators[name], **options)
    gradient = jax.jit(jax.grad(lambda x: sum(part.sum() for part in parts(op(x, *others)))))
    with jax.numpy_rank_promotion("raise"):  # An export traces every body on JAX's operators.
        (result_type,) = jax.export.export(gradient)(x).out_avals
    assert result_type.shape == x.shape


@pytest.mark.parametrize("name", FLOATING)
def test_shard_map(name):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    stacks, options = call(name, (2,), 2)
    index, count = -1 if name in ("slogdet", "lu_unpack") else 0, len(stacks)
    layouts = [[True] * count]
    if count > 1 and name != "lu_unpack":  # One side is shared by all devices.
        layouts += [[True] * (count - 1) + [False], [False] * (count - 1) + [True]]

    def evaluate(*arrays):
        return parts(anyops.operators[name](*arrays, **options))[index]

    @partial(jax.jit, static_argnums=0)
    def differentiate(specs, *arrays):
        sharded = jax.shard_map(evaluate, mesh=mesh, in_specs=specs, out_specs=P("batch"))
        value, pullback = jax.vjp(sharded, *arrays)
        return value, *(x for x in pullback(value) if x.dtype != jax.dtypes.float0)

    for layout in layouts:
        arrays = [x if is_split else x[0] for x, is_split in zip(stacks, layout, strict=True)]
        result, pullback = anyops.vjp(anyops.operators[name], *arrays, **options)
        value = parts(result)[index]
        cotangents = tuple(x if x is value else None for x in parts(result))
        gradients = pullback(cotangents if len(cotangents) > 1 else value)
        specs = tuple(P("batch") if is_split else P() for is_split in layout)
        expected = value, *(x for x in gradients if x is not None)
        assert_close(differentiate(specs, *arrays), expected, 1e-10)


@pytest.mark.parametrize("name", ["cholesky", "cholesky_jitter", "cholesky_solve"])
def test_an_eager_pullback_keeps_one_stack(name):
    arrays = [jnp.asarray(x) for x in call(name, (50,), 9, r=1)[0]]
    _, pullback = jax.vjp(anyops.operators[name], *arrays)
    stored = {x.unsafe_buffer_pointer(): x.nbytes for x in jax.tree.leaves(pullback)}
    if name == "cholesky_jitter":  # Its pullback also refers to the caller's own array.
        del stored[arrays[0].unsafe_buffer_pointer()]
    assert sum(stored.values()) < 1.5 * arrays[0].nbytes
