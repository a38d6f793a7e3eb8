"""A call as the GPU sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bridge.runtime.plan import Plan, Shape

CLOSED = "The engine is closed.", "Load the bundle again with bridge.load."
# Makes the caller's outputs, given their shapes, and returns their addresses.
Allocate = Callable[[Sequence[Shape]], Sequence[int]]


@dataclass(frozen=True)
class Work:
    """One set of input shapes, and where it runs."""

    plan: Plan
    profile: int
    shapes: tuple[Shape, ...]
    input_bytes: tuple[int, ...] = field(compare=False)
    output_itemsizes: tuple[int, ...] = field(compare=False)
    # The user named these shapes as the profile's usual or only ones, so they will repeat.
    is_opt: bool = field(compare=False)

    def output_bytes(self, shapes: Sequence[Shape]) -> list[int]:
        return [math.prod(s) * size for s, size in zip(shapes, self.output_itemsizes, strict=True)]
