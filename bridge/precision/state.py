"""Sums that run on from call to call. In half precision their error would grow with each."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

from bridge.precision.hazards import Kept
from bridge.signature import Signature
from graph_fixes import Model, query
from graph_fixes.passes.workarounds.branches import INDEXED

_MOVES = frozenset("Concat Expand Reshape Slice Squeeze Transpose Unsqueeze".split())
_CARRIES = _MOVES | query.ELEMENTWISE | set(INDEXED)


def running_sums(model: Model, signature: Signature) -> Kept:
    tensors, kept = model.graph.tensors() if signature.states else {}, Kept()
    for state in signature.states:
        after = _reached(
            tensors[state.input].outputs, lambda n: (r for t in n.outputs for r in t.outputs)
        )
        before = _reached(
            tensors[state.output].inputs, lambda n: (p for t in n.inputs for p in t.inputs)
        )
        between = after.keys() & before.keys()
        if any(after[name].op in ("Add", "Sub") for name in between):
            kept |= dict.fromkeys(between, "it adds up from call to call")
    return kept


def _reached(
    first: Iterable[gs.Node], further: Callable[[gs.Node], Iterable[gs.Node]]
) -> dict[str, gs.Node]:
    found, pending = dict[str, gs.Node](), list(first)
    while pending:
        if (node := pending.pop()).op in _CARRIES and node.name not in found:
            found[node.name] = node
            pending += further(node)
    return found
