"""Traces a function once, and copies its nodes for further calls with other tensors.

    *new_results = Again(*operands, *results, *new_operands)

That marker stands for a further call until the graph is translated, which is most of the time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from bridge.errors import ExportError
from bridge.export.flow.fold import DOMAIN, depending_on, needed_for
from graph_fixes import Model, formulas, query

_AGAIN = "Again"


@dataclass(frozen=True)
class TracedCall:
    # The path of the module that made it.
    module: str
    # All that differs in a further call, weights too.
    operands: Sequence[Tensor]
    results: Sequence[Tensor]

    def again(self, module: str, operands: Sequence[Tensor]) -> list[Tensor]:
        results = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{_AGAIN}",
            [*self.operands, *self.results, *operands],
            {"first": self.module, "module": module, "count": len(operands)},
            dtypes=[result.dtype for result in self.results],
            shapes=[result.shape for result in self.results],
            version=1,
        )
        return [new.to(old.device) for new, old in zip(results, self.results, strict=True)]


def copy_repeats(model: Model) -> None:
    """Raises if a traced call did anything that its copies would not."""
    # All copies of one traced call have the same body.
    markers = {node.attrs["first"]: node for node in model.graph.nodes if _is_marker(node)}
    bodies = {first: _body(marker, model) for first, marker in markers.items()}
    nodes: list[gs.Node] = []
    for node in model.graph.nodes:
        nodes += _copied(node, bodies[node.attrs["first"]], model) if _is_marker(node) else [node]
    model.graph.nodes = nodes


def _is_marker(node: gs.Node) -> bool:
    return node.op == _AGAIN and node.domain == DOMAIN


def _parts(marker: gs.Node) -> tuple[list[gs.Tensor], ...]:
    tensors, count = list(marker.inputs), marker.attrs["count"]
    return tensors[:count], tensors[count:-count], tensors[-count:]


def _body(marker: gs.Node, model: Model) -> list[gs.Node]:
    """The nodes between the operands and the results of the traced call."""
    operands, results, _ = _parts(marker)
    readers = (node for node in model.graph.nodes if node.op not in query.READS_NO_VALUES)
    inside, varying = depending_on(operands, (node for node in readers if not _is_marker(node)))
    needed = needed_for(results, varying)
    body = [node for node in varying.values() if any(t.name in needed for t in node.outputs)]
    own, private = {node.name for node in body}, (needed & inside) - {t.name for t in results}
    others = (node for node in varying.values() if node.name not in own)
    is_leaking = any(tensor.name in private for node in others for tensor in node.inputs)
    sizes = _size_names(model.graph.inputs)
    if is_leaking or not all(_can_copy(node, sizes) for node in body):
        raise ExportError(f"The nodes of {marker.attrs['first']} do not stand for other layers.")
    return body


def _can_copy(node: gs.Node, sizes: set[str]) -> bool:
    """A size that depends on the data is another in each copy."""
    is_plain = query.is_standard(node) and not query.has_subgraphs(node)
    return is_plain and _size_names(node.outputs) <= sizes


def _size_names(tensors: Sequence[gs.Tensor]) -> set[str]:
    dims = {dim for tensor in tensors for dim in tensor.shape or () if query.is_named(dim)}
    return {name for dim in dims for name in formulas.names_in(formulas.parse(dim))}


def _copied(marker: gs.Node, body: Sequence[gs.Node], model: Model) -> list[gs.Node]:
    operands, results, new_operands = _parts(marker)
    twins = {old.name: new for old, new in zip(operands, new_operands, strict=True)}
    first, module, nodes = marker.attrs["first"], marker.attrs["module"], []
    for node in body:
        for old in (tensor for tensor in node.outputs if not tensor.is_empty()):
            shape = None if old.shape is None else list(old.shape)
            twins[old.name] = gs.Variable(model.fresh_name(old.name), old.dtype, shape, old.type)
        inputs, outputs = (
            [twins.get(t.name, t) for t in own] for own in (node.inputs, node.outputs)
        )
        nodes.append(model.new_node(node.op, inputs, outputs, dict(node.attrs), like=None))
        if origin := model.origins.get(node.name):
            path = f"{origin.module}.".replace(f"{first}.", f"{module}.", 1)[:-1]
            model.origins[nodes[-1].name] = replace(origin, module=path)
    new_results = list(marker.outputs)
    marker.inputs.clear()
    marker.outputs.clear()
    for old, new in zip(results, new_results, strict=False):
        nodes.append(model.new_node("Identity", [twins.get(old.name, old)], [new], {}, like=None))
    return nodes
