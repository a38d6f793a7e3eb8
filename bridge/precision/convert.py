"""Converts a graph to a precision, leaving in float32 what computes positions and sizes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import Model, floats, query

PRECISIONS = (None, "fp32", "fp16", "bf16", "auto")
DTYPES = {"fp32": floats.FLOAT32, "fp16": np.dtype(np.float16), "bf16": query.BFLOAT16}

_WEIGHTED = frozenset({"Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"})


def precision_of(model: Model) -> str:
    """The coarsest floating-point type in the graph, which decides how exact it can be."""
    found = floats.float_types(model)
    return next((name for name in ("bf16", "fp16") if DTYPES[name] in found), "fp32")


def has_bfloat16(model: Model) -> bool:
    return precision_of(model) == "bf16"


def apply(model: Model, precision: str, keep: Collection[str] = ()) -> None:
    """Convert in place. The nodes named in `keep` compute in float32."""
    dtype = DTYPES[precision]
    carries_data = _data_nodes(model)

    def choose(node: gs.Node) -> np.dtype | None:
        if node.name in keep or dtype == floats.FLOAT32:
            return floats.FLOAT32
        return dtype if node.name in carries_data else None

    floats.retype(model, choose)


def _data_nodes(model: Model) -> set[str]:
    """The nodes that depend on a floating-point input or on a layer's weights.

    The others turn integers into sizes, positions and masks. Half precision cannot count
    past 2048, and there is no time to gain in them.
    """
    data = {
        t.name for graph in model.graphs() for t in graph.inputs if t.dtype in query.FLOAT_TYPES
    }
    nodes = set()
    for node in model.nodes():
        has_weights = node.op in _WEIGHTED and any(map(_is_weight, node.inputs))
        if has_weights or query.has_subgraphs(node) or any(t.name in data for t in node.inputs):
            nodes.add(node.name)
            data.update(t.name for t in node.outputs if t.dtype in query.FLOAT_TYPES)
    return nodes


def _is_weight(tensor: gs.Tensor) -> bool:
    """A matrix, unlike the vector of frequencies that positions are multiplied by."""
    if transpose := query.producer(tensor, "Transpose"):
        tensor = transpose.inputs[0]
    is_float_constant = isinstance(tensor, gs.Constant) and tensor.dtype in query.FLOAT_TYPES
    return is_float_constant and sum(size > 1 for size in tensor.shape) > 1
