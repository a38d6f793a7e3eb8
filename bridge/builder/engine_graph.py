"""The graph that one plan is built from: the bundle's, after the engine's own passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import graph_fixes
from bridge.fix.passes import apply, target_for, unskipped
from bridge.options import Options
from bridge.report import PassRecord
from bridge.shapes import Profile
from bridge.signature import Signature
from graph_fixes import Model, Pass, Target, query
from graph_fixes.padded.buckets import write_sizes
from graph_fixes.passes.engine import ENGINE_PASSES
from graph_fixes.passes.tidy.fold_constants import fold_constants


@dataclass(frozen=True)
class EngineGraph:
    # Standard ONNX, so that onnxruntime can check it.
    model: Model
    profiles: Sequence[Profile]
    # How it was made, for the report and for blaming a pass.
    source: Model
    target: Target
    passes: Sequence[Pass]
    records: list[PassRecord]


def engine_graph(
    source: Model,
    signature: Signature,
    profiles: Sequence[Profile],
    options: Options,
    first: Sequence[Pass] = (),
) -> EngineGraph:
    """`first` run before the engine's passes."""
    pinned_shapes = [
        {name: opt for name, (_, opt, _) in signature.input_ranges(profile).items()}
        for profile in profiles
        if profile.volume == 1
    ]
    target = replace(target_for(profiles, options), pinned_shapes=pinned_shapes)
    if has_loop(source):
        source = graph_fixes.clone(source)
        if len(profiles) == len(pinned_shapes) == 1:
            write_sizes(source, target)
        apply(source, target, [fold_constants])
    model, passes = graph_fixes.clone(source), unskipped([*first, *ENGINE_PASSES], options)
    return EngineGraph(model, profiles, source, target, passes, apply(model, target, passes))


def records_of(graphs: Sequence[EngineGraph]) -> list[PassRecord]:
    """One for each pass. The graphs are copies of one, so a change is counted once."""
    records: dict[str, PassRecord] = {}
    for record in (record for graph in graphs for record in graph.records):
        records.setdefault(record.name, record)
    return list(records.values())


def has_loop(model: Model) -> bool:
    """A pinned profile of such a graph is a CUDA graph only with its sizes written in."""
    return any(node.op in query.LOOPS for node in model.graph.nodes)
