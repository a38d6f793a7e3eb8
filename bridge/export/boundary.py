"""The graph's inputs and outputs: their names, and types that TensorRT can bind."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import Model, query

# TensorRT rejects these as inputs, or (float64) reads them as another type without a word.
_BINDABLE = {
    "float64": "float32",
    "int16": "int32",
    "uint16": "int32",
    "uint32": "int64",
    "uint64": "int64",
}

FLOAT64_NOTE = "float64 is computed in float32; inputs and outputs keep their type."
NOISE_NOTE = "The engine draws new random numbers in each call; engine.seed(n) repeats them."


def name_boundary(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Rename in order. Every output becomes a tensor of its own, as TensorRT needs."""
    graph = model.graph
    wanted = {*inputs, *outputs}
    for inner in model.graphs():
        for tensor in inner.tensors().values():
            if tensor.name in wanted:
                tensor.name = model.fresh_name(tensor.name)
    for tensor, name in zip(graph.inputs, inputs, strict=True):
        tensor.name = name
    for index, (tensor, name) in enumerate(zip(graph.outputs, outputs, strict=True)):
        if not tensor.inputs or tensor.name in wanted:
            graph.outputs[index] = gs.Variable(name, tensor.dtype, tensor.shape)
            like = tensor.inputs[0] if tensor.inputs else None
            graph.nodes.append(
                model.new_node("Identity", [tensor], [graph.outputs[index]], {}, like=like)
            )
        graph.outputs[index].name = name


def make_bindable(model: Model) -> None:
    """Give inputs and outputs types that TensorRT takes, with casts to and from the model's own."""
    graph = model.graph
    for tensors in (graph.inputs, graph.outputs):
        for index, inner in enumerate(tensors):
            if (bindable := _BINDABLE.get(np.dtype(inner.dtype).name)) is None:
                continue
            outer = tensors[index] = gs.Variable(inner.name, np.dtype(bindable), inner.shape)
            inner.name = model.fresh_name(inner.name)
            source, result = (outer, inner) if tensors is graph.inputs else (inner, outer)
            like = next(iter([*inner.inputs, *inner.outputs]), None)
            cast = model.new_node(
                "Cast", [source], [result], {"to": query.onnx_type(result.dtype)}, like=like
            )
            graph.nodes.insert(0 if tensors is graph.inputs else len(graph.nodes), cast)


def described_shape(tensor: gs.Tensor, dtype: str) -> tuple[int | str | None, ...] | None:
    """An output's shape as the caller sees it."""
    if tensor.shape is None:
        return None
    shape = tuple(dim if query.is_named(dim) else None for dim in tensor.shape)
    return shape[:-1] if dtype.startswith("complex") else shape
