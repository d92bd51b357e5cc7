"""Task graphs over the tiles of matrices, for algorithms that are not blockwise."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias

from anyops.chunked.blockwise import meta_like, on_own_backend
from anyops.chunked.chunking import Chunks
from anyops.core.aliases import Array

Key = tuple[Any, ...]
Block = tuple[int, ...]


class Graph:
    def __init__(
        self, name: str, inputs: Sequence[Array], batch: Sequence[Chunks], *options: Any
    ) -> None:
        self._name, self._inputs, self._batch = name, inputs, tuple(batch)
        self._token = tokenize([x.name for x in inputs], options)
        self._tasks: dict[Key, Any] = {}

    def blocks(self) -> Iterator[Block]:
        """The index of each chunk of the batch."""
        return product(*(range(len(chunks)) for chunks in self._batch))

    @staticmethod
    def tile(x: Array, block: Block, row: int, col: int) -> Key:
        """The key of a tile of an input, which may broadcast along the batch."""
        own = zip(block[len(block) - x.ndim + 2 :], x.numblocks, strict=False)
        return (x.name, *(index % count for index, count in own), row, col)

    def add(self, function: Callable[..., Any], *tiles: Key, **constants: Any) -> Key:
        """A task that calls `function(backend, *tiles, **constants)`."""
        key = (f"{self._name}-{function.__name__.lstrip('_')}-{self._token}", len(self._tasks))
        self._tasks[key] = (partial(on_own_backend, partial(function, **constants)), *tiles)
        return key

    def array(
        self, part: str, tiles: dict[Block, Key], chunks: Sequence[Chunks], dtype: Any
    ) -> Array:
        """The Dask array with these tiles, and these chunks after its batch axes."""
        name, steps = f"{self._name}-{part}-{self._token}", f"{self._name}-steps-{self._token}"
        # Results share the layer of steps, so that together they are computed once.
        shared = HighLevelGraph.from_collections(steps, self._tasks, self._inputs)
        aliases = {(name, *index): Alias((name, *index), key) for index, key in tiles.items()}
        graph = HighLevelGraph(
            {**shared.layers, name: aliases}, {**shared.dependencies, name: {steps}}
        )
        chunks = (*self._batch, *chunks)
        return da.Array(graph, name, chunks, meta=meta_like(self._inputs, len(chunks), dtype))
