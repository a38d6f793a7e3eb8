"""Repairs ONNX models for TensorRT. Imports neither torch nor TensorRT."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graph_fixes.origin import Origin

if TYPE_CHECKING:
    from graph_fixes.convert import clone
    from graph_fixes.driver import Applied, PassError, fix, run_passes
    from graph_fixes.files import load, save, to_proto
    from graph_fixes.linter import Finding, lint
    from graph_fixes.model import Model
    from graph_fixes.passes import PASSES
    from graph_fixes.rewrite import Pass, Rewriter, rule
    from graph_fixes.target import Target

__all__ = [
    "PASSES",
    "Applied",
    "Finding",
    "Model",
    "Origin",
    "Pass",
    "PassError",
    "Rewriter",
    "Target",
    "clone",
    "fix",
    "lint",
    "load",
    "rule",
    "run_passes",
    "save",
    "to_proto",
]

# Imported on first use: a server reads origins and quirks, and may have no ONNX tools installed.
_HOMES = {
    "PASSES": "passes",
    "Applied": "driver",
    "Finding": "linter",
    "Model": "model",
    "Pass": "rewrite",
    "PassError": "driver",
    "Rewriter": "rewrite",
    "Target": "target",
    "clone": "convert",
    "fix": "driver",
    "lint": "linter",
    "load": "files",
    "rule": "rewrite",
    "run_passes": "driver",
    "save": "files",
    "to_proto": "files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
