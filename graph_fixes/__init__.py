"""Repairs ONNX models for TensorRT. Imports neither torch nor TensorRT."""

from __future__ import annotations

import os
from collections.abc import Sequence

import onnx

from graph_fixes.convert import clone
from graph_fixes.driver import Applied, PassError, run_passes
from graph_fixes.files import load, save, to_proto
from graph_fixes.lint import Finding, lint
from graph_fixes.model import Model
from graph_fixes.origin import Origin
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


def fix(
    onnx_model: onnx.ModelProto | str | os.PathLike[str],
    target: Target | None = None,
    passes: Sequence[Pass] = PASSES,
) -> onnx.ModelProto:
    """A repaired copy of a model or file, with the same inputs, outputs and results.

    For weights over 2 GB use `load`, `run_passes` and `save`.
    """
    model = load(onnx_model)
    run_passes(model, target or Target(), passes)
    return to_proto(model)
