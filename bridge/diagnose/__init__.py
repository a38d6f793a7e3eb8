"""Finds where a model goes wrong or slow, and ends at a line of the user's own code."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bridge.diagnose.comparison import Comparison as Comparison
    from bridge.diagnose.comparison import compare as compare
    from bridge.diagnose.differences import ToleranceCompareFunc as ToleranceCompareFunc
    from bridge.diagnose.reduction import reduce as reduce
    from bridge.diagnose.refusals import check as check
    from bridge.diagnose.repair import fix_file as fix_file
    from bridge.diagnose.runners import EngineRunner as EngineRunner
    from bridge.diagnose.timing import bench as bench
    from bridge.diagnose.torch_runner import TorchRunner as TorchRunner

# Imported on first use: only TorchRunner needs torch, and a conversion needs no Polygraphy.
_HOMES = {
    "Comparison": "comparison",
    "EngineRunner": "runners",
    "ToleranceCompareFunc": "differences",
    "TorchRunner": "torch_runner",
    "bench": "timing",
    "check": "refusals",
    "compare": "comparison",
    "fix_file": "repair",
    "reduce": "reduction",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
