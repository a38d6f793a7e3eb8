"""Keeps a small reduction out of the kernel of an earlier one over fewer axes.

    loss = (x.log_softmax(-1) * p).sum()      # x is 2 x 3

    before: ReduceSum over the rows, ..., ReduceSum over everything
    after:  a CumSum over a new axis of one before the second

Where both fit one warp, the fused kernel counts some entries more than once.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.workarounds.short_chains import behind_a_scan
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.support import MOST_AXES

FUSED = query.ELEMENTWISE | {"Expand", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
NORMALISING = frozenset(
    {"LayerNormalization", "LogSoftmax", "LpNormalization", "RMSNormalization", "Softmax"}
)
_MOST_ENTRIES = 128


@rule(fault=Fault.NESTED_SUMS)
def nested_sums(node: gs.Node, edit: Rewriter) -> Replacement:
    # For each tensor, how many entries the shortest reduction in its kernel combines.
    shortest = edit.memory
    before = [shortest[tensor.name] for tensor in node.inputs if tensor.name in shortest]
    result = None
    if length := _small_length(node):
        if min(before, default=length) < length:
            apart = behind_a_scan(node.inputs[0], edit)
            before, result = [], edit.copy(node, [apart, *node.inputs[1:]])
        before.append(length)
    elif node.op not in FUSED:
        return None
    if before:
        shortest[node.outputs[0].name] = min(before)
    return result


def _small_length(node: gs.Node) -> int | None:
    """How many entries each result combines, for a reduction of a small tensor of fixed shape."""
    if node.op not in query.REDUCTIONS | NORMALISING:
        return None
    shape = node.inputs[0].shape
    if node.inputs[0].dtype not in query.FLOAT_TYPES or not query.is_static(shape):
        return None
    if not 0 < len(shape) < MOST_AXES or math.prod(shape) > _MOST_ENTRIES:
        return None
    axes = [node.attrs.get("axis", -1)] if node.op in NORMALISING else query.reduced_axes(node)
    length = math.prod(shape[axis] for axis in axes or ())
    return length if length > 1 else None
