"""Converts a graph to a precision, leaving in float32 what computes positions and sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.report import KeptNode
from graph_fixes import Model, Origin, floats, query
from graph_fixes.build import Builder

PRECISIONS = (None, "fp32", "fp16", "bf16", "auto")
DTYPES = {"fp32": floats.FLOAT32, "fp16": np.dtype(np.float16), "bf16": query.BFLOAT16}

# Leaves room in float16 for the score that is added to it.
_LOWEST_MASK = -3e4
_WEIGHTED = frozenset({"Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"})


def precision_of(model: Model) -> str:
    """The coarsest floating-point type in the graph, which decides how exact it can be."""
    found = floats.float_types(model)
    return next((name for name in ("bf16", "fp16") if DTYPES[name] in found), "fp32")


def has_bfloat16(model: Model) -> bool:
    return precision_of(model) == "bf16"


def converted(fixed: Model, precision: str | None, kept: Collection[str] = ()) -> Model:
    """A copy at `precision`, in which the nodes named in `kept` compute in float32."""
    model = graph_fixes.clone(fixed)
    if precision is None:
        return model
    dtype = DTYPES[precision]
    narrowed = data_nodes(model) - set(kept) if dtype != floats.FLOAT32 else set()
    narrowed |= _computed_weights(model, narrowed) - set(kept)
    if precision == "fp16":
        _saturate_masks(model, narrowed)

    def choose(node: gs.Node) -> np.dtype | None:
        if node.name in narrowed:
            return dtype
        return floats.FLOAT32 if node.name in kept or dtype == floats.FLOAT32 else None

    floats.retype(model, choose)
    for node in model.nodes():
        # Within 5e-4 of the exact form, which is half precision's own step at 1; and erf is what
        # makes a transformer's widest matrix product half again as slow.
        if node.op == "Gelu" and node.name in narrowed:
            node.attrs["approximate"] = "tanh"
    return model


def kept_nodes(model: Model, kept: Mapping[str, str]) -> list[KeptNode]:
    """For the report: those of `kept` that would otherwise have been converted."""
    listed = data_nodes(model) & kept.keys()
    return [
        KeptNode(
            node.name,
            node.op,
            kept[node.name],
            model.origins.get(node.name, Origin()),
        )
        for node in model.nodes()
        if node.name in listed
        and any(t.dtype in query.FLOAT_TYPES for t in (*node.inputs, *node.outputs))
    ]


def _computed_weights(model: Model, narrowed: Collection[str]) -> set[str]:
    """The Transposes and DequantizeLinears of weights that only narrowed layers read.

    A tied weight is then stored once, and a quantized one goes straight to its product.
    """
    outputs = {tensor.name for graph in model.graphs() for tensor in graph.outputs}
    return {
        node.name
        for node in model.nodes()
        if node.op in ("DequantizeLinear", "Transpose")
        and _is_weight(weight := node.outputs[0])
        and weight.name not in outputs
        and weight.outputs
        and all(reader.op in _WEIGHTED and reader.name in narrowed for reader in weight.outputs)
    }


def _saturate_masks(model: Model, narrowed: Collection[str]) -> None:
    """finfo.min would become minus infinity, and a row of those gives NaN."""
    for graph in model.graphs():
        nodes: list[gs.Node] = []
        saturated: dict[str, gs.Tensor] = {}
        for node in graph.nodes:
            mask = query.operand(node, 3) if node.op == "Attention" else None
            if node.name in narrowed and mask is not None and mask.dtype in query.FLOAT_TYPES:
                if mask.name not in saturated:
                    edit = Builder(model, node)
                    saturated[mask.name] = edit.op("Max", mask, _LOWEST_MASK)
                    nodes += edit.nodes
                node.inputs[3] = saturated[mask.name]
            nodes.append(node)
        graph.nodes = nodes


def data_nodes(model: Model) -> set[str]:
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
    if dequantize := query.producer(tensor, "DequantizeLinear"):
        return isinstance(dequantize.inputs[0], gs.Constant) and query.rank(tensor) == 2
    is_float_constant = isinstance(tensor, gs.Constant) and tensor.dtype in query.FLOAT_TYPES
    return is_float_constant and sum(size > 1 for size in tensor.shape) > 1
