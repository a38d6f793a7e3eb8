"""Python's control flow that a trace cannot follow: asserts, branches on counts, and loops.

Once a trace has stopped at such a statement, later traces run a rewritten copy of that function.
The copy records both sides of a branch and joins their variables, turns an assert into a flag, and
records a loop's body once.
"""

from bridge.export.flow.fold import fold_loops
from bridge.export.flow.functions import Rewrites, Site
from bridge.export.flow.tracer import FAILED, Flow

__all__ = ["FAILED", "Flow", "Rewrites", "Site", "fold_loops"]
