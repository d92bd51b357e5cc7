"""What the tests share: the libraries, and a valid call of every array operator."""

import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import array_api_strict
import dask.array as da
import jax.numpy as jnp
import numpy as np
import torch
from calls import parts

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Library:
    name: str
    xp: Any
    from_numpy: Callable

    def __call__(self, x, dtype=None):
        return self.from_numpy(np.array(x, dtype=dtype))

    def floats(self, x):
        return self(x, "float64")


LIBRARIES = {
    library.name: library
    for library in (
        Library("numpy", np, np.asarray),
        Library("dask", da, lambda x: da.from_array(x, chunks=1 if 0 < x.size < 30 else -1)),
        Library("torch", torch, torch.from_numpy),
        Library("jax", jnp, jnp.asarray),
        Library("strict", array_api_strict, array_api_strict.asarray),
    )
}


def to_numpy(x):
    if isinstance(x, torch.Tensor):
        return x.numpy(force=True)
    if hasattr(x, "_array"):
        return np.from_dlpack(x)
    return np.asarray(x.compute(scheduler="sync") if isinstance(x, da.Array) else x)


def assert_close(actual, expected, tolerance=1e-12):
    for own, other in zip(parts(actual), parts(expected), strict=True):
        if other is None:
            assert own is None
        else:
            own, other = to_numpy(own), to_numpy(other)
            assert own.shape == other.shape
            np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


def run_python(code, **options):
    """Run code in a new interpreter, with warnings as errors, and give what it printed."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
