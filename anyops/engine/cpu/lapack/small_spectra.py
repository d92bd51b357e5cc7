"""Shortcuts for eigenvalues, singular values and matrix functions of a few regular matrices."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from anyops.core.aliases import HostArray
from anyops.core.dtypes import get_float_limits
from anyops.core.task import Arrays
from anyops.core.tolerances import get_rank_rtol
from anyops.engine.cpu.lapack import spectra, wrappers
from anyops.engine.cpu.lapack.fallback import Shortcut, ShortcutFactory
from anyops.engine.cpu.lapack.gufuncs import get_gufunc
from anyops.engine.cpu.lapack.screens import sum_squares
from anyops.engine.cpu.ufuncs import gemm
from anyops.engine.planning.problem import ProblemSpec
from anyops.portable.spectra import MIN_ANCHOR_RATIO, SvdMode

_MIN_LARGEST_VALUE = 1e-20
"""Below it a matrix may need scaling."""
_MIN_EIGENVALUE_RATIO = 4096
"""In units of `eps`. A least eigenvalue above it is clearly not rounding noise."""
_MAX_EXPM_COUNT = 16
_MAX_EXPM_NORM = 128
"""Beyond it, plain squaring loses small entries, which the body keeps."""
_MAX_PADE_NORM = 2
"""SciPy's approximant loses up to three digits to cancellation at larger eigenvalues."""
_MAX_LIST_SIZE = 64
"""Up to this many entries, Python applies the sign rule faster than NumPy."""
_ZERO = np.zeros((), np.float32)
"""Adding it turns -0 into 0, faster than adding a Python float."""

type _Finish = Callable[..., Arrays | None]


def _make_shortcut(decompose: Callable[[HostArray], Any], finish: _Finish) -> Shortcut:
    """Return a shortcut for finite matrices, which calls `decompose` and then `finish`."""

    def run(x: HostArray) -> Arrays | None:
        return finish(decompose(x)) if sum_squares(x) < math.inf else None

    return run


def _make_gesdd(problem: ProblemSpec, mode: SvdMode, finish: _Finish) -> Shortcut:
    if spectra.is_plain_gufunc(problem.shapes[0], mode):
        gufunc = get_gufunc(spectra.SVD_GUFUNCS[mode], problem.n, problem.is_complex)
        return _make_shortcut(gufunc, finish)

    def finish_unless_tiny(outputs: Arrays) -> Arrays | None:
        values = outputs[mode != "values"]
        if not _has_usual_scale(values[..., :1]):  # Unlike `gesdd`, a first QR does not scale.
            return None
        return finish(values if mode == "values" else outputs)

    return _make_shortcut(partial(spectra.decompose_singular, mode=mode), finish_unless_tiny)


@lru_cache(64)
def _get_row_offsets(shape: tuple[int, ...]) -> HostArray:
    """Return the flat index of each row's first entry, with the shape `(*shape[:-1], 1)`."""
    return np.arange(0, math.prod(shape), shape[-1]).reshape(*shape[:-1], 1)


def _find_anchor_sign(column: list[float]) -> float:
    cutoff = MIN_ANCHOR_RATIO * max(map(abs, column))
    for entry in column:
        if abs(entry) >= cutoff:
            return math.copysign(1.0, entry)
    return math.nan


def _normalize_phases(vectors: HostArray) -> HostArray:
    """Apply the operators' sign rule in place, and return the phases that it divided out."""
    if vectors.ndim == 2 and vectors.size <= _MAX_LIST_SIZE and vectors.dtype.kind == "f":
        signs = np.array(list(map(_find_anchor_sign, vectors.T.tolist())), vectors.dtype)
        vectors *= signs
        vectors += _ZERO
        return signs[:, None]
    # For short axes, `argmax` and `take` are faster than `max` and advanced indexing.
    columns = np.ascontiguousarray(vectors.mT)
    moduli, offsets = abs(columns), _get_row_offsets(columns.shape)
    largest = moduli.take(moduli.argmax(-1, keepdims=True) + offsets)
    anchors = (moduli >= largest * MIN_ANCHOR_RATIO).argmax(-1, keepdims=True) + offsets
    phases: HostArray = np.sign(columns.take(anchors))
    columns *= phases.conj()
    if columns.dtype.kind == "c":
        columns.put(anchors, moduli.take(anchors))
    np.add(columns.mT, _ZERO, vectors)
    return phases


def _finish_eigh(outputs: Arrays) -> Arrays:
    _normalize_phases(outputs[1])
    return outputs


def _finish_svd(outputs: Arrays) -> Arrays:
    u, values, vh = outputs
    phases, count = _normalize_phases(u), values.shape[-1]
    rows = vh[..., :count, :]
    rows *= phases[..., :count, :]
    vh += _ZERO
    return outputs


