"""How many of a tensor's first rows matter to the rest of the graph, as after `keep[:100]`."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def rows_read(rows: gs.Tensor, model: Model) -> float:
    """No result changes if the rows after so many are dropped. Infinity if any may matter."""
    held = [*model.graph.outputs, *(t for node in model.graph.nodes for t in query.captured(node))]
    return _Demand({tensor.name for tensor in held}).of_rows(rows)


class _Demand:
    def __init__(self, read_whole: set[str]) -> None:
        self._read_whole = read_whole

    def of_rows(self, rows: gs.Tensor) -> float:
        if rows.name in self._read_whole or not rows.shape:
            return math.inf
        return max((self._by(reader, rows) for reader in rows.outputs), default=0)

    def _by(self, node: gs.Node, rows: gs.Tensor) -> float:
        if node.op == "Shape":
            is_count = node.outputs[0].shape == [1] and not node.attrs.get("start")
            return self._of_count(node.outputs[0]) if is_count else math.inf
        settings = [query.integers(tensor) for tensor in node.inputs[1:]]
        is_prefix = settings[:1] == [[0]] and settings[2:] in ([], [[0]], [[0], [1]])
        if node.op == "Slice" and is_prefix:
            return settings[1][0] if settings[1] and settings[1][0] >= 0 else math.inf
        return self.of_rows(node.outputs[0]) if _keeps_rows(node, rows) else math.inf

    def _of_count(self, count: gs.Tensor) -> float:
        """From where on a larger count changes nothing."""
        most = math.inf if count.name in self._read_whole else 0
        for node in count.outputs:
            other = [query.scalar(tensor) for tensor in node.inputs if tensor is not count]
            if node.op in ("Gather", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
                is_moved = node.inputs[0] is count
                most = max(most, self._of_count(node.outputs[0]) if is_moved else math.inf)
            elif node.op in ("Min", *_COMPARISONS) and len(other) == 1 and other[0] is not None:
                most = max(most, other[0] + (node.op != "Min"))
            else:
                return math.inf
        return most


def _keeps_rows(node: gs.Node, rows: gs.Tensor) -> bool:
    """Whether each row of the result follows from the same row of `rows`."""
    rank, is_first = len(rows.shape), node.inputs[0] is rows
    if node.op in ("Slice", "Squeeze", "Unsqueeze"):
        axes = query.integers(query.operand(node, 3 if node.op == "Slice" else 1))
        rank += node.op == "Unsqueeze"
        return is_first and axes is not None and all(axis % rank for axis in axes)
    if node.op == "Gather":
        axis = node.attrs.get("axis", 0)
        return node.inputs[1] is not rows and axis % rank > 0 if is_first else axis == 0
    if node.op == "GatherND":
        return not is_first and rank > 1 and not node.attrs.get("batch_dims")
    if node.op == "Reshape":
        return query.integers(node.inputs[1]) == [-1] and list(rows.shape[1:]) == [1]
    return node.op in ("Cast", "Identity")
