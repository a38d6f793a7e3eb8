"""Computes in floats the quantization that TensorRT has no narrow form for.

    before: QuantizeLinear and DequantizeLinear that are asymmetric, unsigned, wider than 8 bits,
            have a computed scale, or on TensorRT-RTX are int4, in blocks, or feed no product
    after:  Div, Round, Max, Min and Mul, which give the same values; for a weight, those values

TensorRT's quantization is symmetric and signed. On TensorRT-RTX an int8 convolution does not build,
and a float8 one is wrong.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import quantized, query
from graph_fixes.evaluate import evaluate
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("QuantizeLinear", "DequantizeLinear")
def float_quantization(node: gs.Node, edit: Rewriter) -> Replacement:
    result = node.outputs[0]
    gives_levels = node.op == "QuantizeLinear" and edit.is_output(result)
    if quantized.stays_narrow(node, edit.target) and not gives_levels:
        return None
    if result.dtype is None or any(t.shape is None for t in query.operands(node)):
        return edit.decline("the number of axes of its input is not known")
    scale = _spread(node.inputs[1], node, edit)
    zero = None if query.operand(node, 2) is None else _spread(node.inputs[2], node, edit)
    if node.op == "QuantizeLinear":
        ratio = edit.op("Div", edit.cast(node.inputs[0], np.float32), scale)
        limits: ml_dtypes.iinfo | ml_dtypes.finfo
        if quantized.is_integer(result.dtype):
            levels = edit.op("Round", ratio)
            levels = levels if zero is None else edit.op("Add", levels, zero)
            limits = ml_dtypes.iinfo(result.dtype)
        elif node.attrs.get("saturate", 1):
            limits = ml_dtypes.finfo(result.dtype)
            levels = _to_few_bits(ratio, limits, edit)
        else:
            return edit.decline("it does not saturate")
        levels = edit.clamp(levels, float(limits.min), float(limits.max))
        # Its DequantizeLinear comes later in this sweep, and reads the floats.
        edit.memory[result.name] = levels
        return edit.cast(levels, result.dtype)
    levels = edit.memory.get(node.inputs[0].name) or _wide(node.inputs[0], edit)
    levels = levels if zero is None else edit.op("Sub", levels, zero)
    values = edit.cast(edit.op("Mul", levels, scale), result.dtype)
    # `fold_constants` would not make a weight of blocked scales, which is larger than they are.
    folded = (
        evaluate(values, edit.model.opset) if query.constant(node.inputs[0]) is not None else None
    )
    return values if folded is None else edit.const(folded)


def _wide(tensor: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    values = query.constant(tensor)
    return edit.cast(tensor, np.float32) if values is None else edit.const(values, np.float32)


def _spread(given: gs.Tensor, node: gs.Node, edit: Rewriter) -> gs.Tensor:
    """A scale or zero point, shaped to broadcast against the node's input."""
    x, wide = node.inputs[0], _wide(given, edit)
    if all(size == 1 for size in given.shape):
        return edit.reshape(wide)
    axis = node.attrs.get("axis", 1) % len(x.shape)
    if block := node.attrs.get("block_size"):
        return edit.op(
            "Gather", wide, edit.op("Div", edit.arange(edit.size(x, axis)), block), axis=axis
        )
    return edit.unsqueeze(wide, *range(1, len(x.shape) - axis))


def _to_few_bits(x: gs.Tensor, limits: ml_dtypes.finfo, edit: Rewriter) -> gs.Tensor:
    """At a power of two the logarithm may err, where the steps on both sides give the same."""
    size = edit.clamp(edit.op("Abs", x), float(limits.smallest_normal), float(limits.max))
    octave = edit.op("Floor", edit.op("Mul", edit.op("Log", size), 1 / np.log(2).item()))
    index = edit.cast(edit.op("Max", edit.op("Sub", octave, limits.minexp), 0), np.int32)
    steps = np.exp2(np.arange(limits.minexp, limits.maxexp + 1) - limits.nmant).astype(np.float32)
    step = edit.op("Gather", steps, edit.clamp(index, 0, len(steps) - 1), axis=0)
    return edit.op("Mul", edit.op("Round", edit.op("Div", x, step)), step)
