"""Passes, and the one place where a rule's result replaces a node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.quirks import Fault
from graph_fixes.target import Target

# One entry for each place that was changed.
Changes = list[Origin | None]
# What stands for the node's outputs; None in the list for an output that nothing reads.
Replacement: TypeAlias = gs.Tensor | Sequence[gs.Tensor | None] | None


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Model, Target], Changes]
    # For a workaround: it runs only where the target has this fault.
    fault: Fault | None = None


@dataclass
class Sweep:
    """One walk of one rule over one graph."""

    model: Model
    target: Target
    output_names: frozenset[str]
    graph: gs.Graph
    # For a rule that remembers the nodes it has passed.
    memory: dict[Hashable, Any] = field(default_factory=dict)


class Rewriter(Builder):
    """What a rule gets. Its nodes join the graph only if the rule returns a replacement."""

    anchor: gs.Node

    def __init__(self, sweep: Sweep, anchor: gs.Node) -> None:
        super().__init__(sweep.model, anchor)
        self.target = sweep.target
        self.memory = sweep.memory
        self.is_in_main_graph = sweep.graph is sweep.model.graph
        self._output_names = sweep.output_names

    def is_output(self, tensor: gs.Tensor) -> bool:
        return tensor.name in self._output_names

    def is_used(self, tensor: gs.Tensor) -> bool:
        return bool(tensor.outputs) or self.is_output(tensor)

    def adopt(self, node: gs.Node) -> None:
        """Take over a node of another graph. It keeps its origin if it has one."""
        if origin := self.model.origins.get(self.anchor.name):
            self.model.origins.setdefault(node.name, origin)
        self.nodes.append(node)

    def decline(self, reason: str) -> Replacement:
        """Leave a node that matched. The reason is shown if TensorRT cannot take the node."""
        self.model.declined[self.anchor.name] = reason
        return None

    def _abandon(self) -> None:
        for node in self.nodes:
            node.inputs.clear()

    def _replace(self, replacement: Sequence[gs.Tensor | None]) -> None:
        made_here = {tensor.name for node in self.nodes for tensor in node.outputs}
        outputs = list(self.anchor.outputs)
        self.anchor.inputs.clear()
        self.anchor.outputs.clear()
        stand_ins: dict[str, gs.Tensor] = {}
        for old, new in zip(outputs, replacement, strict=False):
            if new is None or old.is_empty():
                continue
            new = stand_ins.get(new.name, new)
            if new.name not in made_here and self.is_output(old):
                new = self.op("Identity", new)
            elif new.name not in made_here:
                redirect(old, new)
                continue
            # The old tensor stays, with its name and its known shape, and gets a new producer.
            maker = new.inputs[0]
            maker.outputs[maker.outputs.index(new)] = stand_ins[new.name] = old
            redirect(new, old)
            old.dtype = new.dtype if old.dtype is None else old.dtype
            old.shape = new.shape if old.shape is None else old.shape


Rule = Callable[[gs.Node, Rewriter], Replacement]


def redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make every reader of `old` read `new`."""
    for reader in list(old.outputs):
        for index, tensor in enumerate(reader.inputs):
            if tensor is old:
                reader.inputs[index] = new


def rule(*ops: str, fault: Fault | None = None) -> Callable[[Rule], Pass]:
    """Make a pass, named after the function, that offers it each node of `ops` (or every node)."""

    def decorate(function: Rule) -> Pass:
        def run(model: Model, target: Target) -> Changes:
            graphs = list(model.graphs())
            outputs = frozenset(tensor.name for graph in graphs for tensor in graph.outputs)
            changes: Changes = []
            for graph in graphs:
                changes += _sweep(frozenset(ops), function, Sweep(model, target, outputs, graph))
            return changes

        return Pass(function.__name__, run, fault)

    return decorate


def _sweep(ops: frozenset[str], function: Rule, sweep: Sweep) -> Changes:
    nodes: list[gs.Node] = []
    changes: Changes = []
    for node in sweep.graph.nodes:
        if (ops and node.op not in ops) or not query.is_standard(node) or query.is_marker(node):
            nodes.append(node)
            continue
        edit = Rewriter(sweep, node)
        replacement = function(node, edit)
        if replacement is None:
            edit._abandon()
            nodes.append(node)
        else:
            edit._replace([replacement] if isinstance(replacement, gs.Tensor) else replacement)
            nodes += edit.nodes
            changes.append(sweep.model.origins.get(node.name))
    sweep.graph.nodes = nodes
    return changes
