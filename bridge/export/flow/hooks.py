"""What a rewritten function calls."""

from bridge.export.flow.conditions import either, every, negated
from bridge.export.flow.fork import Fork, choice, passes
from bridge.export.flow.loop import Loop, comprehension
from bridge.export.flow.parts import item, reverse
from bridge.export.flow.selection import Selection, open_and, open_not, open_or, selected
from bridge.export.flow.steps import call

__all__ = [
    "Fork",
    "Loop",
    "Selection",
    "call",
    "choice",
    "comprehension",
    "either",
    "every",
    "item",
    "negated",
    "open_and",
    "open_not",
    "open_or",
    "passes",
    "reverse",
    "selected",
]
