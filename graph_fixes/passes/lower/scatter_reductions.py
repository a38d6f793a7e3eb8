"""Scatters that add, multiply or keep an extreme, with plain operators.

    total.index_add(0, target, rows);  out.scatter_reduce(0, index, x, "amax")

    before: ScatterND or ScatterElements with a reduction
    after:  where small: every update against every slot (Equal, Where, a reduction)
            else: sort the updates by slot, combine equal neighbours in log2(n) steps, and write
            the last of each run with a plain scatter

TensorRT-RTX has no plugin for them. The second form takes n log n time and n memory, and neither
rounds through a matrix product nor lets a NaN reach another slot.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import bounds, query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCE = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}
# Slots times elements of the updates, up to which comparing all pairs beats the sort.
_MOST_PAIRS = 2**24
_FEW_SLOTS = 8
_LONGEST_AXIS = 2**31 - 1


@dataclass(frozen=True)
class _Scatter:
    data: gs.Tensor
    # Slots from 0. Shaped like `updates`, or a vector that runs along `axis`.
    keys: gs.Tensor
    updates: gs.Tensor
    axis: int
    combine: str

    @property
    def neutral(self) -> float:
        if self.combine in ("Add", "Mul"):
            return int(self.combine == "Mul")
        return query.extreme(self.data.dtype, largest=self.combine == "Min")

    def spread(self, keys: gs.Tensor, edit: Rewriter) -> gs.Tensor:
        """Something shaped like the keys, made to broadcast against the updates."""
        rank = len(self.data.shape)
        if len(keys.shape) == rank:
            return keys
        return edit.unsqueeze(keys, *(axis for axis in range(rank) if axis != self.axis))


@rule("ScatterElements", "ScatterND")
def scatter_reductions(node: gs.Node, edit: Rewriter) -> Replacement:
    combine = _COMBINE.get(node.attrs.get("reduction", "none"))
    if combine is None:
        return None
    if any(tensor.shape is None or tensor.dtype is None for tensor in node.inputs):
        return edit.decline("the shapes of its inputs are not known")
    data, indices, updates = node.inputs
    dtype = {np.dtype(np.bool_): np.int32, **dict.fromkeys(query.HALF_TYPES, np.float32)}.get(
        data.dtype, data.dtype
    )
    wide, updates = edit.cast(data, dtype), edit.cast(updates, dtype)
    if node.op == "ScatterElements":
        scatter = _from_elements(wide, indices, updates, node.attrs.get("axis", 0), combine, edit)
    elif isinstance(indices.shape[-1], int):
        scatter = _from_coordinates(wide, indices, updates, combine, edit)
    else:
        return edit.decline("the number of axes that it indexes is not fixed")
    result = _by_pairs(scatter, edit) if _is_small(scatter, edit) else _by_sorting(scatter, edit)
    if len(result.shape) != len(data.shape):
        result = edit.reshape(result, edit.shape(data))
    return edit.cast(result, data.dtype)


def _from_coordinates(
    data: gs.Tensor, indices: gs.Tensor, updates: gs.Tensor, combine: str, edit: Rewriter
) -> _Scatter:
    depth, count = indices.shape[-1], edit.volume(indices, 0, -1)
    strides = edit.vector(*(edit.volume(data, axis + 1, depth) for axis in range(depth)))
    places = edit.op("Mul", edit.wrapped(indices, edit.shape(data, 0, depth)), strides)
    keys = edit.reshape(edit.reduce("ReduceSum", places, [-1]), count)
    row = edit.shape(data, depth)
    if depth > 1:
        data = edit.reshape(data, edit.volume(data, 0, depth), row)
    return _Scatter(data, keys, edit.reshape(updates, count, row), 0, combine)


def _from_elements(
    data: gs.Tensor, indices: gs.Tensor, updates: gs.Tensor, axis: int, combine: str, edit: Rewriter
) -> _Scatter:
    axis %= len(data.shape)
    if not query.same_shape(indices.shape, updates.shape):  # PyTorch allows a larger source.
        rank = len(data.shape)
        updates = edit.op("Slice", updates, [0] * rank, edit.shape(indices), list(range(rank)))
    if (expand := query.producer(indices, "Expand")) and _covers(indices, data, axis):
        column = [1] * len(data.shape)
        column[axis] = indices.shape[axis]
        given = expand.inputs[0].shape or []
        if query.same_shape([1] * (len(column) - len(given)) + list(given), column):
            indices = edit.reshape(expand.inputs[0], edit.size(indices, axis))
    return _Scatter(data, edit.wrapped(indices, edit.size(data, axis)), updates, axis, combine)


def _covers(indices: gs.Tensor, data: gs.Tensor, axis: int) -> bool:
    pairs = enumerate(zip(indices.shape, data.shape, strict=True))
    return all(other == axis or query.same_dim(*dims) for other, dims in pairs)


def _is_small(scatter: _Scatter, edit: Rewriter) -> bool:
    if len(scatter.keys.shape) > 1 and not _covers(scatter.keys, scatter.data, scatter.axis):
        return False
    slots = bounds.longest(scatter.data, scatter.axis, edit.target) or _LONGEST_AXIS
    elements = bounds.most_elements(scatter.updates, edit.target) or _LONGEST_AXIS
    return slots <= _FEW_SLOTS or slots * elements <= _MOST_PAIRS


def _by_pairs(scatter: _Scatter, edit: Rewriter) -> gs.Tensor:
    data, axis = scatter.data, scatter.axis
    slots = edit.positions(edit.size(data, axis), axis, len(data.shape) + 1)
    hits = edit.op("Equal", edit.unsqueeze(scatter.spread(scatter.keys, edit), axis), slots)
    pairs = edit.op("Where", hits, edit.unsqueeze(scatter.updates, axis), scatter.neutral)
    return edit.op(scatter.combine, data, edit.reduce(_REDUCE[scatter.combine], pairs, [axis + 1]))


def _by_sorting(scatter: _Scatter, edit: Rewriter) -> gs.Tensor:
    axis, is_vector = scatter.axis, len(scatter.keys.shape) == 1
    key_axis, gather = (0, "Gather") if is_vector else (axis, "GatherElements")
    longest = bounds.longest(scatter.keys, key_axis, edit.target) or _LONGEST_AXIS
    slots = edit.size(scatter.data, axis)
    # A spare update to a spare slot, so that there is always something to sort.
    keys = edit.wrapped(edit.with_spare(scatter.keys, key_axis, -1), edit.op("Add", slots, 1))
    count = edit.size(keys, key_axis)
    keys, order = edit.ops("TopK", 2, edit.cast(keys, np.int32), count, axis=key_axis, largest=0)
    totals = edit.op(gather, edit.with_spare(scatter.updates, axis), order, axis=axis)
    own = edit.arange(count)
    along = edit.positions(count, key_axis, len(keys.shape))
    for step in (2**power for power in range(max(longest - 1, 0).bit_length())):
        earlier = edit.op("Max", edit.op("Sub", own, step), 0)
        is_same = edit.op("Equal", edit.op("Gather", keys, earlier, axis=key_axis), keys)
        is_same = edit.op("And", is_same, edit.op("GreaterOrEqual", along, step))
        combined = edit.op(scatter.combine, edit.op("Gather", totals, earlier, axis=axis), totals)
        totals = edit.op("Where", scatter.spread(is_same, edit), combined, totals)
    later = edit.op("Min", edit.op("Add", own, 1), edit.op("Sub", count, 1))
    goes_on = edit.op("Equal", edit.op("Gather", keys, later, axis=key_axis), keys)
    places = edit.op("Where", goes_on, slots, edit.cast(keys, np.int64))
    data = edit.with_spare(scatter.data, axis)
    totals = edit.op(scatter.combine, edit.op(gather, data, places, axis=axis), totals)
    places = edit.op("Expand", scatter.spread(places, edit), edit.shape(totals))
    return edit.slice(edit.op("ScatterElements", data, places, totals, axis=axis), axis, 0, slots)
