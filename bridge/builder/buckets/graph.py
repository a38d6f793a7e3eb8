"""The graph that one bucket's plan is built from."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import graph_fixes
from bridge.runtime.bucket_files import TRUE_SIZES
from graph_fixes import Model, Target
from graph_fixes.padded.buckets import NotPaddedError, Padding, pad_to_bucket
from graph_fixes.passes import WORKAROUNDS
from graph_fixes.passes.engine import AFTER_PADDING, ENGINE_PASSES


def bucket_graph(
    source: Model, box: Mapping[str, tuple[int, int]], target: Target, skipped: Collection[str]
) -> tuple[Model, Padding]:
    """Standard ONNX with fixed shapes."""
    model, target = graph_fixes.clone(source), replace(target, ranges=box)
    padding = pad_to_bucket(model, target, TRUE_SIZES)
    # Apart, since tidying would fold the casts that the engine's passes put on weights.
    for passes in ([*AFTER_PADDING, *WORKAROUNDS], ENGINE_PASSES):
        graph_fixes.run_passes(model, target, [step for step in passes if step.name not in skipped])
    for finding in graph_fixes.lint(model, target):
        raise NotPaddedError(f"{finding.op}: {finding.why}", finding.origin)
    return model, padding
