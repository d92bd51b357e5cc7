"""The calls to time for a case: anyops on each interface, and each peer."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import jax.numpy as jnp
import numpy as np
import torch

import anyops
from benchmarks import spectra
from benchmarks.interfaces import Call, bind_operands, chunk_batch, unpack_outputs
from benchmarks.peers import PEERS, ZERO_BASED_PIVOTS
from benchmarks.workloads import Case

INTERFACES = ("numpy", "torch", "jax", "jit", "dask")
OPTIONAL_INTERFACES = ("compile",)
"""Off by default, since inductor takes seconds for each case."""
_PEER_INTERFACES = {
    "numpy": "numpy",
    "scipy": "numpy",
    "torch": "torch",
    "inductor": "compile",
    "jax": "jit",
}
_SCIPY_SAMPLE_SIZE = 100


def _get_options(case: Case) -> dict[str, Any]:
    if case.op in spectra.OPTIONS:
        return dict(spectra.OPTIONS[case.op])
    return {"upper": False} if case.op == "solve_triangular" else {}


def _select_differentiated_output(case: Case, result: Any) -> Any:
    return unpack_outputs(result)[1 if case.op in ("slogdet", "lu_unpack") else 0]


def _bind_case(interface: str, case: Case, function: Callable[..., Any], arrays: list[Any]) -> Call:
    select_output = partial(_select_differentiated_output, case) if case.gradient else None
    return bind_operands(interface, function, arrays, case.count, select_output)


def _compute_vjp(case: Case, *arrays: Any) -> Any:
    result, pullback = anyops.vjp(anyops.operators[case.op], *arrays, **_get_options(case))
    value = _select_differentiated_output(case, result)
    cotangent = tuple(x if x is value else None for x in unpack_outputs(result))
    return [x for x in pullback(cotangent if len(cotangent) > 1 else value) if x is not None]


def make_anyops_call(interface: str, case: Case, arrays: list[Any]) -> Call:
    function: Callable[..., Any] = anyops.operators[case.op]
    options = _get_options(case)
    if case.op.endswith("indices"):
        options["xp"] = {"numpy": np, "torch": torch, "compile": torch, "dask": da}.get(
            interface, jnp
        )
    function = partial(function, **options) if options else function
    if interface == "compile":
        torch.compiler.reset()  # Dynamo stops compiling a function after a few variants.
    if case.gradient and interface in ("numpy", "dask"):
        function = partial(_compute_vjp, case)
    return _bind_case(interface, case, function, arrays)


def make_map_blocks_call(name: str, case: Case, arrays: list[Any]) -> Call:
    """Return a call that maps the peer `name` over the chunks that anyops gets on Dask."""
    if case.op.endswith("indices"):
        return lambda: dask.persist(*getattr(da, case.op)(*arrays))
    function, arrays = PEERS[name][case.op], _convert_pivots(name, case, arrays)
    # `map_blocks` aligns trailing axes, so pivots and weights are padded to the matrices' rank.
    rank = max(x.ndim for x in arrays)
    padded = [x[..., None] if len(x) == case.count and x.ndim < rank else x for x in arrays]
    lazy = [chunk_batch(case.count, x) for x in padded]

    def run_block(*blocks: Any) -> Any:
        operands = [
            x if x.ndim == y.ndim else x[..., 0] for x, y in zip(blocks, arrays, strict=True)
        ]
        if name == "torch":
            return _bind_case("torch", case, function, operands)()
        return function(*operands)

    # A block holds all outputs, so the peer does not pay for tasks that separate them.
    return lambda: da.map_blocks(run_block, *lazy, meta=np.empty((0,) * rank)).persist()


def _convert_pivots(name: str, case: Case, arrays: list[Any]) -> list[Any]:
    if name in ZERO_BASED_PIVOTS and case.op in ("lu_solve", "lu_unpack"):
        return [arrays[0], arrays[1] - 1, *arrays[2:]]
    return arrays


def make_peer_call(name: str, case: Case, arrays: list[Any]) -> Call | None:
    """Return the call of the peer `name`, or `None` if it does not support `case`."""
    function = PEERS["torch" if name == "inductor" else name].get(case.op)
    if function is None or (case.gradient and name not in ("torch", "inductor", "jax")):
        return None
    arrays = _convert_pivots(name, case, arrays)
    if name == "jax" and case.gradient and case.op == "cholesky_inverse":
        return None  # It deadlocks XLA on two cores.
    if name == "scipy" and _is_loop_too_slow(function, case, arrays):
        return None
    return _bind_case(_PEER_INTERFACES[name], case, function, arrays)


def _is_loop_too_slow(function: Callable[..., Any], case: Case, arrays: list[Any]) -> bool:
    """Most of SciPy's functions loop over a stack in Python, which can take minutes."""
    if not case.count or case.count < 10 * _SCIPY_SAMPLE_SIZE:
        return False
    sample = [x[:_SCIPY_SAMPLE_SIZE] if len(x) == case.count else x for x in arrays]
    function(*sample)
    start = time.perf_counter()
    function(*sample)
    return (time.perf_counter() - start) * case.count / _SCIPY_SAMPLE_SIZE > 0.2
