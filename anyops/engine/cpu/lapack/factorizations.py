"""In-place `getrf` and `potrf` for a column-major matrix of any size.

OpenBLAS's multithreaded `getrf` and `syrk` (and so `potrf` and `potri`) pack each thread's share of
the columns into a buffer of fixed size, and overflow it from about 10,000 columns per thread.
Wider matrices are factored in panels here, with `trsm` and `gemm`, which have no such limit.
"""

from anyops.core.aliases import HostArray
from anyops.engine.cpu.lapack.bindings import INFO, call_routine

MAX_COLUMN_COUNT = 8192


def getrf(a: HostArray, pivots: HostArray) -> None:
    (m, n), dtype = a.shape, a.dtype
    if n <= MAX_COLUMN_COUNT:
        call_routine("getrf", dtype, m, n, a, pivots, INFO)
        return
    k = min(m, MAX_COLUMN_COUNT)
    left, right = a[:, :k], a[:, k:]
    getrf(left, pivots)
    call_routine("laswp", dtype, n - k, right, 1, k, pivots, 1)
    call_routine("trsm", dtype, b"L", b"L", b"N", b"U", k, n - k, 1.0, left, right)
    if m > k:
        trailing = right[k:]
        call_routine(
            "gemm", dtype, b"N", b"N", m - k, n - k, k, -1.0, left[k:], right, 1.0, trailing
        )
        getrf(trailing, pivots[k:])
        pivots[k:] += k
        call_routine("laswp", dtype, k, left, k + 1, len(pivots), pivots, 1)


def potrf(a: HostArray, *, upper: bool) -> bool:
    """Return whether the factorization succeeded. The other triangle is not accessed."""
    n, dtype, uplo = len(a), a.dtype, b"U" if upper else b"L"
    if n <= MAX_COLUMN_COUNT:
        return not call_routine("potrf", dtype, uplo, n, a, INFO)
    herk, size = "herk" if dtype.kind == "c" else "syrk", MAX_COLUMN_COUNT
    for start in range(0, n, size):
        # Left-looking: subtract the finished panels from this one, then factor it.
        stop = min(start + size, n)
        block, width, height = a[start:stop, start:stop], stop - start, n - stop
        if upper:
            finished, panel = a[:start, start:stop], a[start:stop, stop:]
            gemm = b"C", b"N", width, height, start, -1.0, finished, a[:start, stop:]
            trsm = b"L", uplo, b"C", b"N", width, height
        else:
            finished, panel = a[start:stop, :start], a[stop:, start:stop]
            gemm = b"N", b"C", height, width, start, -1.0, a[stop:, :start], finished
            trsm = b"R", uplo, b"C", b"N", height, width
        if start:
            # herk reads real scalars, and a complex scalar begins with its real part.
            transpose = b"C" if upper else b"N"
            call_routine(herk, dtype, uplo, transpose, width, start, -1.0, finished, 1.0, block)
        if not potrf(block, upper=upper):
            return False
        if height:
            if start:
                call_routine("gemm", dtype, *gemm, 1.0, panel)
            call_routine("trsm", dtype, *trsm, 1.0, block, panel)
    return True
