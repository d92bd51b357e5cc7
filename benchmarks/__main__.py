"""Time anyops against NumPy, SciPy, PyTorch and jitted JAX.

Speed-ups are ratios of medians: against the fastest peer, or on JAX arrays against jitted JAX.
The interface `compile` is timed against PyTorch under inductor, and `dask` against `map_blocks` of
the fastest NumPy or SciPy function (PyTorch's, if they have none). A call that is under 0.9× and
over 5 µs behind is profiled: the lines below its row give the share of each native function.
"""

import argparse
import json
import re
import secrets
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks import measure, summary
from benchmarks.calls import INTERFACES, OPTIONAL_INTERFACES
from benchmarks.suites import SUITES


def draw_size(rng: np.random.Generator, low: int, high: int) -> int:
    """Return a size that is odd with probability 3/4, since even sizes favor SIMD code."""
    size = int(rng.integers(low, high + 1))
    return size | 1 if size < high and rng.random() < 0.5 else size


def main() -> None:
    listing = "\n".join(f"  {name:<16}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--suites", nargs="+", choices=SUITES, default=list(SUITES), metavar="SUITE"
    )
    parser.add_argument(
        "--interfaces", nargs="+", choices=INTERFACES + OPTIONAL_INTERFACES, default=INTERFACES
    )
    parser.add_argument(
        "-k", default="", type=re.compile, help="only cases that match this pattern"
    )
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10_000), help="default: a new one"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiplies the length of each stack")
    parser.add_argument("--json", type=Path, help="write every timing here")
    parser.add_argument("--plot", type=Path, help="draw speed-up against n here")
    args = parser.parse_args()

    # OPENBLAS_CORETYPE can slow the peers, so the output records the kernels in use.
    kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
    print(f"seed {args.seed}, OpenBLAS kernels {', '.join(sorted(kernels))}")
    rows = []
    for name in args.suites:
        size_rng, data_rng = np.random.default_rng([args.seed, zlib.crc32(name.encode())]).spawn(2)
        print(f"\n{SUITES[name].__doc__}\n{measure.format_header(args.interfaces)}")
        for case in SUITES[name](partial(draw_size, size_rng)):
            case = replace(case, count=case.count and case.count * args.scale)
            if args.k.search(str(case)):
                rows.append(
                    {"suite": name, **measure.measure_case(case, args.interfaces, data_rng)}
                )
                line = measure.format_row(case, rows[-1], args.interfaces)
                print(line, *measure.format_profiles(rows[-1]), sep="\n", flush=True)
    print(f"\n{summary.format_table(rows, args.interfaces)}")
    if args.json:
        args.json.write_text(json.dumps(rows))
    if args.plot:
        summary.plot_speedups(rows, args.plot)


main()