def _has_usual_scale(largest: HostArray) -> bool:
    return bool(largest.item(largest.argmin()) > _MIN_LARGEST_VALUE)  # `argmin` finds NaN.


def _multiply_hermitian(vectors: HostArray, values: HostArray) -> HostArray:
    """Return the exactly Hermitian `V diag(values) Vᴴ`."""
    half = gemm(vectors * (0.5 * values)[..., None, :], vectors.conj().mT)
    return half + half.conj().mT


def _finish_rank(rtol: float, values: HostArray) -> Arrays | None:
    largest = values[..., :1]
    rank = np.add.reduce(values > rtol * largest, -1, np.int32)
    return (np.asarray(rank),) if _has_usual_scale(largest) else None


def _finish_pinv(rtol: float, outputs: Arrays) -> Arrays | None:
    u, values, vh = outputs
    if not _has_usual_scale(largest := values[..., :1]):
        return None
    values[values <= rtol * largest] = math.inf
    vh *= np.reciprocal(values)[..., None]
    return (gemm(vh.conj().mT, u.conj().mT),)


def _finish_polar(outputs: Arrays) -> Arrays | None:
    u, values, vh = outputs
    if not _has_usual_scale(values[..., :1]):
        return None
    return gemm(u, vh), _multiply_hermitian(vh.conj().mT, values)


def _get_rtol(problem: ProblemSpec) -> float:
    return get_rank_rtol(problem.options["rtol"], problem.n, problem.dtype)


def _make_heevd(finish: _Finish, problem: ProblemSpec) -> Shortcut:
    name = "eigh_up" if problem.options["upper"] else "eigh_lo"
    return _make_shortcut(get_gufunc(name, problem.n, problem.is_complex), finish)


def _make_heevd_values(problem: ProblemSpec) -> Shortcut:
    if problem.n <= spectra.MAX_SIZE_WITH_FREE_VECTORS:
        return _make_heevd(itemgetter(slice(1)), problem)
    upper = problem.options["upper"]
    return _make_shortcut(
        lambda x: spectra.decompose_hermitian(x.mT if upper else x, vectors=False), tuple
    )


def _make_hermitian_function(problem: ProblemSpec) -> Shortcut:
    exponent = problem.options.get("exponent")
    ratio = _MIN_EIGENVALUE_RATIO * get_float_limits(problem.dtype).eps

    def finish(outputs: Arrays) -> Arrays | None:
        values, vectors = outputs
        if not _has_usual_scale(values[..., :1] - ratio * values[..., -1:]):
            return None
        mapped = np.log(values) if exponent is None else values**exponent
        return (_multiply_hermitian(vectors, mapped),)

    return _make_heevd(finish, problem)


def _make_expm(problem: ProblemSpec) -> Shortcut | None:
    from scipy.linalg import expm

    multiply = wrappers.get_scipy_routine("gemm", problem.dtype)  # NumPy's has other threads.

    def exponentiate(x: HostArray) -> HostArray | None:
        if not (norm := math.sqrt(sum_squares(x))) <= _MAX_EXPM_NORM:
            return None
        squaring_count = max(math.frexp(norm / _MAX_PADE_NORM)[1], 0)
        transposed: HostArray = expm(x * 2.0**-squaring_count if squaring_count else x).T
        for _ in range(squaring_count):
            transposed = multiply(1, transposed, transposed)
        return transposed.T

    loop = wrappers.make_matrix_loop(problem, exponentiate)

    def run(x: HostArray) -> Arrays | None:
        results = loop(x)
        if problem.batch:
            return None if any(own is None for own in results) else (np.array(results),)
        return None if results is None else (results,)

    return run if problem.count <= _MAX_EXPM_COUNT else None


DECOMPOSITIONS: dict[str, Callable[[ProblemSpec], Shortcut]] = {
    "gesdd": lambda problem: _make_gesdd(
        problem, "complete" if problem.options["full_matrices"] else "reduced", _finish_svd
    ),
    "gesdd_inverse": lambda problem: _make_gesdd(
        problem, "reduced", partial(_finish_pinv, _get_rtol(problem))
    ),
    "gesdd_polar": partial(_make_gesdd, mode="reduced", finish=_finish_polar),
    "gesdd_rank": lambda problem: _make_gesdd(
        problem, "values", partial(_finish_rank, _get_rtol(problem))
    ),
    "gesdd_values": partial(_make_gesdd, mode="values", finish=lambda values: (values,)),
    "heevd": partial(_make_heevd, _finish_eigh),
    "heevd_function": _make_hermitian_function,
    "heevd_values": _make_heevd_values,
}
"""These release the GIL and take any batch, so they also run on slices of a long stack."""
SHORTCUTS: dict[str, ShortcutFactory] = {"expm": _make_expm, **DECOMPOSITIONS}
