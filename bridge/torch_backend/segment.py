"""A run of consecutive nodes of a dynamo graph, as a function that PyTorch can run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from graph_fixes import Origin


class Segment:
    """Nodes are never reordered, so what writes in place still does so in its turn."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = list(nodes)
        inside = set(nodes)
        used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        self.inputs = [node for node in used if node not in inside and node.op != "get_attr"]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        graph = torch.fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in [*(node for node in used if node.op == "get_attr"), *nodes]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            # The rest of dynamo's notes would mislead the exporter.
            copies[node].meta = {"stack_trace": node.stack_trace} if node.stack_trace else {}
        graph.output(tuple(copies[node] for node in self.outputs))
        self._originals = {copy: node for node, copy in copies.items()}
        self.module = torch.fx.GraphModule(nodes[0].graph.owning_module or {}, graph)

    def operations(self) -> list[list[Node]]:
        """Each node with those that take its results apart, since only tensors can be handed on."""
        found: list[list[Node]] = []
        for node in self.nodes:
            is_part = found and node.target is operator.getitem and node.args[0] in found[-1]
            if is_part and isinstance(node.all_input_nodes[0].meta.get("example_value"), Sequence):
                found[-1].append(node)
            else:
                found.append([node])
        return found

    def interpret(
        self, values: Sequence[Any], run: Callable[[Node, Callable[[], Any]], Any]
    ) -> Any:
        """Node by node: `run` gets dynamo's node, and a function that computes its result."""
        originals = self._originals

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: Node) -> Any:
                compute = super().run_node
                if node.op in ("placeholder", "output"):
                    return compute(node)
                return run(originals[node], lambda: compute(node))

        interpreter = Interpreter(self.module)
        interpreter.extra_traceback = False
        return interpreter.run(*values)


@dataclass
class Rehearsal:
    """What a run on copies of the inputs has shown."""

    # Positions of the inputs that the segment writes into.
    written: list[int] = field(default_factory=list)
    random: list[Node] = field(default_factory=list)
    results: dict[Node, Any] = field(default_factory=dict)


def rehearse(segment: Segment, values: Sequence[Any], keep: Sequence[Node] = ()) -> Rehearsal:
    """Leaves the inputs and the random generators as they were. Keeps the results of `keep`."""
    found = Rehearsal(results=dict(zip(segment.inputs, values, strict=True)))
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in values]
    gpus = list({v.device for v in values if isinstance(v, torch.Tensor) and v.is_cuda})

    def generators() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    def run(node: Node, compute: Callable[[], Any]) -> Any:
        before = generators()
        result = compute()
        if not all(map(torch.equal, before, generators())):
            found.random.append(node)
        if node in keep:
            found.results[node] = result
        return result

    with torch.random.fork_rng(gpus):
        segment.interpret(copies, run)
    for index, (value, copy) in enumerate(zip(values, copies, strict=True)):
        # Batch normalisation updates its statistics without counting a version.
        if isinstance(copy, torch.Tensor) and (
            copy._version or ((copy != value) & ~value.isnan()).any()
        ):
            found.written.append(index)
    return found


def origin_of(node: Node) -> Origin | None:
    return Origin.from_stack_trace(node.stack_trace or "")
