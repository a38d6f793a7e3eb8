"""Where the marks of the error plot lie: a row for each size, on a logarithmic axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bridge import shapes
from bridge.report.records import Check

# Powers of ten of the share of the tolerance. Marks beyond either end lie on it.
_LOWEST, _HIGHEST = -5, 1


@dataclass(frozen=True)
class Plot:
    # Positions are percentages of the axis.
    rows: dict[str, list[tuple[float, Check]]]
    ticks: list[tuple[float, str]]
    limit: float


def error_plot(checks: Sequence[Check]) -> Plot:
    rows: dict[str, list[tuple[float, Check]]] = {}
    for check in checks:
        if check.share is not None:
            rows.setdefault(shapes.describe(check.sizes), []).append((_place(check.share), check))
    powers = range(_LOWEST, _HIGHEST + 1)
    return Plot(rows, [(_place(10**p), f"{100 * 10**p:g}%") for p in powers], _place(1))


def _place(share: float) -> float:
    power = min(math.log10(max(share, 10**_LOWEST)), _HIGHEST)
    return round(100 * (power - _LOWEST) / (_HIGHEST - _LOWEST), 2)
