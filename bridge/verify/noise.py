"""Finds the choices that rounding may tip, where a difference is no fault."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from graph_fixes import Model, query

_PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
)
# Operator -> its output that holds positions.
_CHOICES = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}


def rounded_choices(model: Model) -> Iterator[gs.Node]:
    """The nodes that pick positions by values that a GPU rounds, as a router or an argmax does."""
    return _choices(model.graph, set())


def has_choices(model: Model) -> bool:
    suppresses = any(map(query.is_suppression, model.graph.nodes))
    has_products = any(node.op in _PRODUCTS for node in model.nodes())
    return any(rounded_choices(model)) or (suppresses and has_products)


def _choices(graph: gs.Graph, rounded: set[str]) -> Iterator[gs.Node]:
    for node in graph.nodes:
        read = query.operands(node)
        for inner in (value for value in node.attrs.values() if isinstance(value, gs.Graph)):
            if any(tensor.name in rounded for tensor in read):
                rounded.update(t.name for t in inner.inputs if t.dtype in query.FLOAT_TYPES)
            yield from _choices(inner, rounded)
            read += inner.outputs
        if node.op in _PRODUCTS or any(tensor.name in rounded for tensor in read):
            rounded.update(t.name for t in node.outputs if t.dtype in query.FLOAT_TYPES)
            positions = node.outputs[_CHOICES[node.op]] if node.op in _CHOICES else None
            if positions is not None and (positions.outputs or positions in graph.outputs):
                yield node
