"""The few fixed sizes that every step of generation is rounded up to."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bridge.shapes import Range, Sizes

# Each room is a plan to build and to load, and a step that reads spare keys is only a bit slower.
_GROWTH = 4
# Of all rows together, in one piece of a prompt. Up to here a step is bound by reading the weights.
_PIECE_TOKENS = 512
_SHORTEST_PIECE = 16


class Room(NamedTuple):
    batch: int
    seq: int
    window: int
    # 0 for a model with no encoder.
    source: int = 0

    @property
    def sizes(self) -> Sizes:
        return {name: size for name, size in self._asdict().items() if size}


@dataclass(frozen=True)
class Rooms:
    batches: Sequence[int]
    windows: Sequence[int]
    sources: Sequence[int]
    longest_piece: int

    @classmethod
    def of(cls, ranges: Mapping[str, Range | tuple[int, int]]) -> Rooms:
        ends = {name: (span[0], span[-1]) for name, span in ranges.items()}
        sources = ladder(*ends["source"]) if "source" in ends else [0]
        return cls(batches(ends["batch"][1]), ladder(*ends["window"]), sources, ends["seq"][1])

    def piece(self, batch: int) -> int:
        """How many tokens of each row's prompt are read at once."""
        return min(self.longest_piece, max(_PIECE_TOKENS // batch, _SHORTEST_PIECE))

    def all(self) -> list[Room]:
        return [
            Room(batch, seq, window, source)
            for batch, window, source in itertools.product(self.batches, self.windows, self.sources)
            for seq in sorted({1, self.piece(batch)})
        ]


def ladder(low: int, high: int) -> list[int]:
    return [low, *ladder(low * _GROWTH, high)] if low < high else [high]


def batches(most: int) -> list[int]:
    """A few more rows cost next to nothing, so a step that is near the last one is left out."""
    return [size for size in ladder(1, most) if size in (1, most) or 2 * size < most]


def fitting(size: int, steps: Sequence[int]) -> int:
    return next(step for step in steps if step >= size)
