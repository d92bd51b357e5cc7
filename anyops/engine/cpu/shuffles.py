"""Transposition in vector registers, between a run of scalars for each lane and whole vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shuffler:
    """Prints LLVM shuffles of one scalar type. Run lengths and lane counts are powers of two."""

    define: Callable[[str], str]
    scalar_type: str

    def format_shuffle(self, first: str, second: str, length: int, picks: Sequence[int]) -> str:
        source, mask = self._format_type(length), ", ".join(f"i32 {pick}" for pick in picks)
        return f"shufflevector {source} {first}, {source} {second}, <{len(picks)} x i32> <{mask}>"

    def load_transposed(self, pointers: Sequence[str], lane_count: int, count: int) -> list[str]:
        """Return `count` vectors from a pointer for each lane, or one pointer to adjacent runs."""
        length = lane_count * count // len(pointers)
        runs = [
            self.define(f"load {self._format_type(length)}, ptr {x}, align 1") for x in pointers
        ]
        if len(runs) < max(count, 2):
            whole, total = self._concatenate(runs, length), lane_count * count
            return [
                self._shuffle(whole, "poison", total, range(i, total, count)) for i in range(count)
            ]
        # Inserting a run from memory needs no shuffle unit, which leaves only short shuffles.
        vectors = [self._concatenate(runs[i::count], count) for i in range(count)]
        return self._transpose_blocks(vectors, lane_count)

    def format_transposed_stores(
        self, vectors: Sequence[str], pointers: Sequence[str], lane_count: int
    ) -> list[str]:
        """Return the stores that are the inverse of `load_transposed`."""
        count, total = len(vectors), lane_count * len(vectors)
        length = total // len(pointers)
        if len(pointers) < max(count, 2):
            whole = self._concatenate(vectors, lane_count)
            picks = [i % count * lane_count + i // count for i in range(total)]
            runs = [
                self._shuffle(whole, "poison", total, picks[start : start + length])
                for start in range(0, total, length)
            ]
        else:
            blocks = self._transpose_blocks(vectors, lane_count)
            runs = [
                self._shuffle(block, "poison", lane_count, range(start, start + count))
                for start in range(0, lane_count, count)
                for block in blocks
            ]
        return [
            f"store {self._format_type(length)} {run}, ptr {pointer}, align 1"
            for run, pointer in zip(runs, pointers, strict=True)
        ]

    def _format_type(self, length: int) -> str:
        return f"<{length} x {self.scalar_type}>"

    def _shuffle(self, first: str, second: str, length: int, picks: Sequence[int]) -> str:
        return self.define(self.format_shuffle(first, second, length, picks))

    def _concatenate(self, vectors: Sequence[str], length: int) -> str:
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self._shuffle(*pair, length, range(2 * length)) for pair in pairs]
            length *= 2
        return vectors[0]

    def _transpose_blocks(self, vectors: Sequence[str], length: int) -> list[str]:
        """Transpose the square blocks that lie side by side in `vectors`, by interleaving."""
        side, half = len(vectors), len(vectors) // 2
        masks = [
            [
                block + start + i + source
                for block in range(0, length, side)
                for i in range(half)
                for source in (0, length)
            ]
            for start in (0, half)
        ]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self._shuffle(*pair, length, mask) for pair in pairs for mask in masks]
        return list(vectors)
