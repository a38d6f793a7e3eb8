"""Computes once what the graph computes twice.

    x[mask] = x[mask] * 2

    before: NonZero(mask) for the read, and NonZero(mask) again for the write
    after:  one NonZero

Other passes then see that two tensors are the same, and a weight that several layers share is
transposed once and so stays one weight.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule

_LARGEST_COMPARED = 64


@rule()
def common_nodes(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.op in query.RANDOM or node.op == "Identity" or query.has_subgraphs(node):
        return None
    key = (
        node.op,
        tuple(map(_identity, node.inputs)),
        tuple((name, _identity(value)) for name, value in sorted(node.attrs.items())),
        tuple(tensor.is_empty() for tensor in node.outputs),
    )
    first = edit.memory.setdefault(key, node)
    return None if first is node else list(first.outputs)


def _identity(value: object) -> Hashable:
    if not isinstance(value, gs.Tensor):
        return repr(value)
    values = query.constant(value)
    if values is not None and values.size <= _LARGEST_COMPARED:
        return str(values.dtype), values.shape, values.tobytes()
    return value.name or id(value) * (values is not None)
