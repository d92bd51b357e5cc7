"""Run `python -m benchmarks.jobs --seed N`. The seed draws the sizes. Linux only."""

import argparse
import os
import re
from itertools import product
from pathlib import Path

from benchmarks.fresh import run_in_new_process
from benchmarks.jobs.measure import JOBS, make_job, measure_new_process, time_job
from benchmarks.jobs.report import format_timing, plot_speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", default="", help="a regular expression on 'job dtype'")
    parser.add_argument(
        "--interfaces",
        nargs="*",
        choices=("dask", "torch", "compile", "jax", "jit"),
        default=["dask", "torch", "jit"],
        help="besides NumPy",
    )
    parser.add_argument("--plot", type=Path, help="draw the speed-up over each peer here")
    arguments, timings = parser.parse_args(), []
    # Otherwise two of JAX's own factorizations in one program can deadlock XLA's thread pool.
    os.environ.setdefault("PJRT_NPROC", str(max(os.process_cpu_count() or 1, 4)))
    for name, dtype in product(JOBS, ("float64", "float32")):
        if re.search(arguments.k, f"{name} {dtype}"):
            timings.append(time_job(make_job(name, dtype, arguments.seed), arguments.interfaces))
            print(format_timing(timings[-1]), flush=True)
            print(" ", run_in_new_process(measure_new_process, name, dtype, arguments.seed))
    if arguments.plot:
        plot_speedups(timings, arguments.plot)


if __name__ == "__main__":
    main()
