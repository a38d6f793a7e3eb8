"""Takes the remainder of floats exactly, in integers. It is a pass for the engine alone.

    phase = t % (2 * math.pi);  steps = x // 0.1

    before: Mod of floats
    after:  both operands as a whole number times a power of two, and Mod of the whole numbers

TensorRT computes a - trunc(a / b) * b. Where the quotient rounds up to a whole number, as 1 / 0.1
does, that is off by a whole divisor, and a large quotient leaves no right digit.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

# The exponents of normal float32 numbers whose reciprocals are normal too.
_REACH = 126
# The whole numbers have 24 bits, and up to two more since a logarithm finds their exponent.
_BITS = 24
# What int64 has left beside those.
_SHIFT = 36


@rule("Mod")
def exact_remainder(node: gs.Node, edit: Rewriter) -> Replacement:
    dtype, divisor = node.inputs[0].dtype, query.scalar(node.inputs[1])
    if dtype is None or dtype not in query.FLOAT_TYPES or _is_size(node.outputs[0]):
        return None
    if divisor is not None and abs(math.frexp(divisor)[0]) == 0.5:
        return None
    signed = edit.cast(node.inputs[0], np.float32)
    a, b = edit.op("Abs", signed), edit.op("Abs", edit.cast(node.inputs[1], np.float32))
    low = _last_bit(b, edit)
    high = edit.op("Max", _last_bit(a, edit), low)
    whole_a, whole_b = (
        edit.cast(_times_power(x, edit.op("Neg", bit), edit), np.int64)
        for x, bit in ((a, high), (b, low))
    )
    rest = _shifted_remainder(whole_a, edit.op("Sub", high, low), edit.op("Max", whole_b, 1), edit)
    size = _times_power(edit.cast(rest, np.float32), low, edit)
    result = edit.op("Where", edit.op("Less", signed, 0), edit.op("Neg", size), size)
    result = edit.op("Where", edit.op("Less", a, b), signed, result)
    is_defined = edit.op("And", edit.op("Less", a, np.inf), edit.op("Greater", b, 0))
    return edit.cast(edit.op("Where", is_defined, result, np.float32(np.nan)), dtype)


def _last_bit(x: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """The exponent of a power of two that `x` is a multiple of."""
    top = edit.op("Floor", edit.op("Mul", edit.op("Log", x), 1 / math.log(2)))
    return edit.clamp(edit.cast(edit.op("Sub", top, _BITS), np.int32), -_REACH, _REACH - _BITS + 2)


def _times_power(x: gs.Tensor, exponent: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """From a table, since a GPU's Pow is not exact."""
    powers = np.exp2(np.arange(-_REACH, _REACH + 1)).astype(np.float32)
    return edit.op("Mul", x, edit.op("Gather", powers, edit.op("Add", exponent, _REACH)))


def _shifted_remainder(a: gs.Tensor, shift: gs.Tensor, b: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """(a * 2**shift) % b, some bits of the shift at a time."""
    powers = edit.const(2 ** np.arange(_SHIFT + 1), np.int64)
    for done in range(0, 2 * _REACH - _BITS, _SHIFT):
        step = edit.clamp(edit.op("Sub", shift, done), 0, _SHIFT)
        a = edit.op("Mod", edit.op("Mul", a, edit.op("Gather", powers, step)), b)
    return a


def _is_size(tensor: gs.Tensor) -> bool:
    """One number that follows from shapes. TensorRT computes those with few operators."""
    if isinstance(tensor, gs.Constant) or query.producer(tensor, *query.READS_NO_VALUES):
        return True
    node = query.producer(tensor, "Gather", "Reshape", "Slice", "Squeeze", *query.ELEMENTWISE)
    is_one = query.is_static(tensor.shape) and math.prod(tensor.shape) == 1
    return node is not None and is_one and all(map(_is_size, query.operands(node)))
