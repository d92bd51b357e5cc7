"""The entry point of `anyops-conformance`, which runs the command in a child process.

Native code can end a process with status 0 (Fortran's `STOP`, C's `exit`), and no exception
handler sees that. So the status counts only if the child also wrote it to a file.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAM = "anyops-conformance"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    # With -P and PYTHONPATH, the child resolves imports as this process does.
    python = [sys.executable, "-P", *(f"-W{option}" for option in sys.warnoptions)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"from {__package__}.command import run_child; run_child()"
    with TemporaryDirectory() as directory:
        status_path = Path(directory, "status")
        status_path.touch()
        child = subprocess.run([*python, "-c", code, status_path, *arguments], env=environment)
        reported_status = status_path.read_text()
    if reported_status == str(child.returncode):
        return child.returncode
    print(
        f"\n{PROGRAM}: error: the process that runs the checks terminated abnormally with status "
        f"{child.returncode}. Look for a crash or an exit call in the library; -k narrows the run",
        file=sys.stderr,
    )
    return 1


if __name__ == "__main__":
    sys.exit(main())
