"""The extension route from end to end: install a package, and the suite finds its backend."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).parents[2] / "examples" / "sample_backend"


def test_the_installed_sample_serves_its_library_and_passes(tmp_path):
    # A copy, because building writes to the source directory.
    source, site = shutil.copytree(SAMPLE, tmp_path / "source"), tmp_path / "site"
    offline_options = [
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--disable-pip-version-check",
    ]
    install_command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline_options,
        "--target",
        site,
        source,
    ]
    subprocess.run(install_command, check=True, timeout=120)

    arguments = [
        "anyops_conformance",
        "array_api_strict",
        "-k",
        "^(cholesky|matmul):",
        "--max-examples",
        "4",
    ]
    process = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Backend: sample_backend.SampleBackend" in process.stdout
