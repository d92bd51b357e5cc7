"""The one primitive behind every operator, with its batching and its derivatives.

An operator's JVP is a linear call whose transpose is the call of the declared pullback. A call
without a pullback is differentiated through its native function, or a kernel through its operator.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from anyops.core.aliases import Array
from anyops.core.shapes import Shape
from anyops.core.task import Arrays, KernelResult
from anyops.frameworks.jax.tracing import broadcasting, vary_with
from anyops.portable.backend import Backend
from anyops.portable.opaque import MappedAxes, OpaqueCall, replace_selected

type Body = Callable[..., KernelResult]

primitive = Primitive("anyops")
primitive.multiple_results = True


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    backend: Backend
    native: Body
    """The function in JAX's operators and other calls."""
    opaque: OpaqueCall | None = None
    vjp: Callable[..., list[Array]] | None = None
    """Of a JVP, whose operands are tangents and then residuals: its transpose."""
    tangent_count: int = 0
    output_types: Sequence[Any] = ()
    """Of a JVP, so that reverse mode need not trace it."""
    has_masks: bool = True
    operator: Callable[..., Any] | None = None
    """Of a kernel: an operator that gives valid results for it, and whose derivative it takes."""

    def __repr__(self) -> str:
        return str(self.opaque or "jvp")

    def evaluate_flat(self, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(self.native(*arrays))

    def compute_mask_shapes(self, arrays: Sequence[Array]) -> Sequence[Shape | None]:
        assert self.opaque
        shapes = self.opaque.task.compute_mask_shapes([x.shape for x in arrays])
        return shapes if self.has_masks else (None, None)

    def complete_masks(self, masks: Sequence[Array | None], arrays: Arrays) -> list[Array | None]:
        """Return the masks that the call's type has, of which a body may give more or fewer."""
        return [
            None if shape is None else jnp.zeros(shape, bool) if x is None else x
            for x, shape in zip(masks, self.compute_mask_shapes(arrays), strict=True)
        ]

    def bind(self, *arrays: Array) -> KernelResult:
        outputs = primitive.bind(*arrays, call=self)
        is_present = [shape is not None for shape in self.compute_mask_shapes(arrays)]
        count = len(outputs) - sum(is_present)
        masks = replace_selected([None, None], is_present, outputs[count:])
        return KernelResult(tuple(outputs[:count]), *masks)


@lru_cache(1024)
def create_call(backend: Backend, opaque: OpaqueCall, *, has_masks: bool = True) -> Call:
    def evaluate(*arrays: Array) -> KernelResult:
        outputs, *masks = opaque.task.evaluate(backend, *arrays)
        return KernelResult(outputs, *call.complete_masks(masks, arrays))

    call = Call(backend, jax.jit(broadcasting(evaluate)), opaque, has_masks=has_masks)
    return call


def _infer_types(*types: Any, call: Call) -> Any:
    """Return the types of the results and the masks, without tracing the native function."""
    if not call.opaque:
        return call.output_types
    shapes = call.opaque.compute_result_shapes([x.shape for x in types])
    outputs = [*zip(shapes, call.opaque.task.dtypes, strict=True)]
    outputs += [(shape, "bool") for shape in call.compute_mask_shapes(types) if shape is not None]
    scalar = _infer_common_scalar(tuple(types))
    return [
        scalar.update(
            shape=shape,
            dtype=jax.dtypes.canonicalize_dtype(dtype),
            sharding=NamedSharding(scalar.sharding.mesh, PartitionSpec(*[None] * len(shape))),
        )
        for shape, dtype in outputs
    ]


def _infer_common_scalar(types: tuple[Any, ...]) -> Any:
    """Return the type of a scalar that varies under `shard_map` wherever one of `types` does."""
    return jax.make_jaxpr(lambda *xs: reduce(vary_with, xs, jnp.zeros(())))(*types).out_avals[0]


def _create_zeros(aval: Any) -> Array:
    zero = ad.instantiate_zeros(ad.Zero(aval.update(dtype=jnp.dtype("float32"))))
    return zero.astype(aval.dtype)  # Typed as `aval` is under `shard_map`.


def _bind_pullback(
    call: Call,
    needs_gradient: Sequence[bool],
    types: Sequence[Any],
    cotangents: Sequence[Array | None],
    values: Sequence[Array | None],
) -> list[Array]:
    """`types` and `values` are for the operands and then the results; `None` is an unread value."""
    assert call.opaque
    count = len(needs_gradient)
    # Pullbacks follow PyTorch's complex convention, the conjugate of JAX's.
    cotangents = [
        _create_zeros(aval) if x is None else jnp.conj(x)
        for x, aval in zip(cotangents, types[count:], strict=True)
    ]
    # An array that exists anyway stands for an unread one at no cost.
    by_type = {jax.typeof(x): x for x in values if x is not None}
    filled = [
        by_type.get(aval, _create_zeros(aval)) if x is None else x
        for x, aval in zip(values, types, strict=True)
    ]
    pullback = create_call(call.backend, call.opaque.derive_pullback(needs_gradient))
    gradients = primitive.bind(*cotangents, *filled[count:], *filled[:count], call=pullback)
    return list(map(jnp.conj, gradients))


def _compute_jvp(primals: Arrays, tangents: Arrays, *, call: Call) -> Any:
    is_perturbed = [
        not isinstance(dx, ad.Zero) and jnp.issubdtype(x.dtype, jnp.inexact)
        for x, dx in zip(primals, tangents, strict=True)
    ]
    task, tangents = call.opaque and call.opaque.task, (*compress(tangents, is_perturbed),)
    pullback_task = task if task and task.pullback else None
    types = _infer_types(*map(jax.typeof, primals), call=call)
    zeros = [ad.Zero(x.to_tangent_aval()) for x in types]
    is_variable = [
        jnp.issubdtype(x.dtype, jnp.inexact)
        and not (pullback_task and i in pullback_task.constants)
        for i, x in enumerate(types)
    ]
    if not (tangents and any(is_variable)):
        return primitive.bind(*primals, call=call), zeros
    if pullback_task:
        outputs = primitive.bind(*primals, call=call)
        values = (*primals, *outputs[: len(pullback_task.dtypes)])
        derivatives = _bind_jvp(call, values, tangents, is_perturbed, is_variable)
        return outputs, replace_selected(zeros, is_variable, derivatives)

    def evaluate(*xs: Array) -> list[Array]:
        function = call.operator or call.evaluate_flat
        return jax.tree.leaves(function(*replace_selected(primals, is_perturbed, xs)))

    # The results too must come from this function, whose factors may differ by signs.
    outputs, derivatives = jax.jvp(evaluate, (*compress(primals, is_perturbed),), tangents)
    return outputs, replace_selected(zeros, is_variable, [*compress(derivatives, is_variable)])


def _bind_jvp(
    call: Call, values: Arrays, tangents: Arrays, is_perturbed: list[bool], is_variable: list[bool]
) -> Any:
    assert call.opaque
    task, types, count = call.opaque.task, list(map(jax.typeof, values)), len(tangents)
    output_types = [x.to_tangent_aval() for x in compress(types[len(is_perturbed) :], is_variable)]
    is_variable = is_variable[: len(task.dtypes)]

    def compute_vjp(cotangents: Arrays, residuals: Arrays) -> list[Array]:
        padded = replace_selected([None] * len(is_variable), is_variable, cotangents)
        known = replace_selected([None] * len(types), task.reads, residuals)
        return _bind_pullback(call, is_perturbed, types, padded, known)

    def compute_jvp(*arrays: Array) -> KernelResult:
        vjp = partial(compute_vjp, residuals=arrays[count:])
        transpose = jax.linear_transpose(vjp, tuple(map(_create_zeros, output_types)))
        return KernelResult(transpose(list(arrays[:count]))[0])

    jvp = Call(call.backend, broadcasting(compute_jvp), None, compute_vjp, count, output_types)
    return primitive.bind(*tangents, *compress(values, task.reads), call=jvp)


@broadcasting
def _transpose(cotangents: Arrays, *arrays: Array, call: Call) -> list[Array]:
    is_linear = list(map(ad.is_undefined_primal, arrays))
    known = [None if own else x for x, own in zip(arrays, is_linear, strict=True)]
    used = [None if isinstance(x, ad.Zero) else x for x in cotangents]
    if call.vjp and not any(is_linear[call.tangent_count :]):
        gradients = call.vjp(used, arrays[call.tangent_count :])
        return replace_selected([None] * len(arrays), is_linear, [*compress(gradients, is_linear)])
    operands = [
        _create_zeros(x.aval) if own else x for x, own in zip(arrays, is_linear, strict=True)
    ]
    if call.opaque and call.opaque.task.pullback:
        # The pullback to a linear operand is the same everywhere, so take it at zero.
        result_types = _infer_types(*map(jax.typeof, operands), call=call)
        values = [*operands, *map(_create_zeros, result_types[: len(call.opaque.task.dtypes)])]
        types, used = list(map(jax.typeof, values)), used[: len(values) - len(arrays)]
        gradients = _bind_pullback(call, is_linear, types, used, values)
    else:
        is_used = [x is not None for x in used]

        def evaluate(*xs: Array) -> list[Array]:
            outputs = call.evaluate_flat(*replace_selected(known, is_linear, xs))
            return list(compress(outputs, is_used))

        transpose = jax.linear_transpose(evaluate, *compress(operands, is_linear))
        gradients = transpose(list(compress(used, is_used)))
    return replace_selected([None] * len(arrays), is_linear, gradients)


def _batch(arrays: Arrays, axes: MappedAxes, *, call: Call) -> Any:
    if call.opaque and (aligned := call.opaque.align_mapped_axes(jnp, arrays, axes)):
        return call.opaque.locate_mapped_axes(primitive.bind(*aligned[0], call=call), aligned[1])
    outputs = jax.vmap(call.evaluate_flat, tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)


primitive.def_impl(lambda *arrays, call: call.evaluate_flat(*arrays))
primitive.def_abstract_eval(_infer_types)
ad.primitive_jvps[primitive] = _compute_jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
