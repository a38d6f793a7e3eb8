"""Gives every size that depends on the data a fixed room and a count.

    kept = boxes[scores > 0.5];  x[:, : length.item()].sum(1);  phones.repeat_interleave(durations)

    before: NonZero, or a Slice, Range or Expand whose size is read from a tensor
    after:  tensors padded to a size that follows from the inputs' shapes, masked where the padding
            would be read, and a last Slice by the count where such a size reaches an output

TensorRT-RTX cannot run an engine whose sizes depend on data, and no CUDA graph can hold one. The
pass converts the whole graph or leaves it whole. Its rules are in `graph_fixes.padded`.
"""

from __future__ import annotations

from graph_fixes import data_sizes
from graph_fixes.model import Model
from graph_fixes.padded.padder import Padder
from graph_fixes.padded.walk import walk
from graph_fixes.rewrite import Changes, Pass
from graph_fixes.target import Target


def _run(model: Model, target: Target) -> Changes:
    model.blockers.clear()
    outer = {node.name for node in model.graph.nodes}
    if not any(node.name in outer for node in data_sizes.sources(model)):
        return []
    return walk(Padder(model, target))


bounded_sizes = Pass("bounded_sizes", _run)
