"""Sorts an axis that is longer than TensorRT's TopK can.

    values, order = torch.sort(logits)          # 50257 entries

    before: TopK with k = 50257
    after:  TopK on 16 runs of 3142, then four rounds that merge neighbouring runs

TopK with k over 3840 parses and then fails to build. In a merge, an element's place is its place
in its own run plus the number of the other run's elements before it, found by binary search.
Equal elements keep their order.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import bounds, query
from graph_fixes.rewrite import Replacement, Rewriter, rule
from graph_fixes.sizes import sizes


@rule("TopK")
def long_sort(node: gs.Node, edit: Rewriter) -> Replacement:
    data, k = node.inputs
    if data.shape is None or data.dtype is None:
        return None
    axis, limit = node.attrs.get("axis", -1) % len(data.shape), edit.target.topk_limit
    longest = bounds.longest(data, axis, edit.target)
    wanted = sizes(k)
    known = [longest, bounds.largest(wanted[0], edit.target) if wanted else None]
    if min((most for most in known if most is not None), default=0) <= limit:
        return None
    if longest is None:
        return edit.decline("the length of the sorted axis has no known bound")
    swap = list(range(len(data.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    rows = edit.transpose(data, swap)
    rounds = math.ceil(math.log2(longest / limit))
    order = _argsort(
        rows, rounds, math.ceil(longest / 2**rounds), bool(node.attrs.get("largest", 1)), edit
    )
    order = edit.slice(order, -1, 0, k)
    values = edit.op("GatherElements", rows, order, axis=-1)
    return [edit.transpose(values, swap), edit.transpose(order, swap)]


def _argsort(
    rows: gs.Tensor, rounds: int, longest_run: int, largest: bool, edit: Rewriter
) -> gs.Tensor:
    runs = 2**rounds
    length, leading = edit.size(rows, -1), edit.shape(rows, 0, -1)
    run = edit.op("Div", edit.op("Add", length, runs - 1), runs)
    padded_length = edit.op("Mul", run, runs)
    padding_shape = edit.vector(leading, edit.op("Sub", padded_length, length))
    padding = edit.full(padding_shape, query.extreme(rows.dtype, largest=not largest), rows.dtype)
    keys = edit.reshape(edit.op("Concat", rows, padding, axis=-1), -1, runs, run)
    keys, order = edit.ops("TopK", 2, keys, run, axis=-1, largest=int(largest))
    starts = edit.op("Mul", edit.const(np.arange(runs, dtype=np.int64)[:, None]), run)
    order = edit.cast(edit.op("Add", order, starts), np.int32)
    for _ in range(rounds):
        keys, order = _merge(keys, order, run, longest_run, largest, edit)
        run, longest_run = edit.op("Mul", run, 2), longest_run * 2
    return edit.cast(edit.reshape(order, leading, padded_length), np.int64)


def _merge(
    keys: gs.Tensor,
    order: gs.Tensor,
    run: gs.Tensor,
    longest_run: int,
    largest: bool,
    edit: Rewriter,
) -> tuple[gs.Tensor, gs.Tensor]:
    both = edit.op("Mul", run, 2)
    keys, order = edit.reshape(keys, -1, both), edit.reshape(order, -1, both)
    left, right = edit.slice(keys, 1, 0, run), edit.slice(keys, 1, run, both)
    before = "Greater" if largest else "Less"
    own = edit.cast(edit.arange(run), np.int32)
    places = [
        edit.op("Add", own, _count(right, left, before, longest_run, edit)),
        edit.op("Add", own, _count(left, right, f"{before}OrEqual", longest_run, edit)),
    ]
    place = edit.op("Concat", *places, axis=1)
    return (
        edit.op("ScatterElements", keys, place, keys, axis=1),
        edit.op("ScatterElements", order, place, order, axis=1),
    )


def _count(
    run: gs.Tensor, values: gs.Tensor, comparison: str, longest: int, edit: Rewriter
) -> gs.Tensor:
    """For each value, how many elements of the sorted `run` compare true against it."""
    length = edit.cast(edit.size(run, 1), np.int32)
    count = edit.full(edit.shape(values), 0, np.int32)
    for bit in reversed(range(longest.bit_length())):
        trial = edit.op("Min", edit.op("Add", count, 2**bit), length)
        probe = edit.op("GatherElements", run, edit.op("Sub", trial, 1), axis=1)
        count = edit.op("Where", edit.op(comparison, probe, values), trial, count)
    return count
