"""Differences that are no fault: choices between near ties, and a model that magnifies rounding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from graph_fixes import Model, query

_PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
)
# Operator -> its output that holds positions.
_CHOICES = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}
_TF32_DROPPED_BITS = 13


def rounded_choices(model: Model) -> Iterator[gs.Node]:
    """The nodes that pick positions by values that a GPU rounds, as a router or an argmax does."""
    return _choices(model.graph, set())


def has_choices(model: Model) -> bool:
    suppresses = any(map(query.is_suppression, model.graph.nodes))
    return any(rounded_choices(model)) or (suppresses and has_products(model))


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


def has_products(model: Model) -> bool:
    return any(node.op in _PRODUCTS for node in model.nodes())


def with_tf32_weights(model: Model) -> Model:
    """A copy whose weights have the 10 bits that TensorRT's float32 products use."""
    copy = graph_fixes.clone(model)
    products = (node for node in copy.nodes() if node.op in _PRODUCTS)
    for weight in {tensor.name: tensor for node in products for tensor in node.inputs}.values():
        if (values := query.constant(weight)) is not None and values.dtype == np.float32:
            bits = values.view(np.uint32) + np.uint32(1 << (_TF32_DROPPED_BITS - 1))
            weight.values = np.asarray(bits >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS).view(
                np.float32
            )
    return copy
