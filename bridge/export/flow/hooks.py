"""What a rewritten function calls."""

from bridge.export.flow.conditions import either, every, negated
from bridge.export.flow.fork import Fork, choice, passes
from bridge.export.flow.loop import Loop, comprehension
from bridge.export.flow.parts import item, reverse
from bridge.export.flow.steps import call

__all__ = [
    "Fork",
    "Loop",
    "call",
    "choice",
    "comprehension",
    "either",
    "every",
    "item",
    "negated",
    "passes",
    "reverse",
]
