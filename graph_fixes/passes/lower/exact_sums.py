"""Sums int64 in two halves, so that no bit is lost.

    digest = (ids * primes).sum(-1)

    before: ReduceSum of int64
    after:  one for the upper 32 bits and one for the lower, then Mul and Add

onnxruntime sums int64 in float64, which is wrong from 2**53 on. Counts stay as they are.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import data_sizes, query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_HALF = 2**32
_MOVES = "Expand Gather Reshape Slice Squeeze Transpose Unsqueeze".split()


@rule("ReduceSum")
def exact_sums(node: gs.Node, edit: Rewriter) -> Replacement:
    source, rest = node.inputs[0], node.inputs[1:]
    if source.dtype != np.int64 or _fits_a_half(source):
        return None
    # A sum that decides a size stays in the form that `bounded_sizes` reads.
    if "sources" not in edit.memory:
        edit.memory["sources"] = data_sizes.sources(edit.model)
    if edit.memory["sources"]:
        return None
    upper = edit.op("Div", source, _HALF)
    lower = edit.op("Sub", source, edit.op("Mul", upper, _HALF))
    (high,), (low,) = (edit.copy(node, [half, *rest]) for half in (upper, lower))
    return edit.op("Add", edit.op("Mul", high, _HALF), low)


def _fits_a_half(values: gs.Tensor) -> bool:
    while moved := query.producer(values, *_MOVES):
        values = moved.inputs[0]
    if node := query.producer(values, "Cast"):
        dtype = node.inputs[0].dtype
        return dtype is not None and dtype.kind in "biu" and dtype.itemsize <= 4
    if node := query.producer(values, "Where"):
        return all(map(_fits_a_half, node.inputs[1:]))
    if node := query.producer(values, "Mul"):
        index, strides = node.inputs
        are_sizes = isinstance(strides, gs.Constant) or query.producer(strides, "Concat")
        return _is_index(index) and bool(are_sizes)
    if node := query.producer(values, "Sub"):
        return _is_by_a_half(node.inputs[1], "Mul")
    if (known := query.constant(values)) is not None:
        return bool((np.abs(known) < _HALF).all())
    return _is_by_a_half(values, "Div") or query.producer(values, "Range", "Shape") is not None


def _is_index(values: gs.Tensor) -> bool:
    """As `Builder.wrapped` leaves one. The scatter passes sum its products with strides."""
    choice = query.producer(values, "Where")
    test = query.producer(choice.inputs[0], "Less") if choice else None
    shift = query.producer(choice.inputs[1], "Add") if choice else None
    return bool(choice and test and shift and test.inputs[0] is shift.inputs[0] is choice.inputs[2])


def _is_by_a_half(values: gs.Tensor, op: str) -> bool:
    node = query.producer(values, op)
    return node is not None and query.scalar(node.inputs[1]) == _HALF
