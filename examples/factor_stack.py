"""Factor a stack of covariance matrices of any size, from Zarr through Dask back to Zarr."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from tqdm.dask import TqdmCallback

import anyops

CHUNK_BYTES = 16 << 20
LAPACK_THRESHOLD = 30


def covariances(count: int, n: int) -> da.Array:
    """Random matrices of the form `v vᵀ + I`."""
    chunk = max(CHUNK_BYTES // (8 * n * n), 1)
    vectors = da.random.default_rng(0).standard_normal((count, n, 1), chunks=(chunk, n, 1))
    return vectors * vectors.swapaxes(1, 2) + np.eye(n)


def save(x: da.Array, path: Path, title: str) -> None:
    # Random digits do not compress, and no chunk is empty, so trying either would only cost time.
    store = zarr.create_array(
        path,
        shape=x.shape,
        chunks=x.chunksize,
        dtype=x.dtype,
        compressors=None,
        config={"write_empty_chunks": True},
    )
    with TqdmCallback(desc=title):
        da.store(x, store, lock=False)


def residuals(x: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """`‖x - L Lᵀ‖ / (n eps ‖x‖)` for each matrix, without anyops."""
    error, size = (np.einsum("kij,kij->k", z, z) for z in (x - factor @ factor.mT.copy(), x))
    return np.sqrt(error / size) / (x.shape[-1] * np.finfo(x.dtype).eps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="the stack's size (default: 2)")
    parser.add_argument("--n", type=int, default=16, help="the matrix size (default: 16)")
    parser.add_argument("--folder", help="where to keep the two stores until the end")
    args = parser.parse_args()
    if not (0 < args.gigabytes < np.inf and args.n > 0):
        parser.error("--gigabytes and --n must be positive")
    count = max(int(args.gigabytes * 1e9 / (8 * args.n**2)), 1)

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        source, target = Path(folder, "covariances.zarr"), Path(folder, "factors.zarr")
        save(covariances(count, args.n), source, "making")

        start = time.perf_counter()
        x = da.from_zarr(source)
        save(anyops.cholesky(x), target, "factoring")
        seconds = time.perf_counter() - start

        with TqdmCallback(desc="checking"):
            each = da.map_blocks(
                residuals, x, da.from_zarr(target), drop_axis=(1, 2), meta=np.ones(0)
            )
            worst = each.max().compute()

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    print(f"factored     {count:,} matrices of {args.n}×{args.n} ({x.nbytes / 1e9:.1f} GB)")
    print(f"time         {seconds:.1f} s")
    print(f"throughput   {count / seconds:,.0f} matrices/s, {x.nbytes / seconds / 1e6:,.0f} MB/s")
    print(f"peak memory  {peak:.0f} MiB")
    print(f"residual     {worst:.2f} n·eps at worst (LAPACK accepts {LAPACK_THRESHOLD})")
    if not worst < LAPACK_THRESHOLD:
        sys.exit("The residual is too large.")


if __name__ == "__main__":
    main()
