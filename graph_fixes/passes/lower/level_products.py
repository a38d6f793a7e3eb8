"""Keeps a quantized layer exact that has to run in floats.

    before: Conv(DequantizeLinear(x), DequantizeLinear(w), bias), or Gemm or MatMul
    after:  the same with scales that are powers of two, a Mul by what is left of them, and the bias

TF32 and float16 hold every 8-bit level exactly, but not its product with a scale. That error would
tip about one in fifty roundings of the next quantizer, each by a whole step.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import quantized, query
from graph_fixes.rewrite import Replacement, Rewriter, rule

# A positive scale may be taken out after these as well as before.
_KEEP_SCALE = ("Flatten", "MaxPool", "Relu", "Reshape", "Transpose")


@rule("Conv", *quantized.PRODUCTS)
def level_products(node: gs.Node, edit: Rewriter) -> Replacement:
    x, between = node.inputs[0], list[gs.Node]()
    while step := query.producer(x, *_KEEP_SCALE):
        x, between = step.inputs[0], [step, *between]
    sources = [s for t in (x, node.inputs[1]) if (s := query.producer(t, "DequantizeLinear"))]
    if (
        len(sources) < 2
        or node.inputs[1].shape is None
        or node.name.startswith(quantized.ON_LEVELS)
    ):
        return None
    if all(quantized.stays_narrow(source, edit.target) for source in sources):
        return None
    first, second = (query.constant(source.inputs[1]) for source in sources)
    if first is None or second is None or first.size != 1 or first.dtype != np.float32:
        return None
    if first.item() <= 0:
        return None
    if second.size != 1 and not _is_by_output(sources[1], node):
        return None
    operands, rest = [], np.float32(node.attrs.get("alpha", 1))
    for source, scale in zip(sources, (first, second), strict=True):
        fraction, exponent = np.frexp(scale)
        power = np.asarray(np.ldexp(np.float32(1), exponent))
        operands += edit.copy(source, [source.inputs[0], power, *source.inputs[2:]])
        rest = rest * fraction.reshape(-1)
    for step in between:
        operands[0] = edit.copy(step, [operands[0], *step.inputs[1:]])[0]
    attrs = {key: value for key, value in node.attrs.items() if key not in ("alpha", "beta")}
    product = edit.tagged(edit.op(node.op, *operands, **attrs), quantized.ON_LEVELS)
    spatial = range(1, len(node.inputs[1].shape) - 1) if node.op == "Conv" else ()
    factor = edit.unsqueeze(edit.const(rest), *spatial) if rest.size > 1 else rest.item()
    result = edit.op("Mul", product, factor)
    if (bias := query.operand(node, 2)) is None:
        return result
    bias = edit.op("Mul", edit.unsqueeze(bias, *spatial), node.attrs.get("beta", 1))
    return edit.op("Add", result, bias)


def _is_by_output(weight: gs.Node, layer: gs.Node) -> bool:
    rank = query.rank(weight.inputs[0]) or 0
    wanted = 0 if layer.op == "Conv" or layer.attrs.get("transB") else rank - 1
    is_by_axis = rank > 1 and not weight.attrs.get("block_size")
    return is_by_axis and weight.attrs.get("axis", 1) % rank == wanted
