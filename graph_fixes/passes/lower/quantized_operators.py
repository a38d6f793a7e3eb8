"""Spells ONNX's operators on quantized tensors with QuantizeLinear and DequantizeLinear.

    before: QLinearConv, QLinearMatMul, ConvInteger, MatMulInteger, DynamicQuantizeLinear
    after:  DequantizeLinear of each operand, the float operator, and QuantizeLinear or Cast

TensorRT has those two alone. onnxruntime's quantizer writes the others.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul")
def quantized_operators(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.op == "DynamicQuantizeLinear":
        return _dynamic(node.inputs[0], edit)
    op, is_linear = "Conv" if "Conv" in node.op else "MatMul", node.op.startswith("QLinear")
    given = [query.operand(node, index) for index in range(9)]
    # For each operand: its levels, scale and zero point.
    parts = (
        [given[0:3], given[3:6]] if is_linear else [[given[i], None, given[i + 2]] for i in (0, 1)]
    )
    settings = [tensor for part in parts for tensor in part[1:] if tensor is not None]
    if any(not query.is_static(t.shape) or len(t.shape) > 1 for t in settings):
        return edit.decline("its scales or zero points are not numbers or vectors")
    if not is_linear and not all(map(_reads_as_float, node.outputs[0].outputs or [node])):
        return _in_integers(node, op, parts, edit)
    axes = (1, 0) if op == "Conv" else (-2, -1)
    operands = [_dequantized(part, axis, edit) for part, axis in zip(parts, axes, strict=True)]
    if not is_linear:
        return edit.cast(edit.op("Round", edit.op(op, *operands, **node.attrs)), np.int32)
    if given[8] is not None:
        unit = edit.op("Mul", given[1], given[4])
        operands.append(edit.op("Mul", edit.cast(given[8], np.float32), unit))
    return edit.op("QuantizeLinear", edit.op(op, *operands, **node.attrs), *given[6:8])


def _reads_as_float(reader: gs.Node) -> bool:
    return reader.op == "Cast" and reader.outputs[0].dtype in query.FLOAT_TYPES


def _dequantized(part: list[gs.Tensor | None], axis: int, edit: Rewriter) -> gs.Tensor:
    levels, scale, zero = part
    if scale is None:
        scale = edit.const(np.ones(() if zero is None else zero.shape), np.float32)
    attrs = {"axis": axis} if scale.shape and list(scale.shape) != [1] else {}
    return edit.op("DequantizeLinear", levels, scale, *([] if zero is None else [zero]), **attrs)


def _in_integers(node: gs.Node, op: str, parts: list[list[gs.Tensor]], edit: Rewriter) -> gs.Tensor:
    """For a reader that would see a sum's last bits, which floats lose from 2**24 on."""
    operands = []
    for index, (levels, _, zero) in enumerate(parts):
        wide = edit.cast(levels, np.int32)
        if zero is not None:
            later = (len(levels.shape) - 1 if op == "Conv" else 1 - index) * len(zero.shape)
            zero = edit.unsqueeze(edit.cast(zero, np.int32), *range(1, later + 1))
            wide = edit.op("Sub", wide, zero)
        operands.append(wide)
    return edit.op(op, *operands, **node.attrs)


def _dynamic(x: gs.Tensor, edit: Rewriter) -> list[gs.Tensor]:
    low = edit.op("Min", edit.op("ReduceMin", x, keepdims=0), 0)
    span = edit.op("Sub", edit.op("Max", edit.op("ReduceMax", x, keepdims=0), 0), low)
    scale = edit.op("Where", edit.op("Equal", span, 0), 1, edit.op("Div", span, 255))
    zero = edit.clamp(edit.op("Round", edit.op("Div", edit.op("Neg", low), scale)), 0, 255)
    zero = edit.cast(zero, np.uint8)
    return [edit.op("QuantizeLinear", x, scale, zero), scale, zero]
