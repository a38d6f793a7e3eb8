"""What the passes may assume about the engine that the graph is meant for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graph_fixes import spans
from graph_fixes.quirks import CAUTIOUS, CLASSIC, Quirks

Dim = int | str | None


@dataclass(frozen=True)
class Target:
    # Size name -> (lowest, highest) over all profiles. Sizes not listed have no known bound.
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # TensorRT's TopK builds for k up to this.
    topk_limit: int = 3840
    # The room for a size that depends on the data and that no shape bounds. None leaves it be.
    max_data_size: int | None = None
    # Take every custom operator to have a plugin. Alone, this also means TensorRT 10 or 11.
    has_plugins: bool = False
    # What the library lacks or gets wrong: `graph_fixes.quirks.of(module, version)`.
    quirks: Quirks = CAUTIOUS
    # The custom operators that loaded plugins supply.
    plugins: frozenset[str] = frozenset()
    # For each pinned profile, the inputs' shapes by name.
    pinned_shapes: Sequence[Mapping[str, Sequence[int]]] = ()

    def __post_init__(self) -> None:
        if self.has_plugins and self.quirks is CAUTIOUS:
            object.__setattr__(self, "quirks", CLASSIC)

    def bounds(self, dim: Dim) -> tuple[int, int] | None:
        """The lowest and highest value of a dimension such as 7, "seq" or "2*seq + 1"."""
        return spans.span(dim, self.ranges)

    def upper_bound(self, dim: Dim) -> int | None:
        bounds = self.bounds(dim)
        return bounds[1] if bounds else None
