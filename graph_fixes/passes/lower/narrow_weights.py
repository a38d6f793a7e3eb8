"""Keeps a weight narrow that the model turns into floats at each call, as torchao's do.

    y = x @ ((self.levels.float() - self.zero) * self.scale).T

    before: Cast of an integer or float8 constant, Sub, Mul, and reshapes
    after:  DequantizeLinear of int4, int8 or float8 levels, with a scale for each column or block

`fold_constants` would store the floats. TensorRT has no zero point, so that goes into the levels.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import quantized, query
from graph_fixes.evaluate import evaluate
from graph_fixes.rewrite import Replacement, Rewriter, rule

_MOVES = ("Cast", "Identity", "Reshape", "Transpose")
_STORED = (quantized.INT8, quantized.FLOAT8, np.dtype(np.uint8))
# Fewer levels are a mask or a table, and not worth a kernel.
_FEWEST = 256
# The first that has DequantizeLinear for every type, and with blocks.
_OPSET = 21


@rule("Gather", *quantized.PRODUCTS)
def narrow_weights(node: gs.Node, edit: Rewriter) -> Replacement:
    index = int(node.op != "Gather")
    weight = node.inputs[index]
    if edit.model.opset < _OPSET or query.rank(weight) != 2:
        return None
    if weight.name not in edit.memory:
        is_float = weight.dtype in query.FLOAT_TYPES
        axis = int(node.op == "Gather" or node.attrs.get("transB", 0))
        edit.memory[weight.name] = _dequantized(weight, axis, edit) if is_float else None
    if (new := edit.memory[weight.name]) is None:
        return None
    return edit.copy(node, [new if at == index else t for at, t in enumerate(node.inputs)])


def _dequantized(weight: gs.Tensor, axis: int, edit: Rewriter) -> gs.Tensor | None:
    """Blocks run along `axis`, which is the one that is summed over."""
    stored = weight
    while node := query.producer(stored, *_MOVES, "Mul", "Sub"):
        stored = node.inputs[0]
    if not isinstance(stored, gs.Constant) or stored.dtype not in _STORED:
        return None
    parts = _parts(weight, edit.model.opset) if stored.values.size >= _FEWEST else None
    if parts is None or not (parts[1] > 0).all():
        return None
    levels, scales = parts[0], np.moveaxis(parts[1], axis, 0)
    changes = np.flatnonzero((scales[1:] != scales[:-1]).any(1)) + 1
    block = int(np.gcd.reduce([len(scales), *changes]))
    is_blocked = block < len(scales)
    if stored.dtype == quantized.FLOAT8:
        dtype = stored.dtype
    else:
        types = [quantized.INT4] * is_blocked + [quantized.INT8, np.dtype(np.int16)]
        dtype = next((each for each in types if quantized.fits(levels, each)), types[-1])
    narrow = np.ascontiguousarray(levels).astype(dtype)
    if block == 1 or (narrow.astype(np.float32) != levels).any():
        return None
    scale = np.moveaxis(scales[::block], 0, axis) if is_blocked else scales[0]
    attrs = {"axis": axis, "block_size": block} if is_blocked else {"axis": 1 - axis}
    return edit.op("DequantizeLinear", narrow, scale.astype(weight.dtype, order="C"), **attrs)


def _parts(tensor: gs.Tensor, opset: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The level and the scale of each element."""
    if (node := query.producer(tensor)) is None:
        return tensor.values.astype(np.float32), np.broadcast_to(np.float32(1), tensor.shape)
    others = [evaluate(other, opset) for other in node.inputs[1:]]
    if any(other is None for other in others) or (parts := _parts(node.inputs[0], opset)) is None:
        return None
    levels, scales = parts
    if node.op == "Transpose":
        return levels.transpose(node.attrs.get("perm")), scales.transpose(node.attrs.get("perm"))
    if node.op == "Reshape":
        is_known = query.is_static(tensor.shape)
        return (levels.reshape(tensor.shape), scales.reshape(tensor.shape)) if is_known else None
    if node.op in ("Mul", "Sub"):
        other = np.asarray(others[0], np.float32)
        if np.broadcast_shapes(other.shape, levels.shape) != levels.shape:
            return None
        if node.op == "Mul":
            return levels, scales * other
        return (levels - other, scales) if (scales == 1).all() and not _may_wrap(tensor) else None
    return None if node.op == "Cast" and (_may_wrap(tensor) or _may_round(node)) else parts


def _may_wrap(tensor: gs.Tensor) -> bool:
    return tensor.dtype.itemsize == 1 or tensor.dtype.kind == "u"


def _may_round(cast: gs.Node) -> bool:
    return quantized.is_integer(cast.outputs[0].dtype) > quantized.is_integer(cast.inputs[0].dtype)
