"""What a rewritten function calls."""

from bridge.export.flow.conditions import either, every, negated
from bridge.export.flow.fitting import Fitting
from bridge.export.flow.fork import Fork, choice, passes
from bridge.export.flow.loop import Loop, comprehension
from bridge.export.flow.open_tests import open_and, open_equal, open_not, open_or, open_unequal
from bridge.export.flow.parts import item, reverse
from bridge.export.flow.selection import Selection, selected
from bridge.export.flow.steps import call

__all__ = [
    "Fitting",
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
    "open_equal",
    "open_not",
    "open_or",
    "open_unequal",
    "passes",
    "reverse",
    "selected",
]
