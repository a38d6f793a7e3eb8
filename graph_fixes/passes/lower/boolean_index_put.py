"""Turns a write through a boolean mask into Where.

    x[mask] = 0.0;  x[mask] = x[mask] * 0.1 + 1;  x[mask] = values

    before: ScatterND(x, Transpose(NonZero(mask)), updates)
    after:  Where(mask, updates computed for every position, x)

NonZero has a size that depends on the data, which TensorRT-RTX cannot build and no CUDA graph can
hold. A list of values is spread over the positions by the running count of the mask.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes

_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@dataclass(frozen=True)
class _Write:
    """`data[mask] = values`, where `values` broadcasts to [selected, *trailing axes of data]."""

    mask: gs.Tensor
    values: gs.Tensor
    trailing: int


@rule("ScatterND")
def boolean_index_put(node: gs.Node, edit: Rewriter) -> Replacement:
    data = node.inputs[0]
    write = _match(*node.inputs)
    if write is None:
        return None
    dense = _elementwise(write.values, write, edit, {})
    if dense is None:
        dense = _spread(write, edit)
    if combine := _COMBINE.get(node.attrs.get("reduction", "none")):
        dense = edit.op(combine, data, dense)
    mask = edit.unsqueeze(edit.cast(write.mask, np.bool_), *range(-write.trailing, 0))
    return edit.op("Where", mask, dense, data)


def _mask_of(indices: gs.Tensor) -> gs.Tensor | None:
    transpose = query.producer(indices, "Transpose")
    if transpose is None or transpose.attrs.get("perm", [1, 0]) != [1, 0]:
        return None
    nonzero = query.producer(transpose.inputs[0], "NonZero")
    return nonzero.inputs[0] if nonzero else None


def _covers(mask: gs.Tensor, data: gs.Tensor) -> bool:
    """NonZero also indexes a tensor that is larger than its mask; Where cannot."""
    if not mask.shape or data.shape is None or len(mask.shape) > len(data.shape):
        return False
    return not any(
        isinstance(ours, int) and isinstance(theirs, int) and ours != theirs
        for ours, theirs in zip(mask.shape, data.shape, strict=False)
    )


def _match(data: gs.Tensor, indices: gs.Tensor, updates: gs.Tensor) -> _Write | None:
    mask = _mask_of(indices)
    if mask is None or not _covers(mask, data) or updates.shape is None:
        return None
    trailing = len(data.shape) - len(mask.shape)
    # The dynamo exporter expands the mask to the data, and flattens the values to match.
    flatten = query.producer(updates, "Reshape")
    if flatten and trailing == 0 and (rows := _row_mask(mask, flatten.inputs[0], data)):
        mask, updates, trailing = rows, flatten.inputs[0], len(data.shape) - len(rows.shape)
    # Whatever sizes these two ask for, ScatterND needs one row for each selected position.
    if expand := query.producer(updates, "Expand"):
        updates = expand.inputs[0]
    elif (cut := query.producer(updates, "Slice")) and _takes_first_rows(cut):
        updates = cut.inputs[0]
    return None if updates.shape is None else _Write(mask, updates, trailing)


def _row_mask(mask: gs.Tensor, rows: gs.Tensor, data: gs.Tensor) -> gs.Tensor | None:
    """The mask before it was expanded over the axes that `rows` has after its first."""
    if not rows.shape:
        return None
    trailing = len(rows.shape) - 1
    if trailing == 0:
        return mask
    expand = query.producer(rows, "Expand")
    wanted = sizes(expand.inputs[1]) if expand else None
    tail = [size.dim for size in wanted[1:]] if wanted else rows.shape[1:]
    if not query.same_shape(tail, data.shape[-trailing:]):
        return None
    if expand := query.producer(mask, "Expand"):
        mask = expand.inputs[0]
    while trailing and (unsqueeze := query.producer(mask, "Unsqueeze")):
        if mask.shape is None or query.integers(unsqueeze.inputs[1]) not in (
            [-1],
            [len(mask.shape) - 1],
        ):
            break
        mask, trailing = unsqueeze.inputs[0], trailing - 1
    is_whole = trailing == 0 and query.rank(mask) == len(data.shape) - len(tail)
    return mask if is_whole and _covers(mask, data) else None


def _takes_first_rows(cut: gs.Node) -> bool:
    axes, steps = query.operand(cut, 3), query.operand(cut, 4)
    return (
        query.integers(cut.inputs[1]) == [0]
        and (axes is None or query.integers(axes) == [0])
        and (steps is None or query.integers(steps) == [1])
    )


def _elementwise(
    values: gs.Tensor, write: _Write, edit: Rewriter, done: dict[str, gs.Tensor | None]
) -> gs.Tensor | None:
    """`values` at every position, if each row depends on its own position alone."""
    if values.shape is None:
        return None
    if len(values.shape) <= write.trailing or values.shape[0] == 1:
        return values
    node = query.producer(values)
    if node is None or len(values.shape) != write.trailing + 1:
        return None
    if node.op == "GatherND" and not node.attrs.get("batch_dims"):
        is_read = _mask_of(node.inputs[1]) is write.mask and _covers(write.mask, node.inputs[0])
        return node.inputs[0] if is_read else None
    # An unselected position may hold a zero divisor, which stops integer division.
    if node.op not in query.ELEMENTWISE or _may_trap(node):
        return None
    inputs = []
    for tensor in node.inputs:
        if tensor.name not in done:
            done[tensor.name] = (
                tensor if tensor.is_empty() else _elementwise(tensor, write, edit, done)
            )
        if done[tensor.name] is None:
            return None
        inputs.append(done[tensor.name])
    return edit.copy(node, inputs)[0]


def _may_trap(node: gs.Node) -> bool:
    is_division = node.op in ("Div", "Mod") and node.outputs[0].dtype not in query.FLOAT_TYPES
    return is_division and query.constant(node.inputs[1]) is None


def _spread(write: _Write, edit: Rewriter) -> gs.Tensor:
    """Row n of the values at the n-th selected position."""
    selected = edit.cast(edit.cast(write.mask, np.bool_), np.int32)
    count = edit.op("CumSum", edit.reshape(selected, -1), 0)
    # One row of values may stand for all; a spare first row serves when there are none.
    rows = edit.op("Min", count, edit.cast(edit.size(write.values, 0), np.int32))
    spare = edit.full(edit.vector(1, edit.shape(write.values, 1)), 0, write.values.dtype)
    padded = edit.op("Concat", spare, write.values, axis=0)
    return edit.op("Gather", padded, edit.reshape(rows, edit.shape(write.mask)), axis=0)
