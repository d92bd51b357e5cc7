"""Run the example, the tests or the benchmarks in an environment that is set up under `.venv`."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# The extra that each job needs, and its command.
JOBS = {
    "example": ("examples", ["examples/factor_stack.py"]),
    "test": (
        "test",
        ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadgroup"],
    ),
    "benchmark": ("benchmarks", ["-m", "benchmarks"]),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the job")
    args = parser.parse_args()
    extra, command = JOBS[args.job]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    print(f"Installing anyops[{extra}] in .venv", flush=True)
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]"]
    return subprocess.call(install, cwd=ROOT) or subprocess.call(
        [PYTHON, *command, *args.arguments], cwd=ROOT
    )


if __name__ == "__main__":
    sys.exit(main())
