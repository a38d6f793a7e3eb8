"""QuantizeLinear and DequantizeLinear: which of them TensorRT runs in the narrow type."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.target import Target

INT8, INT4 = np.dtype(np.int8), np.dtype(ml_dtypes.int4)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("Gemm", "MatMul")
# How the name begins of a product that reads whole numbers, which no scale may be folded into.
ON_LEVELS = "on_levels"


def is_integer(dtype: np.dtype) -> bool:
    """NumPy does not know the kind of a four-bit type."""
    return "int" in dtype.name


def fits(levels: np.ndarray, dtype: np.dtype) -> bool:
    limits = ml_dtypes.iinfo(dtype)
    return bool(limits.min <= levels.min(initial=0) and levels.max(initial=0) <= limits.max)


def stays_narrow(node: gs.Node, target: Target) -> bool:
    """A QuantizeLinear and those that undo it stay or go together."""
    source = node if node.op == "QuantizeLinear" else query.producer(node.inputs[0])
    if source is None or source.op != "QuantizeLinear":
        is_weight = isinstance(node.inputs[0], gs.Constant)
        return is_weight and is_symmetric(node) and has_narrow_readers(node, target)
    readers = source.outputs[0].outputs
    if not readers or source.outputs[0].dtype == INT4 or not is_symmetric(source):
        return False
    return all(
        each.op == "DequantizeLinear" and is_symmetric(each) and has_narrow_readers(each, target)
        for each in readers
    )


def is_symmetric(node: gs.Node) -> bool:
    """With a signed type, and scales that are fixed and positive."""
    dtype = (node.outputs if node.op == "QuantizeLinear" else node.inputs)[0].dtype
    scale, zero = query.constant(node.inputs[1]), query.operand(node, 2)
    if dtype not in (INT8, INT4, FLOAT8) or scale is None or not (scale > 0).all():
        return False
    return zero is None or (isinstance(zero, gs.Constant) and not zero.values.astype(float).any())


def has_narrow_readers(node: gs.Node, target: Target) -> bool:
    if not target.quirks.has(Fault.NARROW_CONVOLUTION):
        return True
    # On Hopper such a product builds, and then crashes the process that loads it.
    if node.attrs.get("block_size") or node.inputs[0].dtype == INT4:
        return False
    readers = list(_readers(node.outputs[0]))
    if not readers or any(reader.op not in PRODUCTS for reader in readers):
        return False
    # Beside a float operand, the builder would store a float8 weight in floats.
    operands = (tensor for reader in readers for tensor in reader.inputs[:2])
    return node.inputs[0].dtype != FLOAT8 or all(map(_is_dequantized, operands))


def _readers(tensor: gs.Tensor) -> Iterator[gs.Node]:
    for reader in tensor.outputs:
        if reader.op in ("Cast", "Transpose"):
            yield from _readers(reader.outputs[0])
        elif reader.op not in query.READS_NO_VALUES:
            yield reader


def _is_dequantized(tensor: gs.Tensor) -> bool:
    while move := query.producer(tensor, "Cast", "Transpose"):
        tensor = move.inputs[0]
    return query.producer(tensor, "DequantizeLinear") is not None
