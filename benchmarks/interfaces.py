"""A function as a zero-argument call, on operands converted to one library's arrays beforehand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import torch

jax.config.update("jax_enable_x64", True)

type Call = Callable[[], Any]
type OutputSelector = Callable[[Any], Any]
"""Returns the output whose gradient is timed. It is also used as the cotangent."""

_DASK_CHUNK_COUNT = 4


def unpack_outputs(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def chunk_batch(item_count: int | None, x: Any) -> da.Array:
    length = -(-len(x) // _DASK_CHUNK_COUNT) if len(x) == item_count else -1
    return da.from_array(x, (length, *[-1] * (x.ndim - 1)))


def bind_operands(
    interface: str,
    function: Callable[..., Any],
    arrays: Sequence[Any],
    item_count: int | None = None,
    select_output: OutputSelector | None = None,
) -> Call:
    """With `select_output`, the call returns the gradients from PyTorch's or JAX's autodiff."""
    match interface:
        case "numpy":
            return partial(function, *arrays)
        case "dask":
            lazy = _convert_arrays(partial(chunk_batch, item_count), arrays)
            return lambda: dask.persist(*unpack_outputs(function(*lazy)))
        case "torch":
            return _make_torch_call(function, arrays, select_output)
        case "compile":
            compiled = torch.compile(lambda *args: function(*args), dynamic=False)
            call = _make_torch_call(compiled, arrays, select_output)
            call()  # Excludes compilation from the trial run.
            return call
    return _make_jax_call(function, arrays, select_output, jit=interface == "jit")


def _convert_arrays(convert: Callable[[Any], Any], arrays: Sequence[Any]) -> list[Any]:
    return [convert(x) if isinstance(x, np.ndarray) else x for x in arrays]


def _make_torch_call(
    function: Callable[..., Any], arrays: Sequence[Any], select_output: OutputSelector | None
) -> Call:
    tensors = _convert_arrays(torch.from_numpy, arrays)
    if not select_output:
        return partial(function, *tensors)
    inputs = [x.requires_grad_() for x in tensors if x.dtype != torch.int32]

    def compute_gradient() -> Any:
        value = select_output(function(*tensors))
        return torch.autograd.grad(value, inputs, value.detach())

    return compute_gradient


def _make_jax_call(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    select_output: OutputSelector | None,
    *,
    jit: bool,
) -> Call:
    def run_forward(*operands: Any) -> Any:
        result = function(*operands)
        return select_output(result), result

    def compute_gradient(*operands: Any) -> Any:
        # The result is returned too, or XLA would eliminate work that the other libraries do.
        value, pullback, result = jax.vjp(run_forward, *operands, has_aux=True)
        return [x for x in pullback(value) if x.dtype != jax.dtypes.float0], result

    program = compute_gradient if select_output else function
    operands = _convert_arrays(jnp.asarray, arrays)
    if jit and isinstance(operands[0], int):  # A size must be static.
        program, operands = partial(program, *operands), []
    if jit:
        program = jax.jit(program)
        program.lower(*operands).compile()  # Excludes compilation from the trial run.
    if select_output:
        return lambda: jax.block_until_ready(program(*operands))[0]
    return lambda: jax.block_until_ready(program(*operands))
