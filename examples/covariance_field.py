"""Log-likelihoods under a (time, lat, lon, d, d) covariance field, from Zarr to Zarr.

Cells over land are NaN, and a few covariances are singular to within rounding.
"""

import argparse
import math
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import anyops

CELL = ("time", "lat", "lon")


def log_likelihood(covariance, anomaly):
    """The Gaussian log-density of each cell's anomaly, and the jitter that its matrix needed."""
    factor, jitter = anyops.cholesky_jitter(covariance, rtol=1e-12, on_error="nan")
    whitened = anyops.solve_triangular(factor, anomaly, upper=False, vector=True)
    constant = anomaly.shape[-1] * math.log(2 * math.pi)
    return -(constant + anyops.cholesky_logdet(factor) + (whitened**2).sum(axis=-1)) / 2, jitter


def score(source: Path, target: Path) -> None:
    field = xr.open_zarr(source, consolidated=False)
    # "allowed" hands over the Dask arrays as they are, even with their matrix axes split.
    likelihood, jitter = xr.apply_ufunc(
        log_likelihood,
        field.covariance,
        field.anomaly,
        input_core_dims=[["row", "col"], ["row"]],
        output_core_dims=[[], []],
        dask="allowed",
    )
    scores = xr.Dataset({"log_likelihood": likelihood, "jitter": jitter, "failed": jitter.isnull()})
    # Zarr needs even chunks, which operands with different chunks need not give.
    scores.chunk(dict(zip(CELL, likelihood.data.chunksize, strict=True))).to_zarr(
        target, consolidated=False
    )


def make_field(path: Path, shape: tuple[int, int, int], d: int) -> None:
    rng, chunks = da.random.default_rng(0), (1, -1, -1, -1, -1)
    samples = rng.standard_normal((*shape, d, 2 * d), chunks=chunks)
    is_flat = rng.random((*shape, 1, 1), chunks=chunks) < 0.002
    samples = da.where(is_flat & (np.arange(2 * d) >= d - 1), 0, samples)  # Rank d - 1.
    is_land = np.random.default_rng(1).random((*shape[1:], 1, 1)) < 0.3
    covariance = da.where(is_land, np.nan, anyops.matmul(samples, samples.swapaxes(-1, -2)))
    field = xr.Dataset(
        {
            "covariance": ((*CELL, "row", "col"), covariance),
            "anomaly": ((*CELL, "row"), samples.sum(axis=-1)),
        }
    )
    field.compute().to_zarr(path, consolidated=False)  # In memory, so that Zarr picks the chunks.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(24, 90, 180), metavar=CELL)
    parser.add_argument("--d", type=int, default=6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "field.zarr"), Path(folder, "scores.zarr")
        make_field(source, tuple(args.shape), args.d)
        score(source, target)
        scores = xr.open_zarr(target, consolidated=False).compute()
        print(
            "chunks in the store ",
            xr.open_zarr(source, consolidated=False).covariance.data.chunksize,
        )
    print(f"cells                {scores.failed.size:,}")
    print(f"failed (land)        {int(scores.failed.sum()):,}")
    print(f"needed jitter        {int((scores.jitter > 0).sum()):,}")
    print(f"mean log-likelihood  {float(scores.log_likelihood.mean()):.3f}")


if __name__ == "__main__":
    main()
