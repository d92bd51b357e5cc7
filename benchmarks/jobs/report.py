"""The printed figures and the plot of the jobs."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.jobs.measure import JobTiming

_PEER_LABELS = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "jax": "jitted JAX",
    "numba": "Numba loop",
    "scikit-learn": "scikit-learn",
}


def format_timing(timing: JobTiming) -> str:
    job, own, peers = timing.job, timing.interface_seconds, timing.peer_seconds
    best = min(peers[name] for name in job.libraries)
    speedups = [f"{name} {best / seconds:.1f}×" for name, seconds in own.items()]
    speedups += [f"over {name} {peers[name] / own['numpy']:.1f}×" for name in job.others]
    times = ", ".join(
        f"{name} {x * 1e3:.1f}" for name, x in {"anyops": own["numpy"], **peers}.items()
    )
    return (
        f"{job.title}, {job.arrays[0].dtype} (target {job.target}×)\n"
        f"  {', '.join(speedups)}; ms: {times}"
    )


def plot_speedups(timings: Sequence[JobTiming], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    labels = [f"{x.job.title.rsplit(',', 1)[0]}, {x.job.arrays[0].dtype}" for x in timings]
    for (peer, label), marker in zip(_PEER_LABELS.items(), "osD^P", strict=True):
        rows = [row for row, x in enumerate(timings) if peer in x.peer_seconds]
        ratios = [
            timings[i].peer_seconds[peer] / timings[i].interface_seconds["numpy"] for i in rows
        ]
        axes.scatter(ratios, rows, label=label, marker=marker, s=30, alpha=0.85, zorder=2)
    axes.set(xscale="log", xlabel="time of the peer over that of anyops, on two cores")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(timings)), labels)
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.grid(color="0.9")
    figure.legend(loc="outside upper center", ncols=len(_PEER_LABELS), frameon=False)
    figure.savefig(path, dpi=110)
