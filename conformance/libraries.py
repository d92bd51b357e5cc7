"""Targets for the libraries that need more than the defaults, and the lookup by name."""

import math
import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .matrices import HostArray
from .target import Target


class NumPyTarget(Target):
    def store(self, x: HostArray, rng: np.random.Generator) -> Any:
        reversed_key: Any = (..., *[slice(None, None, -2)] * x.ndim)
        strided = np.zeros([2 * size for size in x.shape], x.dtype)[reversed_key]
        strided[...] = x
        layouts = (x, x.copy(order="F"), strided, x.astype(x.dtype.newbyteorder()))
        stored = layouts[rng.integers(len(layouts))]
        stored.flags.writeable = bool(rng.integers(2))
        return stored

    def to_numpy(self, x: Any) -> HostArray:
        return np.asarray(x)

    def describe_storage(self, x: Any) -> str:
        return f"{x.dtype.str}, strides {x.strides}" + ("" if x.flags.writeable else ", read-only")


@dataclass
class DaskTarget(Target):
    lazy = True
    computation_count: int = field(default=0, init=False)

    def from_numpy(self, x: HostArray) -> Any:
        return self.xp.from_array(x, chunks=-1)

    def store(self, x: HostArray, rng: np.random.Generator) -> Any:
        def split_axis(size: int) -> tuple[int, ...]:
            if size < 2:
                return (size,)
            boundaries = np.unique(rng.integers(1, size, rng.integers(3)))
            return tuple(np.diff([0, *boundaries, size]).tolist())

        return self.xp.from_array(x, chunks=tuple(split_axis(size) for size in x.shape))

    def describe_storage(self, x: Any) -> str:
        return f"chunks {x.chunks}"

    def settings(
        self, operands: Sequence[HostArray], rng: np.random.Generator | None
    ) -> AbstractContextManager[Any]:
        import dask

        config: dict[str, Any] = {"scheduler": self._run_graph}
        is_small_batch = operands and all(math.prod(x.shape[:-2]) <= 6 for x in operands)
        if rng is not None and is_small_batch and rng.integers(2):
            # A matrix larger than `array.chunk-size` runs on the tiled kernels.
            matrix_bytes = operands[0].itemsize * math.prod(operands[0].shape[-2:])
            config["array.chunk-size"] = max(matrix_bytes // 2, 32)
        configured: AbstractContextManager[Any] = dask.config.set(config)
        return configured

    def index_options(self, rows: int, rng: np.random.Generator | None) -> dict[str, Any]:
        chunks = None if rng is None else 1 + rows**2 // int(rng.integers(3, 12))
        return {"xp": self.xp, "chunks": chunks}

    def computations(self) -> int:
        return self.computation_count

    def _run_graph(self, *args: Any, **options: Any) -> Any:
        import dask

        self.computation_count += 1
        return dask.get(*args, **options)


class TorchTarget(Target):
    def to_numpy(self, x: Any) -> HostArray:
        return np.asarray(x.numpy(force=True))


class CuPyTarget(Target):
    def from_numpy(self, x: HostArray) -> Any:
        with self.device or nullcontext():  # cupy.asarray has no device parameter.
            return self.xp.asarray(x)

    def to_numpy(self, x: Any) -> HostArray:
        return np.asarray(x.get())


class NdonnxTarget(Target):
    def to_numpy(self, x: Any) -> HostArray:
        return np.asarray(x.unwrap_numpy())


class CubedTarget(Target):
    hides_values = True

    def store(self, x: HostArray, rng: np.random.Generator) -> Any:
        chunk_shape = tuple(max(math.ceil(size / rng.integers(1, 3)), 1) for size in x.shape)
        return self.xp.asarray(x, chunks=chunk_shape)

    def describe_storage(self, x: Any) -> str:
        return f"chunks {x.chunks}"


class MlxTarget(Target):
    def from_numpy(self, x: HostArray) -> Any:
        # Without a dtype, MLX narrows float64.
        return self.xp.asarray(x, dtype=self.xp.float64 if x.dtype == np.float64 else None)


class MarrayTarget(Target):
    def to_numpy(self, x: Any) -> HostArray:
        if x.mask.any():
            raise ValueError("the result has masked entries, though no operand had any")
        return np.asarray(x.data)


class SparseTarget(Target):
    def to_numpy(self, x: Any) -> HostArray:
        return np.asarray(x if isinstance(x, np.generic) else x.todense())


SHORT_NAMES: dict[str, tuple[str, type[Target]]] = {
    "numpy": ("numpy", NumPyTarget),
    "dask": ("dask.array", DaskTarget),
    "torch": ("torch", TorchTarget),
    "jax": ("jax.numpy", Target),
    "cupy": ("cupy", CuPyTarget),
    "ndonnx": ("ndonnx", NdonnxTarget),
    "cubed": ("cubed", CubedTarget),
    "mlx": ("mlx.core", MlxTarget),
    "marray": ("marray:numpy", MarrayTarget),
    "sparse": ("sparse", SparseTarget),
}


def load_target(name: str, device: str | None = None) -> Target:
    """Return the target for a short name, a namespace's import path, or `module:object`."""
    path, target_class = SHORT_NAMES.get(name) or (name, dict(SHORT_NAMES.values()).get(name))
    resolved = pkgutil.resolve_name(path)
    target = resolved if isinstance(resolved, Target) else (target_class or Target)(resolved)
    if device is not None:
        target = replace(target, device=target.find_device(device))
    # Convert an array now, so that an invalid target raises once instead of failing each check.
    target.to_numpy(target.sample)
    return target
