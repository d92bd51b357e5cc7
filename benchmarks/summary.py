"""The summary table and the plot of a benchmark run."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.measure import compute_speedup
from benchmarks.suites import MAIN_OPERATORS


def format_table(rows: Sequence[dict[str, Any]], interfaces: Sequence[str]) -> str:
    """Tabulate the geometric mean and minimum speed-up by suite and interface, in Markdown."""
    lines = [["Suite", "Cases", *interfaces], ["---"] * (2 + len(interfaces))]
    for suite, members in groupby(rows, lambda row: row["suite"]):
        suite_rows = list(members)
        ratios = (
            [ratio for row in suite_rows if (ratio := compute_speedup(row, x))] for x in interfaces
        )
        cells = (f"{geometric_mean(x):.2f} ({min(x):.2f})" if x else "" for x in ratios)
        lines.append([suite, str(len(suite_rows)), *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot_speedups(rows: Sequence[dict[str, Any]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    stacks = [
        row for row in rows if row["suite"] in ("cholesky", "stacks", "medium") and row["count"]
    ]
    for op, marker in zip(MAIN_OPERATORS, "osD^v<>PX*", strict=True):
        points = [
            (row["n"], ratio)
            for row in stacks
            if row["op"] == op and (ratio := compute_speedup(row, "numpy"))
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), label=op, marker=marker, s=26, alpha=0.85)
    axes.axhline(1, color="black", linewidth=1)
    axes.axhline(2, color="grey", linewidth=1, linestyle="--")
    axes.set(
        xscale="log", yscale="log", xlabel="matrix size n", ylabel="speed-up over the fastest peer"
    )
    axes.set_title("30 MB NumPy stacks, float32 and float64")
    axes.set_xticks(ticks := [2**power for power in range(1, 10)], map(str, ticks))
    axes.set_yticks(ticks := [1, 2, 4, 8, 16, 32], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
