"""The few fixed sizes that every step of generation is rounded up to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bridge.shapes import Range, Sizes

# Each room is a plan to build and to load, and a step that reads spare keys is only a bit slower.
_GROWTH = 4
# Of all rows together, in one piece of a prompt. Up to here a step is bound by reading the weights.
_PIECE_TOKENS = 512
# Past the first window a prompt is long, and the products gain by more rows up to here.
_LONG_PIECE_TOKENS = 2048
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
    # By batch and window, where a bundle has plans for other pieces than `piece` would choose.
    pieces: Mapping[tuple[int, int], int] = field(default_factory=dict)

    @classmethod
    def of(cls, ranges: Mapping[str, Range | tuple[int, int]]) -> Rooms:
        ends = {name: (span[0], span[-1]) for name, span in ranges.items()}
        sources = ladder(*ends["source"]) if "source" in ends else [0]
        return cls(batches(ends["batch"][1]), ladder(*ends["window"]), sources, ends["seq"][1])

    def as_stored(self, rooms: Iterable[Sizes]) -> Rooms:
        """With the pieces of a bundle's plans."""
        pieces = {(own["batch"], own["window"]): own["seq"] for own in rooms if own["seq"] > 1}
        return replace(self, pieces=pieces)

    def piece(self, batch: int, window: int) -> int:
        """How many tokens of each row's prompt are read at once."""
        tokens = _PIECE_TOKENS if window == self.windows[0] else _LONG_PIECE_TOKENS
        usual = min(self.longest_piece, max(tokens // batch, _SHORTEST_PIECE))
        return min(self.pieces.get((batch, window), usual), usual)

    def all(self) -> list[Room]:
        return [
            Room(batch, seq, window, source)
            for batch, window, source in itertools.product(self.batches, self.windows, self.sources)
            for seq in sorted({1, self.piece(batch, window)})
        ]


def ladder(low: int, high: int) -> list[int]:
    return [low, *ladder(low * _GROWTH, high)] if low < high else [high]


def batches(most: int) -> list[int]:
    """A few more rows cost next to nothing, so a step that is near the last one is left out."""
    return [size for size in ladder(1, most) if size in (1, most) or 2 * size < most]


def fitting(size: int, steps: Sequence[int]) -> int:
    return next(step for step in steps if step >= size)
