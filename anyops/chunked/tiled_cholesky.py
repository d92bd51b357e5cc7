"""The Cholesky factorization and the triangular solve, tile by tile."""

from anyops.chunked import chunking
from anyops.chunked.graph import Block, Graph, Key
from anyops.core.aliases import Array
from anyops.core.axes import labels
from anyops.portable import matrices
from anyops.portable.backend import Backend


def cholesky(x: Array) -> Array:
    sides = chunking.square_tiles(x)
    tiled, count = chunking.rechunk(x, (sides, sides)), len(sides)
    graph = Graph("cholesky", [tiled], tiled.chunks[:-2])
    result: dict[Block, Key] = {}
    for block in graph.blocks():
        a = {(i, j): graph.tile(tiled, block, i, j) for i in range(count) for j in range(i + 1)}
        for k in range(count):
            a[k, k] = graph.add(_factor, a[k, k])
            zeros = {cols: graph.add(_zeros, a[k, k], cols=cols) for cols in set(sides[k + 1 :])}
            for i in range(k + 1, count):
                a[i, k] = graph.add(_divide, a[k, k], a[i, k])
                a[k, i] = zeros[sides[i]]
                for j in range(k + 1, i + 1):
                    a[i, j] = graph.add(_update, a[i, j], a[i, k], a[j, k])
        result |= {(*block, *index): key for index, key in a.items()}
    return chunking.rechunk(graph.array("factor", result, (sides, sides), x.dtype), x.chunks[-2:])


def _factor(backend: Backend, tile: Array) -> Array:
    return backend.cholesky(tile)


def _divide(backend: Backend, factor: Array, tile: Array) -> Array:
    """`tile L⁻ᴴ`."""
    b = matrices.adjoint(backend, tile)
    solved = backend.solve_triangular(factor, b, upper=False, adjoint=False, unit_diagonal=False)
    return matrices.adjoint(backend, solved)


def _zeros(backend: Backend, beside: Array, *, cols: int) -> Array:
    shape = (*beside.shape[:-1], cols)
    return backend.xp.zeros(shape, dtype=beside.dtype, device=backend.device(beside))


def _update(backend: Backend, tile: Array, left: Array, right: Array) -> Array:
    return backend.subtract_product(tile, left, matrices.adjoint(backend, right))


def solve_triangular(
    a: Array, b: Array, *, upper: bool, adjoint: bool, unit_diagonal: bool
) -> Array:
    operands = [(a, labels("nn", a.ndim)), (b, labels("nr", b.ndim))]
    chunks = chunking.common_chunks(operands)
    sides = chunks["n"] = chunking.square_tiles(a)
    widest = max(chunking.chunk_limit() // (4 * b.dtype.itemsize * max(sides)), max(sides))
    chunks["r"] = tuple(new for old in chunks["r"] for new in chunking.even(old, widest))
    (tiled, _), (rhs, _) = chunking.align(operands, chunks)
    batch = [chunks[label] for label in labels("", max(a.ndim, b.ndim) - 2)]
    options = {"upper": upper, "adjoint": adjoint, "unit_diagonal": unit_diagonal}
    graph = Graph("solve_triangular", [tiled, rhs], batch, options)
    result: dict[Block, Key] = {}
    order = range(len(sides))[:: -1 if upper != adjoint else 1]
    for block in graph.blocks():
        for col in range(len(chunks["r"])):
            for step, i in enumerate(order):
                rest = graph.tile(rhs, block, i, col)
                for j in order[:step]:
                    tile = graph.tile(tiled, block, *((j, i) if adjoint else (i, j)))
                    rest = graph.add(
                        _eliminate, rest, tile, result[*block, j, col], adjoint=adjoint
                    )
                diagonal = graph.tile(tiled, block, i, i)
                result[*block, i, col] = graph.add(_substitute, diagonal, rest, **options)
    return chunking.rechunk(graph.array("x", result, (sides, chunks["r"]), a.dtype), b.chunks[-2:])


def _eliminate(
    backend: Backend, rest: Array, tile: Array, solved: Array, *, adjoint: bool
) -> Array:
    return backend.subtract_product(
        rest, matrices.adjoint(backend, tile) if adjoint else tile, solved
    )


def _substitute(backend: Backend, tile: Array, rest: Array, **options: bool) -> Array:
    return matrices.solve_in_turn(
        backend, tile, rest, lambda b: backend.solve_triangular(tile, b, **options)
    )
