"""Makes a Loop of the nodes between the two markers that tracing left around a loop's body.

step, *old = Begin(count, *first)
_, *last, *stacked = End(step, *new, *collected)
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from bridge.errors import ExportError, Place
from graph_fixes import Model, query

DOMAIN, BEGIN, END = "onnx_bridge", "LoopBegin", "LoopEnd"


def fold_loops(model: Model) -> None:
    """An inner loop ends before the one around it, and so is folded first."""
    ends = [node for node in model.graph.nodes if node.op == END and node.domain == DOMAIN]
    for end in ends:
        _fold(end, model)
    if ends:
        model.remove_dead_nodes()
    for node in model.graph.nodes:
        if node.op == BEGIN and node.domain == DOMAIN:  # Its results are read, and its end's not.
            raise _unseen(node, model)
    model.header.opset_imports.pop(DOMAIN, None)


def _fold(end: gs.Node, model: Model) -> None:
    begin = end.inputs[0].inputs[0]
    while begin.op != BEGIN:
        begin = begin.inputs[0].inputs[0]
    nodes = model.graph.nodes
    inside, varying = depending_on(begin.outputs, (node for node in nodes if node is not end))
    used = {t.name for t in model.graph.outputs} | {t.name for n in nodes for t in _read(n)}
    kept = {i for i, tensor in enumerate(end.outputs) if i and tensor.name in used}
    while True:
        needed = needed_for((end.inputs[i] for i in kept), varying)
        if not (more := {i for i, t in enumerate(begin.outputs) if i and t.name in needed} - kept):
            break
        kept |= more
    body = [node for node in varying.values() if any(t.name in needed for t in node.outputs)]
    states = sorted(i for i in kept if i < len(begin.outputs))
    results = [model.new_node("Identity", [end.inputs[i]], [], {}, like=end) for i in sorted(kept)]
    goes_on = gs.Variable(model.fresh_name("goes_on"), np.dtype(np.bool_), [])
    results.insert(0, model.new_node("Identity", [goes_on], [], {}, like=end))
    for node in results:
        source = node.inputs[0]
        node.outputs = [gs.Variable(model.fresh_name("next"), source.dtype, source.shape)]
    inputs = [begin.outputs[0], goes_on, *(begin.outputs[i] for i in states)]
    outputs = [node.outputs[0] for node in results]
    graph = gs.Graph([*body, *results], inputs, outputs, name=model.fresh_name("loop"))
    starts = [begin.inputs[0], gs.Variable.empty(), *(begin.inputs[i] for i in states)]
    finals = [end.outputs[i] for i in sorted(kept)]
    for marker in (begin, end):
        marker.inputs.clear()
        marker.outputs.clear()
    loop = model.new_node("Loop", starts, finals, {"body": graph}, like=begin)
    others = (node for node in nodes if node is not begin and node.name not in varying)
    model.graph.nodes = [loop if node is end else node for node in others]
    for node in varying.values():
        if not any(t.name in needed for t in node.outputs):
            node.inputs.clear()
    if any(tensor.name in inside for tensor in model.graph.outputs):
        raise _unseen(loop, model)


def _unseen(loop: gs.Node, model: Model) -> ExportError:
    why = "A tensor of one of its steps is kept in a way that tracing cannot see."
    place = Place(model.origins.get(loop.name), why, "keep it in a variable or a list.")
    return ExportError("A loop over a dynamic size cannot be exported.", places=[place])


def _read(node: gs.Node) -> list[gs.Tensor]:
    return [*query.operands(node), *query.captured(node)]


def depending_on(
    tensors: Iterable[gs.Tensor], nodes: Iterable[gs.Node]
) -> tuple[set[str], dict[str, gs.Node]]:
    """The names of `tensors` and of all that `nodes` make of them, and the nodes that do so."""
    inside, varying = {tensor.name for tensor in tensors}, {}
    for node in nodes:
        if any(tensor.name in inside for tensor in _read(node)):
            inside.update(tensor.name for tensor in node.outputs if not tensor.is_empty())
            varying[node.name] = node
    return inside, varying


def needed_for(results: Iterable[gs.Tensor], among: dict[str, gs.Node]) -> set[str]:
    needed = {tensor.name for tensor in results}
    for node in reversed(among.values()):
        if any(tensor.name in needed for tensor in node.outputs):
            needed.update(tensor.name for tensor in _read(node))
    return needed
