"""LU with true partial pivoting. A task holds a panel of whole columns, so it sees every pivot.

No task returns an array that it received. The arrays of a tuple that a worker has read from disk
or from the network share one buffer, so each would keep all of them in unmanaged memory.
"""

from itertools import accumulate

from anyops.chunked import chunking
from anyops.chunked.graph import Graph
from anyops.core.aliases import Array
from anyops.core.task import Arrays
from anyops.portable.backend import Backend
from anyops.portable.matrices import like


def lu_factor(x: Array) -> tuple[Array, Array]:
    rows, cols = x.shape[-2:]
    k = min(rows, cols)
    width = min(chunking.panel_width(x), max(cols // 12, 256), -(-cols // 2))
    factored = chunking.even(k, width)
    widths = factored + (chunking.even(cols - k, width) if cols > k else ())
    panels = chunking.rechunk(x, ((rows,), widths))
    graph, lu, all_pivots = Graph("lu_factor", [panels], panels.chunks[:-2]), {}, {}
    for block in graph.blocks():
        # After its first update, a column panel is a pair: its rows of U, and its trailing rows.
        columns = [graph.tile(panels, block, 0, j) for j in range(len(widths))]
        for step in range(len(factored)):
            columns[step] = graph.add(_factor, columns[step])
            for j in range(step + 1, len(widths)):
                columns[j] = graph.add(_update, columns[step], columns[j])
        starts = accumulate(factored, initial=0)
        pivots = all_pivots[*block, 0] = graph.add(
            _concatenate,
            *(
                graph.add(_offset_pivots, x, start=i)
                for x, i in zip(columns[: len(factored)], starts, strict=False)
            ),
            axis=-1,
        )
        for j, stop in enumerate(accumulate(factored)):
            lu[*block, 0, j] = graph.add(_finish, pivots, columns[j], stop=stop)
        for j in range(len(factored), len(widths)):
            lu[*block, 0, j] = graph.add(_concatenate, columns[j], axis=-2)
    return (
        chunking.rechunk(graph.array("lu", lu, ((rows,), widths), x.dtype), x.chunks[-2:]),
        graph.array("pivots", all_pivots, ((k,),), "int32"),
    )


def _factor(backend: Backend, *column: Array) -> Arrays:
    """Return the factored panel, its pivots, and the order of its last rows that they give."""
    lu, pivots = backend.lu_factor(column[-1])
    order = backend.row_order(backend.positions(lu, -2), pivots, inverse=False)
    return _concatenate(backend, *column[:-1], lu, axis=-2), pivots, order


def _update(backend: Backend, panel: Array, pivots: Array, order: Array, *column: Array) -> Arrays:
    width, panel = panel.shape[-1], panel[..., -order.shape[-1] :, :]
    u_block = backend.take_rows(column[-1], order[..., :width])
    u_block = backend.solve_triangular(
        panel[..., :width, :], u_block, upper=False, adjoint=False, unit_diagonal=True
    )
    trailing = backend.take_rows(column[-1], order[..., width:])
    trailing = backend.subtract_product(trailing, panel[..., width:, :], u_block)
    return _concatenate(backend, *column[:-1], u_block, axis=-2), trailing


def _offset_pivots(
    backend: Backend, panel: Array, pivots: Array, order: Array, *, start: int
) -> Array:
    return pivots + start


def _finish(backend: Backend, all_pivots: Array, panel: Array, *_: Array, stop: int) -> Array:
    """Return `panel` with the row swaps of all later steps applied to its part of L."""
    no_swaps = like(backend, backend.positions(all_pivots, -1) + 1, all_pivots)
    return backend.swap_rows(
        panel, backend.xp.where(no_swaps > stop, all_pivots, no_swaps), reverse=False
    )


def _concatenate(backend: Backend, *blocks: Array, axis: int) -> Array:
    return backend.xp.concat(blocks, axis=axis)
