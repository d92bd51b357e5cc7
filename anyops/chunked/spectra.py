"""The singular value decomposition of the triangular factor that a tree of QRs leaves."""

from functools import partial

from anyops.chunked import blockwise, chunking
from anyops.core.aliases import Array
from anyops.core.shapes import Shape
from anyops.core.task import Arrays
from anyops.portable.backend import Backend
from anyops.portable.matrices import like
from anyops.portable.spectra import SvdMode


def create_size_error(algorithm: str, shape: Shape) -> ValueError:
    return ValueError(
        f"{algorithm} needs whole matrices in a chunk, but one of shape {shape} is larger than "
        f"array.chunk-size ({chunking.chunk_limit()} bytes). Raise that Dask setting"
    )


def decompose_singular(x: Array, mode: SvdMode) -> Arrays:
    m, n = x.shape[-2:]
    if m * m * x.dtype.itemsize > chunking.chunk_limit():
        raise create_size_error("an SVD that is square or has full_matrices=True", (m, m))
    operands = [chunking.labelled(chunking.rechunk(x, [(m,), (n,)]), "mn")]
    width = m if mode == "complete" else n
    chunks = chunking.common_chunks(operands)
    chunks["n"] = (1 if mode == "values" else 1 + width + n,)
    function = partial(_decompose_chunk, mode)
    packed = blockwise.apply("svd", function, operands, operands[0][1], chunks, x.dtype)
    values = packed[..., :n, 0].real
    return (values,) if mode == "values" else (packed[..., 1:-n], values, packed[..., :n, -n:])


def _decompose_chunk(mode: SvdMode, backend: Backend, x: Array) -> Array:
    """Return `S`, `U` and `Vh` side by side, padded to the rows of `x`."""
    xp, outputs, n = backend.xp, backend.svd(x, mode), x.shape[-1]
    values = like(backend, outputs[mode != "values"], x)[..., None]
    values = xp.concat([values, x[..., n:, :1]], axis=-2)
    if mode == "values":
        return values
    return xp.concat([values, outputs[0], xp.concat([outputs[2], x[..., n:, :]], axis=-2)], axis=-1)
