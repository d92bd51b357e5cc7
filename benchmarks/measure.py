"""Measurement of one case: verify that all libraries agree, time them, and format the result."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from benchmarks import profiles, spectra, timing, workloads
from benchmarks.calls import make_anyops_call, make_map_blocks_call, make_peer_call
from benchmarks.interfaces import unpack_outputs
from benchmarks.least_squares import align_qr_signs
from benchmarks.peers import PEERS, ZERO_BASED_PIVOTS
from benchmarks.workloads import Case

_BASELINES = {"jax": "jax", "jit": "jax", "compile": "inductor", "dask": "map_blocks"}
"""The peer that an interface is compared with, if that is not the fastest."""
_MIN_SPEEDUP, _MAX_GAP_SECONDS = 0.9, 5e-6


def _normalize_outputs(case: Case, name: str, result: Any) -> list[Any]:
    arrays = [np.asarray(x.detach() if hasattr(x, "detach") else x) for x in unpack_outputs(result)]
    if case.op in spectra.UNIQUE_OUTPUT_INDICES:
        return [arrays[spectra.UNIQUE_OUTPUT_INDICES[case.op]]]
    if case.op.endswith("indices") and len(arrays) == 2:
        return [np.stack(arrays)]
    if case.gradient and case.op in ("cholesky_solve", "cholesky_inverse"):
        arrays[0] = np.tril(arrays[0])  # PyTorch also puts gradient in the unread triangle.
    if case.op == "lu_factor" and not case.gradient and name in ZERO_BASED_PIVOTS:
        arrays[1] = arrays[1] + 1
    if case.op == "qr" and not case.gradient:
        return align_qr_signs(*arrays)
    if case.op == "lstsq" and not case.gradient:
        return arrays[:1]
    return arrays[: 1 if case.op == "cholesky_jitter" else None]


def _are_close(expected: list[Any], actual: list[Any]) -> bool:
    for x, y in zip(expected, actual, strict=True):
        if x.shape != y.shape:
            return False
        if x.dtype.kind in "bi":
            if not np.array_equal(x, y):
                return False
        elif not np.abs(x - y).max() <= 5000 * np.finfo(x.dtype).eps * np.abs(x).max():
            return False
    return True


def measure_case(case: Case, interfaces: Sequence[str], rng: np.random.Generator) -> dict[str, Any]:
    """Return the case's timings, and a profile for each interface that is behind its peer."""
    arrays = workloads.make_arguments(case, rng)
    expected = _normalize_outputs(case, "anyops", make_anyops_call("numpy", case, arrays)())
    calls, notes = {}, []
    for interface in interfaces:
        call = calls[f"anyops {interface}"] = make_anyops_call(interface, case, arrays)
        if not _are_close(expected, _normalize_outputs(case, "anyops", call())):
            raise AssertionError(f"{case}: anyops on {interface} disagrees with anyops on NumPy")
    trial_seconds: dict[str, float] = {}
    for name in (*PEERS, *["inductor"] * ("compile" in interfaces)):
        try:
            if (peer_call := make_peer_call(name, case, arrays)) is None:
                continue
            start = time.perf_counter()
            result = peer_call()
            elapsed = time.perf_counter() - start
        except ValueError, RuntimeError, TypeError, NotImplementedError:
            notes.append(f"{name} unsupported")
            continue
        if _are_close(expected, _normalize_outputs(case, name, result)):
            calls[name] = peer_call
            if elapsed < 0.3:  # A short first call is dominated by warm-up.
                elapsed = min(elapsed, timing.time_call(peer_call))
            trial_seconds[name] = elapsed
        else:
            notes.append(f"{name} disagrees")
    if not trial_seconds:
        raise AssertionError(f"{case}: no peer agrees with anyops ({', '.join(notes)})")
    if "dask" in interfaces:
        numpy_peers = trial_seconds.keys() & {"numpy", "scipy"}
        fastest = min(numpy_peers, key=trial_seconds.__getitem__, default="torch")
        if fastest in trial_seconds:
            calls["map_blocks"] = make_map_blocks_call(fastest, case, arrays)
    # A peer whose trial run is much slower than the fastest is dropped, unless it is a baseline.
    baselines = set(map(_BASELINES.get, interfaces))
    for name, elapsed in trial_seconds.items():
        if elapsed > 2.5 * min(trial_seconds.values()) + 0.003 and name not in baselines:
            del calls[name]
    peer_names = [name for name in trial_seconds if name in calls]
    calls["copy"] = (arrays[0] if isinstance(arrays[0], np.ndarray) else expected[0]).copy
    seconds = timing.measure_medians(calls)
    row = {
        **asdict(case),
        "seconds": seconds,
        "best": min(peer_names, key=seconds.__getitem__),
        "notes": notes,
    }
    row["profiles"] = {
        interface: profiles.measure_native_shares(calls[f"anyops {interface}"])
        for interface in interfaces
        if is_behind(row, interface)
    }
    return row


def compute_speedup(row: dict[str, Any], interface: str) -> float | None:
    """Return the speed-up over the interface's entry in `_BASELINES`, or over the fastest peer."""
    seconds = row["seconds"]
    peer_seconds = seconds.get(_BASELINES.get(interface, row["best"]))
    anyops_seconds = seconds.get(f"anyops {interface}")
    return peer_seconds / anyops_seconds if peer_seconds and anyops_seconds else None


def is_behind(row: dict[str, Any], interface: str) -> bool:
    speedup = compute_speedup(row, interface) or 1
    gap_seconds = row["seconds"][f"anyops {interface}"] * (1 - speedup)
    return speedup < _MIN_SPEEDUP and gap_seconds > _MAX_GAP_SECONDS


def format_header(interfaces: Sequence[str]) -> str:
    ratios = "".join(f"{interface:>8}" for interface in interfaces)
    return f"{'speed-up on':>78}\n{'case':<54}{'anyops':>9}{'best peer':>17}{ratios}{'copy':>9}"


def format_row(case: Case, row: dict[str, Any], interfaces: Sequence[str]) -> str:
    seconds = row["seconds"]
    ratios = "".join(
        f"{ratio:7.2f}×" if (ratio := compute_speedup(row, x)) else " " * 8 for x in interfaces
    )
    anyops_seconds, best = seconds[f"anyops {interfaces[0]}"], row["best"]
    return (
        f"{case!s:<54}{_format_duration(anyops_seconds):>9}"
        f"{best:>8}{_format_duration(seconds[best]):>9}{ratios}"
        f"{_format_duration(seconds['copy']):>9}  {', '.join(row['notes'])}"
    ).rstrip()


def format_profiles(row: dict[str, Any]) -> Iterator[str]:
    for interface, shares in row["profiles"].items():
        duration = _format_duration(row["seconds"][f"anyops {interface}"])
        parts = ", ".join(f"{share:.0%} {name}" for name, share in shares.items())
        yield f"    {interface}, {duration}: {parts}"


def _format_duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f}ms"
