"""Differences that are no fault: choices between near ties, and a model that magnifies rounding."""

from __future__ import annotations

import numpy as np

import graph_fixes
from graph_fixes import Model, query

_PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
)
# Operator -> its output that holds positions.
_CHOICES = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}
_TF32_DROPPED_BITS = 13


def chooses_on_rounded_values(model: Model) -> bool:
    """Whether positions are picked by values that a GPU rounds, as a router or an argmax does."""
    rounded: set[str] = set()
    for node in model.nodes():
        if node.op in _PRODUCTS or any(t.name in rounded for t in query.operands(node)):
            rounded.update(t.name for t in node.outputs if t.dtype in query.FLOAT_TYPES)
            positions = node.outputs[_CHOICES[node.op]] if node.op in _CHOICES else None
            if positions is not None and (positions.outputs or positions in model.graph.outputs):
                return True
    return False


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
