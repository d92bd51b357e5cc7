"""A trend and a seasonal cycle for each pixel of a (time, lat, lon) cube with gaps, Zarr to Zarr.

Each pixel has its own missing observations, so each has its own least squares problem.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from tqdm.dask import TqdmCallback

import anyops

TERMS = ["intercept", "trend", "cos1", "sin1", "cos2", "sin2"]


def compute_years(times: xr.DataArray) -> np.ndarray:
    return ((times - times[0]) / np.timedelta64(1, "D")).values / 365.25


def build_design(years: np.ndarray) -> np.ndarray:
    harmonics = [f(2 * np.pi * k * years) for k in (1, 2) for f in (np.cos, np.sin)]
    return np.stack([np.ones_like(years), years, *harmonics], axis=-1)


@anyops.vectorize("(m)->(n),(n)")
def fit_pixel(series, *, design):
    """Return the coefficients and their standard errors, or NaN if the data do not fix them."""
    term_count, weights = design.shape[1], np.where(np.isfinite(series), 1.0, 0.0)
    coefficients, residuals, rank = anyops.lstsq(design, series, weights)
    # The covariance of the coefficients is variance * R⁻¹ R⁻ᵀ.
    r = anyops.qr(weights[:, None] * design, mode="r").R
    inverse = anyops.solve_triangular(r, np.eye(term_count), upper=True, on_error="nan")
    degrees_of_freedom = weights.sum() - term_count
    variance = residuals / np.where(degrees_of_freedom > 0, degrees_of_freedom, np.nan)
    errors = np.sqrt(variance * (inverse**2).sum(axis=1))
    return tuple(np.where(rank == term_count, x, np.nan) for x in (coefficients, errors))


def fit_cube(source: Path, target: Path) -> None:
    cube = xr.open_zarr(source, consolidated=False).signal
    design = build_design(compute_years(cube.time))
    coefficients, errors = xr.apply_ufunc(
        partial(fit_pixel, design=design),
        cube,
        input_core_dims=[["time"]],
        output_core_dims=[["term"], ["term"]],
        dask="allowed",
    )
    fit = xr.Dataset({"coefficient": coefficients, "standard_error": errors}, {"term": TERMS})
    # Zarr needs even chunks.
    fit = fit.chunk(dict(zip(coefficients.dims, coefficients.data.chunksize, strict=True)))
    with TqdmCallback(desc="fitting"):
        fit.to_zarr(target, consolidated=False)


def make_cube(path: Path, shape: tuple[int, int, int]) -> None:
    """Write observations every 16 days, of which a third are missing, and all over some pixels."""
    rng, chunks = da.random.default_rng(0), (-1, 128, 128)
    times = xr.DataArray(xr.date_range("2015-01-01", periods=shape[0], freq="16D"), dims="time")
    coefficients = rng.standard_normal((len(TERMS), *shape[1:]), chunks=chunks)
    signal = da.tensordot(build_design(compute_years(times)), coefficients, 1)
    signal += 0.1 * rng.standard_normal(shape, chunks=chunks)
    is_missing = rng.random(shape, chunks=chunks) < 1 / 3
    is_missing |= rng.random(shape[1:], chunks=chunks[1:]) < 0.05
    data = da.where(is_missing, np.nan, signal).rechunk(chunks)
    cube = xr.Dataset({"signal": (("time", "lat", "lon"), data)}, {"time": times.values})
    cube.to_zarr(path, consolidated=False)


def compare_with_polyfit(source: Path) -> None:
    """Time a straight line through each pixel's observations, which both libraries can fit."""
    cube = xr.open_zarr(source, consolidated=False).signal
    years = compute_years(cube.time)
    cube = cube.assign_coords(time=years).persist()
    series = cube.transpose(..., "time").data
    lines = {
        "anyops.lstsq": anyops.lstsq(np.vander(years, 2), series, da.isfinite(series), vector=True)[
            0
        ],
        "xarray polyfit": cube.polyfit("time", 1, skipna=True).polyfit_coefficients.data,
    }
    results = []
    for name, line in lines.items():
        results.append(line.compute())  # The first run also compiles.
        start = time.perf_counter()
        line.compute()
        print(f"{name:<22}{time.perf_counter() - start:.2f} s")
    difference = np.nanmax(abs(results[0] - np.moveaxis(results[1], 0, -1)))
    print(f"largest difference    {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=(184, 384, 384), metavar=("time", "lat", "lon")
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "cube.zarr"), Path(directory, "fit.zarr")
        make_cube(source, tuple(args.shape))
        fit_cube(source, target)
        trend = xr.open_zarr(target, consolidated=False).sel(term="trend").compute()
        fit_count = int(trend.coefficient.count())
        print(f"pixels with a fit     {fit_count:,} of {trend.coefficient.size:,}")
        print(f"median trend error    {float(trend.standard_error.median()):.4f} per year")
        compare_with_polyfit(source)


if __name__ == "__main__":
    main()
