"""Outputs with a row for each place that a top-k chose, as the queries of RT-DETR are."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from bridge.verify import noise
from graph_fixes import Model, query

# Among fewer, near ties are rare enough to be told one by one.
_MANY = 32


@dataclass(frozen=True)
class Queries:
    choices: list[gs.Node]
    # By output: its axis of queries. The batch is its first.
    axes: dict[str, int]

    @classmethod
    def of(cls, model: Model) -> Queries:
        choices = {node.name: node for node in noise.rounded_choices(model) if _count(node)}
        counts: dict[str, int] = {}
        for node in model.graph.nodes:
            read = (counts.get(tensor.name, 0) for tensor in query.operands(node))
            if count := _count(node) if node.name in choices else max(read, default=0):
                counts.update({tensor.name: count for tensor in node.outputs})
        axes = {
            output.name: list(output.shape).index(counts[output.name], 1)
            for output in model.graph.outputs
            if counts.get(output.name, -1) in (output.shape or ())[1:-1]
        }
        return cls(list(choices.values()) if axes else [], axes)

    def as_rows(self, name: str, array: np.ndarray) -> np.ndarray:
        """[batch, queries, ...]. It is a view."""
        return np.moveaxis(array, self.axes[name], 1)


def _count(node: gs.Node) -> int:
    """Of a top-k of many entries in each row of a batch, and otherwise 0."""
    shape = node.outputs[0].shape if node.op == "TopK" else None
    count = shape[1] if shape and len(shape) == 2 else None
    return count if isinstance(count, int) and count >= _MANY else 0
