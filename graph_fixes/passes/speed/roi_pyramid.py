"""Pools each box once, from the level of a feature pyramid that it was given to.

    for level, features in enumerate(pyramid):
        chosen = torch.where(levels == level)[0]
        pooled[chosen] = roi_align(features, boxes[chosen], 7, scales[level], 2)

    before: NonZero, RoiAlign and ScatterND for each level
    after:  one set of gathers from all levels' pixels, at a first row and a size for each box

Padded, each level would have room for all the boxes, and do the work for all of them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import pixels, query, regions
from graph_fixes.rewrite import Replacement, Rewriter, rule

_MOVES = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Level:
    pool: gs.Node
    mask: gs.Tensor
    # For the boxes and for their images: the rows before they were chosen, and the steps since.
    sources: list[tuple[gs.Tensor, list[gs.Node]]]

    @property
    def settings(self) -> dict[str, object]:
        return {key: value for key, value in self.pool.attrs.items() if key != "spatial_scale"}


@rule("ScatterND")
def roi_pyramid(node: gs.Node, edit: Rewriter) -> Replacement:
    if any(_level(reader) for reader in node.outputs[0].outputs if reader.op == "ScatterND"):
        return None  # The last of the chain stands for all.
    levels: list[_Level] = []
    base = node.outputs[0]
    while (write := query.producer(base, "ScatterND")) and (level := _level(write)):
        if levels and level.settings != levels[0].settings:
            break
        levels, base = [level, *levels], write.inputs[0]
    if not levels:
        return None

    images = [level.pool.inputs[0] for level in levels]
    tables = [pixels.table(each, edit) for each in images]
    masks = [edit.unsqueeze(level.mask, 1, 2) for level in levels]

    def by_box(values: list[gs.Tensor]) -> gs.Tensor:
        """A later level writes over an earlier one."""
        result = edit.const(0, values[0].dtype)
        for mask, value in zip(masks, values, strict=True):
            result = edit.op("Where", mask, value, result)
        return result

    corners, firsts, start = [], [], edit.vector(0)
    for level, image, table in zip(levels, images, tables, strict=True):
        boxes, owners = (_for_all(*source, edit) for source in level.sources)
        corners.append(regions.scaled(level.pool, boxes, edit))
        first = edit.op("Add", edit.op("Mul", owners, edit.volume(image, 2)), start)
        firsts.append(edit.unsqueeze(edit.cast(first, np.int32), 1, 2))
        start = edit.op("Add", start, edit.size(table, 0))
    sizes = [
        edit.op("Max", by_box([pixels.extent(each, axis, edit) for each in images]), 1)
        for axis in (2, 3)
    ]
    pool, rows = levels[0].pool, edit.op("Concat", *tables, axis=0)
    along = regions.sides(pool, by_box(corners), sizes, edit)
    pooled = regions.sampled(pool, rows, by_box(firsts), along, edit)
    return edit.op("Where", edit.unsqueeze(pixels.combined("Or", masks, edit), 3), pooled, base)


def _level(write: gs.Node) -> _Level | None:
    base, places, update = write.inputs
    pool, mask = query.producer(update, "RoiAlign"), _mask_of(places)
    if pool is None or mask is None or write.attrs.get("reduction", "none") != "none":
        return None
    if pool.attrs.get("sampling_ratio", 0) <= 0 or pool.inputs[0].shape is None:
        return None
    sources = [found for tensor in pool.inputs[1:] if (found := _source(tensor, mask))]
    whole = [base, *(rows for rows, _ in sources)]
    is_alike = all(t.shape and query.same_dim(t.shape[0], mask.shape[0]) for t in whole)
    return _Level(pool, mask, sources) if len(sources) == 2 and is_alike else None


def _mask_of(places: gs.Tensor) -> gs.Tensor | None:
    """The vector whose true positions these are, all and in order."""
    while (node := query.producer(places, *_MOVES, "Slice")) is not None:
        if node.op == "Slice" and not (_is_across(node) and node.inputs[0].shape[1:] == [1]):
            return None
        places = node.inputs[0]
    mask = found.inputs[0] if (found := query.producer(places, "NonZero")) else None
    return mask if mask is not None and mask.dtype == np.bool_ and query.rank(mask) == 1 else None


def _is_across(node: gs.Node) -> bool:
    """Whether the node works on each row of a matrix by itself."""
    if node.op == "Cast" or query.rank(node.inputs[0]) != 2:
        return node.op == "Cast"
    if node.op == "Mul":
        return query.rank(node.inputs[1]) in (0, 1)
    if not all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:]):
        return False
    axes = query.integers(query.operand(node, 3 if node.op == "Slice" else 1))
    return ([node.attrs.get("axis", 0)] if node.op == "Gather" else axes) in ([1], [-1])


def _source(tensor: gs.Tensor, mask: gs.Tensor) -> tuple[gs.Tensor, list[gs.Node]] | None:
    steps: list[gs.Node] = []
    while node := query.producer(tensor, "Cast", "Gather", "GatherND", "Mul", "Slice", "Squeeze"):
        is_lookup = node.op.startswith("Gather") and not any(node.attrs.values())
        if is_lookup and _mask_of(node.inputs[1]) is mask:
            return node.inputs[0], steps
        if node.op == "GatherND" or not _is_across(node):
            return None
        tensor, steps = node.inputs[0], [node, *steps]
    return None


def _for_all(rows: gs.Tensor, steps: list[gs.Node], edit: Rewriter) -> gs.Tensor:
    for step in steps:
        (rows,) = edit.copy(step, [rows, *step.inputs[1:]])
    return rows
