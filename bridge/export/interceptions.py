"""Torch functions that are replaced while tracing, because tracing them would already do harm.

A replacement takes the function's own arguments, and returns NotImplemented to leave the call
alone. What survives tracing belongs in `decompositions`, and what reaches ONNX in a pass.
"""

from __future__ import annotations

from typing import Any

from bridge.export.operators import FAMILIES
from bridge.export.operators.rules import Rule


def _unless_written_out(rule: Rule) -> Rule:
    def intercept(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        return rule(*args, **kwargs) if out is None else NotImplemented

    return intercept


INTERCEPTIONS: dict[Any, Rule] = {
    function: _unless_written_out(rule)
    for family in FAMILIES
    for function, rule in family.interceptions.items()
}
