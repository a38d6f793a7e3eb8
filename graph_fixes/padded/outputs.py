"""Hands the last cut of padded outputs, and the check of assumed bounds, over to a runtime.

A repaired graph keeps the model's outputs, so it ends in a Slice by a count. TensorRT cannot plan
for that size, and does not stop at an index that is out of range.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.rewrite import redirect


@dataclass
class Counts:
    """The outputs that were added after the model's own. Each is an int64 vector of one."""

    # By the name of a padded output: (axis, the output that holds its true length).
    trims: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    # By the name of an added output: the line whose size exceeds the bound if that output does.
    limits: dict[str, Origin | None] = field(default_factory=dict)


def expose_counts(model: Model, max_data_size: int = 0) -> Counts:
    graph, counts = model.graph, Counts()
    exposed: dict[str, str] = {}

    def expose(tensor: gs.Tensor, edit: Builder) -> str:
        if tensor.name not in exposed:
            result = edit.op("Identity", tensor)
            exposed[tensor.name] = result.name = model.fresh_name("count")
            graph.outputs.append(result)
            graph.nodes += edit.nodes
        return exposed[tensor.name]

    for output in list(graph.outputs):
        padded, last = output, query.producer(output)
        while (trim := query.producer(padded)) and trim.name.startswith(query.TRIM):
            padded, _, count, axis = trim.inputs
            found = axis.values.item(), expose(count, Builder(model, trim))
            counts.trims.setdefault(output.name, []).append(found)
        if last is not None and padded is not output:
            last.op, last.inputs, output.shape = "Identity", [padded], padded.shape
            model.rename(last, "node_Identity")
    for check in [node for node in graph.nodes if node.name.startswith(query.LIMIT)]:
        edit = Builder(model, check)
        name = expose(edit.op("Add", check.inputs[1], max_data_size), edit)
        counts.limits[name] = model.origins.get(check.name)
        redirect(check.outputs[0], check.inputs[0])
    if exposed:
        model.remove_dead_nodes()
    return counts
