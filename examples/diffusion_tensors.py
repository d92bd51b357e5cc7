"""Fit a diffusion tensor to each voxel of a simulated MRI volume, and map its anisotropy.

One vectorized function takes a voxel from its raw signal to its fractional anisotropy.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import anyops

DIRECTION_COUNT = 30
B_VALUE = 1.0  # In ms/µm², so diffusivities are in µm²/ms.
AXIAL_DIFFUSIVITY, RADIAL_DIFFUSIVITY, TISSUE_DIFFUSIVITY = 1.7, 0.3, 0.8
COMPONENT_INDICES = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])


def make_design_matrix():
    """Return the map from a tensor's six components and log S0 to the log of each signal."""
    height = (np.arange(DIRECTION_COUNT) + 0.5) / DIRECTION_COUNT
    angle, radius = np.arange(DIRECTION_COUNT) * np.pi * (3 - 5**0.5), np.sqrt(1 - height**2)
    x, y, z = np.pad([radius * np.cos(angle), radius * np.sin(angle), height], [(0, 0), (2, 0)])
    terms = np.stack([x * x, 2 * x * y, 2 * x * z, y * y, 2 * y * z, z * z], axis=-1)
    return np.column_stack([-B_VALUE * terms, np.ones_like(x)])


DESIGN = make_design_matrix()
PROJECTION = DESIGN @ anyops.pinv(DESIGN)


@anyops.vectorize("(m)->(),(),(3)")
def fit_voxel(signal):
    """Return the fractional anisotropy, the mean diffusivity and the main direction."""
    log_signal = np.log(np.maximum(signal, 1e-6))
    # The logarithm amplifies the noise of a weak signal, so a first fit provides weights.
    weights = np.exp(2 * PROJECTION @ log_signal)
    components = anyops.lstsq(DESIGN, log_signal, weights).solution
    values, vectors = anyops.eigh(np.take(components, COMPONENT_INDICES))
    values = np.maximum(values, 1e-6)
    mean = values.mean()
    anisotropy = np.sqrt(1.5 * np.sum((values - mean) ** 2) / np.sum(values**2))
    return anisotropy, mean, vectors[:, -1]


def simulate_volume(shape, noise_level=0.025):
    """Return signals with Rician noise for a ring and three bundles, and their directions."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")
    radius, directions = np.hypot(x, y), np.zeros((*shape, 3))
    is_ring = np.abs(radius - 0.7) < 0.13
    directions[is_ring] = np.stack([-y, x, 0 * z], axis=-1)[is_ring] / radius[is_ring, None]
    directions[(np.abs(y) < 0.1) & (radius < 0.5)] = 1, 0, 0
    directions[np.hypot(x, np.abs(y) - 0.33) < 0.14] = 0, 0, 1
    isotropic = np.where(directions.any(axis=-1), RADIAL_DIFFUSIVITY, TISSUE_DIFFUSIVITY)
    rows, cols = np.triu_indices(3)
    components = directions[..., rows] * directions[..., cols]
    components *= AXIAL_DIFFUSIVITY - RADIAL_DIFFUSIVITY
    components[..., rows == cols] += isotropic[..., None]
    signal, rng = np.exp(components @ DESIGN[:, :6].T), np.random.default_rng(0)
    real, imag = rng.normal(0, noise_level, (2, *signal.shape))
    return np.hypot(signal + real, imag), directions


def plot_slice(path, anisotropy, diffusivity, direction):
    from matplotlib.figure import Figure

    figure, index = Figure(figsize=(9, 3), layout="constrained"), anisotropy.shape[2] // 2
    panels = {
        "Mean diffusivity (µm²/ms)": diffusivity[:, :, index],
        "Fractional anisotropy": anisotropy[:, :, index],
        "Direction (red x, green y, blue z)": (
            np.abs(direction[:, :, index]) * anisotropy[:, :, index, None]
        ).clip(0, 1),
    }
    for axes, (title, image) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        artist = axes.imshow(image.swapaxes(0, 1), cmap="gray", vmin=0, vmax=1, origin="lower")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
        if image.ndim == 2:
            figure.colorbar(artist, shrink=0.8)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(96, 96, 48), metavar=("X", "Y", "Z"))
    parser.add_argument("--plot", type=Path, help="draw the middle slice here")
    args = parser.parse_args()
    signal, directions = simulate_volume(args.shape)
    fit_voxel(signal)  # The first call compiles.
    start = time.perf_counter()
    anisotropy, diffusivity, direction = fit_voxel(signal)
    seconds, is_fiber = time.perf_counter() - start, directions.any(axis=-1)
    cosines = np.abs(np.vecdot(direction, directions))[is_fiber].clip(0, 1)
    print(f"voxels                  {anisotropy.size:,} in {seconds:.3f} s")
    print(f"anisotropy in fibers    {np.median(anisotropy[is_fiber]):.3f}")
    print(f"anisotropy elsewhere    {np.median(anisotropy[~is_fiber]):.3f}")
    print(f"direction error         {np.degrees(np.median(np.arccos(cosines))):.1f} degrees")
    if args.plot:
        plot_slice(args.plot, anisotropy, diffusivity, direction)


if __name__ == "__main__":
    main()
