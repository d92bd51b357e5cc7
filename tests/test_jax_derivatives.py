"""JAX's derivatives come from each operator's declared pullback."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from calls import FLOATING, call, parts
from support import assert_close

import anyops
from anyops.calls.declaration import declarations
from anyops.core.declaration import calls_by_name


@pytest.mark.parametrize("name", [name for name in FLOATING if "solve" not in name])
def test_both_modes_come_from_the_declared_pullback(name, monkeypatch):
    arrays, options = call(name, (), 2)
    operator = declarations[anyops.operators[name]]
    operator = operator.without_last_operand or operator
    result, pullback = anyops.vjp(anyops.operators[name], *arrays, **options)
    ones = tuple(map(np.ones_like, parts(result)))
    expected = 2 * pullback(ones if len(ones) > 1 else ones[0])[0]

    def double_gradients(*args, **options):
        return tuple(x if x is None else 2 * x for x in operator.pullback(*args, **options))

    monkeypatch.setitem(calls_by_name, name, operator)  # `replace` registers the copy.
    doubled = replace(operator, pullback=double_gradients)
    options = (anyops.operators[name].__kwdefaults__ or {}) | options

    def compute_loss(x):
        return sum(part.sum() for part in parts(doubled(x, *arrays[1:], **options)))

    @jax.jit
    def compute_derivatives(x):
        return jax.grad(compute_loss)(x), jax.jvp(compute_loss, (x,), (x,))[1]

    assert_close(compute_derivatives(arrays[0]), (expected, np.vdot(expected, arrays[0])))


@pytest.mark.parametrize("name", ["cholesky_solve", "lu_solve", "lu_unpack_grad", "matmul"])
def test_gradient_of_the_last_operand_alone(name):
    op, (arrays, _) = anyops.operators[name], call(name)
    result, pullback = anyops.vjp(op, *arrays)
    (gradient,) = jax.vjp(partial(op, *arrays[:-1]), arrays[-1])[1](result)
    assert_close(gradient, pullback(result)[-1])


def test_a_constant_output_has_a_zero_derivative():
    (lu, pivots), _ = call("lu_unpack")

    def compute_permutation(lu):
        return anyops.lu_unpack(lu, pivots, unpack_ludata=False).P

    assert_close(jax.jvp(compute_permutation, (lu,), (lu,))[1], 0 * lu)
    assert_close(jax.vjp(compute_permutation, lu)[1](lu)[0], 0 * lu)


def test_integer_operands_have_no_derivative():
    x = np.arange(4).reshape(2, 2)
    gradient = jax.grad(lambda x: 1.0 * anyops.matmul(x, x).sum(), allow_int=True)(x)
    assert gradient.dtype == jax.dtypes.float0


@pytest.mark.parametrize("shape", [((0,), 3, 2), ((2,), 0, 2), ((2,), 3, 0)], ids=str)
@pytest.mark.parametrize("name", ["cholesky", "cholesky_solve", "lu_factor", "matmul"])
def test_gradient_of_empty_operands(name, shape):
    op, (arrays, _) = anyops.operators[name], call(name, shape[0], shape[1], r=shape[2])
    result, pullback = anyops.vjp(op, *arrays)
    gradients = jax.vjp(lambda *x: parts(op(*x))[0], *arrays)[1](parts(result)[0])
    assert_close(gradients, pullback(result))


@pytest.mark.parametrize("name", FLOATING)
def test_export_of_values_and_a_gradient_with_a_symbolic_batch(name):
    arrays, options = call(name, (5,))
    op, (count,) = partial(anyops.operators[name], **options), jax.export.symbolic_shape("count")
    specs = [jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype) for x in arrays]
    if name not in ("lu_solve", "lu_unpack") and len(arrays) > 1:  # The first operand broadcasts.
        arrays = (arrays[0][0], arrays[1])
        specs[0] = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)

    def compute_loss(*arrays):
        outputs = tuple(parts(op(*arrays)))
        return sum(x.sum() for x in outputs), outputs

    differentiate = jax.jit(lambda *x: jax.grad(compute_loss, has_aux=True)(*x)[::-1])
    result, pullback = anyops.vjp(anyops.operators[name], *arrays, **options)
    ones = tuple(map(np.ones_like, parts(result)))
    values, actual = jax.export.export(differentiate)(*specs).call(*arrays)
    assert_close(values, result, 1e-10)
    assert_close(actual, pullback(ones if len(ones) > 1 else ones[0])[0], 1e-10)
