"""Spells bit operations on integers with exact arithmetic.

    flags & 15;  flags ^ key;  ~flags;  flags << 3

    before: BitwiseAnd, BitwiseOr, BitwiseXor, BitwiseNot, BitShift
    after:  Mod for a mask of low bits; else the bits along a new axis, multiplied and summed.
            Or and Xor follow from And, and a shift is a product or a quotient.

TensorRT has none of them.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
def bit_operations(node: gs.Node, edit: Rewriter) -> Replacement:
    dtype = node.inputs[0].dtype
    if dtype is None or dtype.kind not in "iu":
        return None
    is_short = dtype.itemsize < 4 or dtype == np.int32
    wide = np.int32 if is_short and node.op != "BitShift" else np.int64
    inputs = [
        edit.const(t.values.astype(wide)) if isinstance(t, gs.Constant) else edit.cast(t, wide)
        for t in node.inputs
    ]
    if node.op == "BitwiseNot":
        result = edit.op("Sub", -1, inputs[0])
    elif node.op == "BitShift":
        result = _shifted(inputs[0], inputs[1], node.attrs["direction"], dtype, edit)
    else:
        result = both = _and(inputs[0], inputs[1], 8 * dtype.itemsize, edit)
        if node.op != "BitwiseAnd":
            second = inputs[1] if node.op == "BitwiseOr" else edit.op("Sub", inputs[1], both)
            result = edit.op("Add", edit.op("Sub", inputs[0], both), second)
    return edit.cast(result, dtype)


def _without_sign(value: gs.Tensor, edit: Rewriter) -> tuple[gs.Tensor, gs.Tensor]:
    """The bits below the sign, and whether the sign is set."""
    is_negative = edit.op("Less", value, 0)
    low = edit.op("Add", edit.op("Add", value, np.iinfo(value.dtype).max), 1)
    return edit.op("Where", is_negative, low, value), is_negative


def _and(first: gs.Tensor, second: gs.Tensor, width: int, edit: Rewriter) -> gs.Tensor:
    limits = np.iinfo(first.dtype)
    for value, mask in ((first, second), (second, first)):
        low_bits = query.scalar(mask)
        if (
            isinstance(low_bits, int)
            and 0 <= low_bits < limits.max
            and not low_bits & (low_bits + 1)
        ):
            return edit.op("Mod", value, edit.const(mask.values + 1, first.dtype))
    # A narrower type's sign is repeated in every higher bit, so all of those count as one.
    width = min(width, limits.bits - 1)
    powers = edit.const([2**bit for bit in range(width)], first.dtype)
    product, signs = powers, []
    for value in (first, second):
        low, is_negative = _without_sign(value, edit)
        bits = edit.op("Mod", edit.op("Div", edit.unsqueeze(low, -1), powers), 2)
        product = edit.op("Mul", product, bits)
        signs.append(edit.cast(is_negative, first.dtype))
    total = edit.op("Mul", edit.op("Mul", *signs), -(2**width))
    # onnxruntime sums int64 in float64, which holds 32 neighbouring bits exactly.
    for start in range(0, width, 32):
        part = edit.reduce("ReduceSum", edit.slice(product, -1, start, start + 32), [-1])
        total = edit.op("Add", total, part)
    return total


def _shifted(
    value: gs.Tensor, amount: gs.Tensor, direction: str, dtype: np.dtype, edit: Rewriter
) -> gs.Tensor:
    def by_amount(table: list[int]) -> gs.Tensor:
        entries = edit.const(np.array(table, np.uint64).astype(np.int64))
        # A negative amount shifts everything out, as one that is too large does.
        return edit.op("Gather", entries, edit.clamp(amount, -1, len(table) - 1))

    if direction == "LEFT":
        return edit.op("Mul", value, by_amount([*(2**bit for bit in range(64)), 0]))
    low, is_negative = _without_sign(value, edit)
    quotient = edit.op("Div", low, by_amount([2**bit for bit in range(63)]))
    quotient = edit.op("Mul", quotient, by_amount([1] * 63 + [0]))
    # The sign bit is worth 2**63 in an unsigned type, and -2**63 in a signed one.
    worth = [2 ** (63 - bit) for bit in range(64)]
    sign = by_amount([*worth, 0] if dtype.kind == "u" else [2**64 - each for each in worth])
    return edit.op("Add", quotient, edit.op("Where", is_negative, sign, 0))
