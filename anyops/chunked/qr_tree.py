"""Trees of QR factorizations over the row chunks of tall matrices."""

from collections.abc import Callable
from functools import partial
from itertools import batched

from dask.graph_manipulation import bind

from anyops.chunked import blockwise, chunking
from anyops.chunked.chunking import Chunks
from anyops.core.aliases import Array
from anyops.core.axes import labels
from anyops.portable.backend import Backend
from anyops.portable.householder import QRMode
from anyops.portable.matrices import like
from anyops.portable.scaled_qr import factor_scaled_qr

_FAN_IN = 4


def split_rows(name: str, x: Array) -> tuple[int, ...]:
    """Return row chunks that fit `array.chunk-size` when they have all the columns of `x`."""
    n, limit = x.shape[-1], chunking.chunk_limit()
    if min(x.shape[-2:]) * n * x.dtype.itemsize > limit:
        raise ValueError(
            f"{name}: a matrix of shape {x.shape[-2:]} has a triangular factor larger than "
            f"array.chunk-size ({limit} bytes). Raise that Dask setting"
        )
    height = max(chunking.count_entries_per_matrix(x, 1) // n, n)
    return tuple(size for own in x.chunks[-2] for size in chunking.even(own, height))


def factor_qr(x: Array, mode: QRMode) -> tuple[Array | None, Array]:
    if mode == "complete" and x.shape[-2] > x.shape[-1]:
        raise ValueError(
            f"qr: the complete Q of a matrix of shape {x.shape[-2:]} is larger than array.chunk-"
            f'size ({chunking.chunk_limit()} bytes). Raise that Dask setting, or use mode="reduced"'
        )
    x = chunking.rechunk(x, [split_rows("qr", x), x.shape[-1:]])
    return _factor_level(x, mode, rereads=True)


def _factor_level(x: Array, mode: QRMode, *, rereads: bool) -> tuple[Array | None, Array]:
    """Factor each row chunk, and then the stack of their `R`, whose `Q` combines theirs."""
    n = x.shape[-1]
    widths = tuple(min(height, n) for height in x.chunks[-2])
    r = _map_rows(partial(_compute_r, mode), widths, (n,), x)
    mixers = []
    if len(widths) > 1:
        merged = tuple(map(sum, batched(widths, _FAN_IN)))
        mixer, r = _factor_level(chunking.rechunk(r, [merged, (n,)]), mode, rereads=False)
        if mixer is not None:
            mixers.append(chunking.rechunk(mixer, [widths, mixer.chunks[-1]]))
            # Reading `x` again after `R` is complete keeps its chunks from waiting in memory.
            x = bind(x, r, seed=r.name) if rereads else x
    q = None if mode == "r" else _map_rows(_compute_q, x.chunks[-2], r.chunks[-2], x, *mixers)
    return q, r


def _map_rows(function: Callable[..., Array], rows: Chunks, columns: Chunks, *xs: Array) -> Array:
    operands = [chunking.labelled(x, "mn") for x in xs]
    axes = operands[0][1]
    chunks = dict(zip(axes, (*xs[0].chunks[:-2], rows, columns), strict=True))
    return blockwise.apply("qr", function, operands, axes, chunks, xs[0].dtype)


def _compute_r(mode: QRMode, backend: Backend, x: Array) -> Array:
    # `_compute_q` must repeat this call exactly: rounding decides a rank-deficient chunk's factors.
    return factor_scaled_qr(backend, x, "r" if mode == "r" else "reduced")[-1]


def _compute_q(backend: Backend, x: Array, mixer: Array | None = None) -> Array:
    q = factor_scaled_qr(backend, x, "reduced")[0]
    return q if mixer is None else backend.matmul(q, mixer)


def reduce_to_triangle(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """`Backend.reduce_to_triangle`, in one pass over the row chunks of `a` and `b`."""
    n, squares = a.shape[-1], 0
    a = chunking.rechunk(a, [split_rows("lstsq", a), (n,)])
    while True:
        operands = [chunking.labelled(a, "mn"), chunking.labelled(b, "mr")]
        chunks = chunking.common_chunks(operands)
        operands = chunking.align(operands, chunks)
        widths = tuple(min(height, n) for height in chunks["m"])
        r = _map_rows(partial(_compute_r, "reduced"), widths, (n,), operands[0][0])
        # Each chunk of the projection has its squared residuals as one more row.
        chunks["m"] = tuple(width + 1 for width in widths)
        axes = labels("mr", max(a.ndim, b.ndim))
        packed = blockwise.apply("lstsq", _project_chunk, operands, axes, chunks, a.dtype)
        b = _map_rows(lambda _, x: x[..., :-1, :], widths, chunks["r"], packed)
        tails = _map_rows(lambda _, x: x[..., -1:, :], (1,) * len(widths), chunks["r"], packed)
        squares = squares + tails.real.sum(axis=-2, keepdims=True)
        if len(widths) == 1:
            return r, b, squares
        merged = tuple(map(sum, batched(widths, _FAN_IN)))
        a, b = chunking.rechunk(r, [merged, (n,)]), chunking.rechunk(b, [merged, chunks["r"]])


def _project_chunk(backend: Backend, a: Array, b: Array) -> Array:
    coordinates, squares = backend.project_onto_basis(_compute_q(backend, a), b)
    return backend.xp.concat([coordinates, like(backend, squares, b)], axis=-2)
