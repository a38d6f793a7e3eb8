"""What the special functions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bridge.export.operators.axes import float_type, floating
from bridge.export.operators.rules import Rule, Rules


def function_of(rules: Rules, *operators: Any) -> Rule:
    """Registers a function of one real tensor, to be computed in float32 at least."""

    def register(function: Rule) -> Rule:
        rules.decomposes(*operators)(lambda x: function(floating(x)).to(float_type(x)))
        return function

    return register


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]
