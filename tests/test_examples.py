"""The programs in `examples/`, and every Python block in the manual."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
import xarray as xr
from support import ROOT, assert_close

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}


@pytest.mark.parametrize("page", [page for page in BLOCKS if BLOCKS[page]])
def test_page(page):
    names = {"__name__": "__page__"}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)


def test_factor_stack():
    command = [
        sys.executable,
        "-W",
        "error",
        ROOT / "examples/factor_stack.py",
        "--gigabytes",
        "0.05",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "24,414 matrices of 16×16" in printed
    assert 0 < float(re.search(r"residual +([\d.]+)", printed)[1]) < 30


def test_kalman(library):
    example = runpy.run_path(ROOT / "examples/kalman.py")
    arrays, _ = example["simulate_tracks"](track_count=40, step_count=3)
    expected = example["run_filter"](example["update_tracks_with_numpy"], *arrays)
    actual = example["run_filter"](example["update_track"], *map(library, arrays))
    assert_close(actual, expected, 1e-10)


def test_covariance_field(tmp_path):
    example = runpy.run_path(ROOT / "examples/covariance_field.py")
    example["make_field"](tmp_path / "field", (5, 30, 41), 6)
    example["score"](tmp_path / "field", tmp_path / "scores")
    field, scores = (
        xr.open_zarr(tmp_path / name, consolidated=False) for name in ("field", "scores")
    )
    covariance, anomaly, jitter = (
        field.covariance.values,
        field.anomaly.values,
        scores.jitter.values,
    )
    is_land = np.isnan(covariance).any(axis=(-1, -2))
    np.testing.assert_array_equal(scores.failed, is_land)
    np.testing.assert_array_equal(scores.log_likelihood.isnull(), is_land)
    is_flat = np.linalg.matrix_rank(covariance[~is_land], rtol=1e-13) < 6
    assert is_flat.any()
    np.testing.assert_array_equal(jitter[~is_land] > 0, is_flat)
    cell = tuple(np.argwhere(jitter == 0)[-1])
    expected = scipy.stats.multivariate_normal.logpdf(anomaly[cell], cov=covariance[cell])
    assert_close(scores.log_likelihood.values[cell], expected, 1e-10)


def test_seasonal_trend_matches_statsmodels(tmp_path):
    example = runpy.run_path(ROOT / "examples/seasonal_trend.py")
    example["make_cube"](tmp_path / "cube", (60, 7, 9))
    example["fit_cube"](tmp_path / "cube", tmp_path / "fit")
    cube, fit = (xr.open_zarr(tmp_path / x, consolidated=False).load() for x in ("cube", "fit"))
    design = example["build_design"](example["compute_years"](cube.time))
    is_empty = cube.signal.isnull().all("time").values
    assert is_empty.any()
    assert np.isnan(fit.to_dataarray().values[:, is_empty]).all()
    for pixel in map(tuple, np.argwhere(~is_empty)):
        expected = sm.OLS(cube.signal.values[:, *pixel], design, missing="drop").fit()
        actual = fit.coefficient.values[pixel], fit.standard_error.values[pixel]
        assert_close(actual, (expected.params, expected.bse), 1e-10)


def test_diffusion_tensors():
    example = runpy.run_path(ROOT / "examples/diffusion_tensors.py")
    signal, directions = example["simulate_volume"]((16, 16, 2), noise_level=0)
    anisotropy, diffusivity, direction = example["fit_voxel"](signal)
    is_fiber = directions.any(axis=-1)
    assert_close(anisotropy, is_fiber * 1.4 / np.sqrt(1.7**2 + 2 * 0.3**2), 1e-10)
    assert_close(diffusivity, np.where(is_fiber, 2.3 / 3, 0.8), 1e-10)
    assert_close(np.abs(np.vecdot(direction, directions)), 1.0 * is_fiber, 1e-10)
