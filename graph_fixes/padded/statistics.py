"""Norms and global pools over axes that are padded, spelled with sums over the real entries."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.padded.arithmetic import mean
from graph_fixes.padded.padder import Padded, Padder, Unbounded

OPERATORS = ("GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization")


def over_real_entries(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    axes, dtype = list(range(2, value.rank)), value.tensor.dtype
    if 1 in value.axes:
        raise Unbounded("the number of its channels varies")
    pooled = {axis: length for axis, length in value.axes.items() if axis == 0}

    def average(tensor: gs.Tensor) -> gs.Tensor:
        zeroed = pad.filled(replace(value, tensor=tensor, zeroed=None), 0, axes)
        return mean(replace(value, tensor=zeroed), axes, pad)

    if node.op == "GlobalMaxPool":
        lowest = pad.filled(value, query.extreme(dtype, largest=False), axes)
        return Padded(pad.op(node.op, lowest), pooled)
    if node.op == "GlobalAveragePool":
        return Padded(pad.cast(average(value.tensor), dtype), pooled)
    wide = pad.cast(value.tensor, np.float32)
    centred = pad.op("Sub", wide, average(wide))
    variance = average(pad.op("Mul", centred, centred))
    spread = pad.op("Sqrt", pad.op("Add", variance, node.attrs.get("epsilon", 1e-5)))
    scale, bias = (pad.unsqueeze(t, *range(1, value.rank - 1)) for t in node.inputs[1:])
    normal = pad.cast(pad.op("Div", centred, spread), dtype)
    return Padded(pad.op("Add", pad.op("Mul", normal, scale), bias), value.axes)
