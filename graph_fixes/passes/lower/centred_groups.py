"""Spells a group norm as an instance norm, which takes the mean out before it squares.

    y = F.group_norm(x, 32, weight, bias)       # x lies far from zero

    before: GroupNormalization
    after:  Reshape to [batch, groups, rest], InstanceNormalization, Reshape, Mul, Add

ONNX defines its variance as mean(x**2) - mean(x)**2, of which float32 leaves nothing where the
mean is a thousand times the spread.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Before it, the scale and the bias have an entry for each group.
_BY_CHANNEL_OPSET = 21


@rule("GroupNormalization")
def centred_groups(node: gs.Node, edit: Rewriter) -> Replacement:
    source, scale, bias = node.inputs
    groups, rank = node.attrs["num_groups"], query.rank(source)
    if rank is None or source.dtype is None or edit.model.opset < _BY_CHANNEL_OPSET:
        return None
    width = edit.op("Div", edit.size(source, 1), groups)
    rest = edit.product(width, edit.volume(source, 2))
    grouped = edit.reshape(source, edit.size(source, 0), groups, rest)
    ones, zeros = np.ones(groups, source.dtype), np.zeros(groups, source.dtype)
    epsilon = node.attrs.get("epsilon", 1e-5)
    normal = edit.op("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    scale, bias = (edit.unsqueeze(tensor, *range(1, rank - 1)) for tensor in (scale, bias))
    return edit.op("Add", edit.op("Mul", edit.reshape(normal, edit.shape(source)), scale), bias)
