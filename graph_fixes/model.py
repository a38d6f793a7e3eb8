"""The graph that the stages hand to one another, with what GraphSurgeon does not keep."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs
import onnx_ir as ir

from graph_fixes.origin import Origin

_WIDEST = 160


@dataclass
class Model:
    """Nodes stay in topological order, and all names are unique across subgraphs.

    Weights are NumPy arrays that may be views of the user's tensors or of a mapped file:
    replace them, never write into them.
    """

    graph: gs.Graph
    # An empty model that holds the file's opsets, producer, metadata and declared outputs.
    header: ir.Model
    # By node name.
    origins: dict[str, Origin] = field(default_factory=dict)
    # By node name: why a pass that matched the node had to leave it.
    declined: dict[str, str] = field(default_factory=dict)
    # By node name: why the node keeps sizes that depend on the data from being padded.
    blockers: dict[str, str] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set, repr=False)
    _serial: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        for graph in self.graphs():
            self._names.update(node.name for node in graph.nodes)
            self._names.update(graph.tensors())

    @property
    def opset(self) -> int:
        return self.header.opset_imports.get("", 0)

    def graphs(self) -> Iterator[gs.Graph]:
        """The main graph, then every subgraph."""
        yield self.graph
        yield from self.graph.subgraphs(recursive=True)

    def nodes(self) -> Iterator[gs.Node]:
        for graph in self.graphs():
            yield from graph.nodes

    def fresh_name(self, stem: str) -> str:
        while True:
            self._serial += 1
            name = f"{stem}_{self._serial}"
            if name not in self._names:
                self._names.add(name)
                return name

    def new_node(
        self,
        op: str,
        inputs: list[gs.Tensor],
        outputs: list[gs.Tensor],
        attrs: dict[str, object],
        *,
        like: gs.Node | None,
    ) -> gs.Node:
        """A node with the origin of `like`. The caller puts it in a graph."""
        node = gs.Node(op, self.fresh_name(f"node_{op}"), attrs, inputs, outputs)
        if like is not None and like.name in self.origins:
            self.origins[node.name] = self.origins[like.name]
        return node

    def rename(self, node: gs.Node, stem: str) -> None:
        old, node.name = node.name, self.fresh_name(stem)
        if old in self.origins:
            self.origins[node.name] = self.origins[old]

    def cite_nodes(self) -> None:
        """A node with no source line becomes its own origin, which what replaces it inherits."""
        for node in self.nodes():
            results, operands = (
                ", ".join(t.name for t in ts) for ts in (node.outputs, node.inputs)
            )
            text = textwrap.shorten(
                f"{results} = {node.op}({operands})", _WIDEST, placeholder=" ..."
            )
            self.origins.setdefault(node.name, Origin(text=text, node=node.name))

    def remove_dead_nodes(self) -> None:
        self.graph.cleanup()
