"""Keeps chains that combine a tensor with a shifted copy of itself short, on the parser's copy.

    for _ in range(16):
        x = x[1:] + x[:-1]      # also cumprod, cummax, and large scatters that add

The builder fuses the steps into one kernel that computes each of them anew for each place that it
is read at, so the kernel doubles with every step. After 13 steps it takes minutes to compile. A sum
over an axis of one changes no value, and ends the kernel.
"""

from __future__ import annotations

import onnx_ir as ir

from bridge.builder.spelling import Spelling
from graph_fixes import query
from graph_fixes.support import MOST_AXES

NAME = "shifted_chains"

_SHIFTS = frozenset({"Gather", "GatherElements", "GatherND", "Slice", "Split"})
_FUSED = query.ELEMENTWISE | _SHIFTS | {"Expand", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_MOST_DOUBLINGS = 3


def shifted_chains(model: ir.Model) -> None:
    # Sizes and constants are in no kernel, and so have no entry.
    doublings = {value: 0 for graph in model.graphs() for value in graph.inputs}
    for node in list(model.graph.all_nodes()):
        before = [doublings[value] for value in node.inputs if value in doublings]
        if not before or node.op_type in query.READS_NO_VALUES:
            continue
        for value in node.outputs:
            count = max(before) if node.op_type in _FUSED else 0
            if _is_read_at_several_places(value):
                if count >= _MOST_DOUBLINGS and _can_be_summed(value):
                    value, count = _end_kernel(value), 0
                count += 1
            doublings[value] = count


def _is_read_at_several_places(value: ir.Value) -> bool:
    readers = [use for use in value.uses() if use.node.op_type in _FUSED]
    shifts = [use.node for use in readers if use.idx == 0 and use.node.op_type in _SHIFTS]
    return bool(shifts) and (len(readers) > 1 or len(shifts[0].outputs) > 1)


def _can_be_summed(value: ir.Value) -> bool:
    return value.dtype is not None and value.shape is not None and value.shape.rank() < MOST_AXES


def _end_kernel(value: ir.Value) -> ir.Value:
    """Returns what the value's readers get in its place."""
    maker, readers = value.producer(), list(value.uses())
    assert maker is not None and value.dtype is not None
    new = Spelling(maker, f"apart{value.index()}")
    is_summable = value.dtype.is_floating_point() or value.dtype == ir.DataType.INT64
    terms = value if is_summable else new.op("Cast", value, to=ir.DataType.INT32)
    axis = new.constant([-1])
    result = new.op("ReduceSum", new.op("Unsqueeze", terms, axis), axis, keepdims=0)
    result = result if is_summable else new.op("Cast", result, to=value.dtype)
    result.type, result.shape = value.type, value.shape
    new.insert_after()
    for reader, index in readers:
        reader.replace_input_with(index, result)
    return result
