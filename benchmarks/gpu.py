"""Time anyops on CUDA tensors against the fastest of PyTorch, CuPy and jitted JAX.

Run `python -m benchmarks.gpu`. It prints a line for each operator, size and dtype.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import cupy
import cupyx.scipy.linalg
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import torch

import anyops

STACK_BYTES = 128 << 20
MEASUREMENT_SECONDS = 0.01


def invert_cholesky_with_jax(factor):
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return jax.scipy.linalg.cho_solve((factor, True), identity)


def make_kalman_update(solve_definite):
    """Return the update of a state `x` with covariance `p` by a measurement `z` of `h @ x`."""

    def update(x, p, z, h, r):
        projected = h @ p
        gain = solve_definite(projected @ h.mT + r, projected).mT
        return x + gain @ (z - h @ x), p - gain @ projected

    return update


def solve_definite_with_anyops(s, b):
    return anyops.cholesky_solve(anyops.cholesky(s, on_error="nan"), b, on_error="nan")


def solve_definite_with_jax(s, b):
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(s), True), b)


def make_kalman_contenders():
    vectorize = anyops.vectorize("(n,1),(n,n),(m,1),(m,n),(m,m)->(n,1),(n,n)")
    return {
        "anyops": vectorize(make_kalman_update(solve_definite_with_anyops)),
        "torch": make_kalman_update(lambda s, b: torch.linalg.solve_ex(s, b).result),
        "cupy": make_kalman_update(cupy.linalg.solve),
        "jax": make_kalman_update(solve_definite_with_jax),
    }


def make_contenders(name):
    """Return each library's function. None of them checks for failures, which would synchronize."""
    if name == "kalman":
        return make_kalman_contenders()
    libraries = {
        "cholesky": (
            torch.linalg.cholesky_ex,
            cupy.linalg.cholesky,
            partial(jnp.linalg.cholesky, symmetrize_input=False),
        ),
        "solve": (torch.linalg.solve_ex, cupy.linalg.solve, jnp.linalg.solve),
        "inv": (torch.linalg.inv_ex, cupy.linalg.inv, jnp.linalg.inv),
        "lu_factor": (torch.linalg.lu_factor_ex, None, jax.scipy.linalg.lu_factor),
        "lu_solve": (
            torch.linalg.lu_solve,
            None,
            lambda lu, pivots, b: jax.scipy.linalg.lu_solve((lu, pivots - 1), b),
        ),
        "cholesky_solve": (
            lambda factor, b: torch.cholesky_solve(b, factor),
            None,
            lambda factor, b: jax.scipy.linalg.cho_solve((factor, True), b),
        ),
        "solve_triangular": (
            partial(torch.linalg.solve_triangular, upper=False),
            partial(cupyx.scipy.linalg.solve_triangular, lower=True),
            partial(jax.scipy.linalg.solve_triangular, lower=True),
        ),
        "cholesky_inverse": (torch.cholesky_inverse, None, invert_cholesky_with_jax),
        "slogdet": (torch.linalg.slogdet, cupy.linalg.slogdet, jnp.linalg.slogdet),
        "eigh": (torch.linalg.eigh, cupy.linalg.eigh, jnp.linalg.eigh),
        "matmul": (torch.matmul, cupy.matmul, partial(jnp.matmul, precision="highest")),
    }[name]
    options = {} if name in ("lu_factor", "slogdet", "matmul", "eigh") else {"on_error": "nan"}
    if name == "solve_triangular":
        options["upper"] = False
    contenders = zip(("torch", "cupy", "jax"), libraries, strict=True)
    return {
        "anyops": partial(getattr(anyops, name), **options),
        **{library: function for library, function in contenders if function},
    }


def make_operands(name, n, dtype):
    """Return tensors, of which the stack of n×n matrices has `STACK_BYTES`."""
    dtype = getattr(torch, dtype)
    count = STACK_BYTES // (n * n * dtype.itemsize)

    def draw(*shape):
        return torch.randn(count, *shape, dtype=dtype, device="cuda")

    def draw_definite(size):
        noise = draw(size, size)
        return (noise + noise.mT) / (2 * size) + 4 * torch.eye(size, dtype=dtype, device="cuda")

    torch.manual_seed(0)
    if name == "kalman":
        m = max(n // 2, 1)
        return draw(n, 1), draw_definite(n), draw(m, 1), draw(m, n), draw_definite(m)
    first = draw(n, n) if name in ("solve", "inv", "lu_factor", "slogdet") else draw_definite(n)
    if name == "lu_solve":
        steps = torch.arange(1, n + 1, device="cuda")
        pivots = steps + torch.randint(1 << 30, (count, n), device="cuda") % (n + 1 - steps)
        return first, pivots.int(), draw(n, 1)
    if name == "matmul":
        return first, draw(n, n)
    return (first, draw(n, 1)) if "solve" in name else (first,)


def measure_milliseconds(function, operands):
    """Return the median time of a call, over rounds of calls that are enqueued back to back."""

    def time_round(call_count):
        start = time.perf_counter()
        for _ in range(call_count):
            result = function(*operands)
        jax.block_until_ready(result)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / call_count

    time_round(1)
    call_count = int(MEASUREMENT_SECONDS / time_round(1)) + 1
    return 1e3 * statistics.median(time_round(call_count) for _ in range(3))


def measure_first_call(case):
    """Return the seconds that tracing and compiling take, and leave the kernel in the cache."""
    function, operands = make_contenders(case[0])["anyops"], make_operands(*case)
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*operands)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_case(case, libraries):
    operands, contenders = make_operands(*case), make_contenders(case[0])
    torch.cuda.synchronize()
    times = {"copy": measure_milliseconds(torch.clone, [max(operands, key=torch.numel)])}
    for library in filter(contenders.__contains__, libraries):
        function, own = contenders[library], operands
        if library == "cupy":
            own = list(map(cupy.from_dlpack, operands))
        elif library == "jax":
            function, own = jax.jit(function), list(map(jnp.from_dlpack, operands))
        try:
            times[library] = measure_milliseconds(function, own)
        except RuntimeError as error:
            if library == "anyops":
                raise
            print(f"{library} fails on {case}: {str(error).splitlines()[0]}")
    return times


def main():
    names = "cholesky solve inv lu_factor lu_solve cholesky_solve solve_triangular kalman eigh"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operators", nargs="+", default=names.split())
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 8, 16, 32, 64, 128])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--libraries", nargs="+", default=["torch", "cupy", "jax"])
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile kernels")
    parser.add_argument("--json", type=Path, help="also write all times here")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    cases, records = list(product(args.operators, args.sizes, args.dtypes)), []
    with TemporaryDirectory() as cache_directory:
        os.environ["ANYOPS_CACHE_DIR"] = cache_directory
        with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
            first_calls = list(pool.map(measure_first_call, cases))
        print(torch.cuda.get_device_name())
        for case, first_call in zip(cases, first_calls, strict=True):
            times = measure_case(case, ["anyops", *args.libraries])
            best = min(filter(times.__contains__, args.libraries), key=times.get)
            print(
                *case,
                f"{times[best] / times['anyops']:.2f}x: {times['anyops']:.3f} ms,",
                f"{best} {times[best]:.3f}, copy {times['copy']:.3f}, first {first_call:.1f} s",
                flush=True,
            )
            records.append({"case": case, "first_call_seconds": first_call, **times})
            if args.json:
                args.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
