"""Cuts a piece from a graph: what some tensors need, back to tensors whose values are given."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.diagnose.tensor_files import Feed
from graph_fixes import Model, query

# TensorRT's shape tensors are no longer than this.
_SHAPE_ELEMENTS = 64


def computed(model: Model) -> dict[str, gs.Tensor]:
    """The main graph's computed tensors, in graph order."""
    tensors = (tensor for node in model.graph.nodes for tensor in node.outputs)
    return {tensor.name: tensor for tensor in tensors if not tensor.is_empty()}


def reads(node: gs.Node) -> Iterator[str]:
    """The names that a node reads, those inside its subgraphs too."""
    yield from (tensor.name for tensor in node.inputs if not tensor.is_empty())
    for graph in node.attrs.values():
        if isinstance(graph, gs.Graph):
            yield from (tensor.name for tensor in graph.outputs)
            yield from (name for inner in graph.nodes for name in reads(inner))


def needs(
    model: Model, outputs: Collection[str], stops: Container[str] = ()
) -> tuple[list[gs.Node], set[str]]:
    """The nodes that compute `outputs` when `stops` are given, and every tensor that is used."""
    used, nodes = set(outputs), []
    for node in reversed(model.graph.nodes):
        if any(tensor.name in used and tensor.name not in stops for tensor in node.outputs):
            nodes.append(node)
            used.update(reads(node))
    return nodes[::-1], used


def data_tensors(model: Model) -> set[str]:
    """Those that depend on the inputs' values, and not on weights and shapes alone."""
    data = {tensor.name for tensor in model.graph.inputs}
    for node in model.graph.nodes:
        if node.op not in query.READS_NO_VALUES and not data.isdisjoint(reads(node)):
            data.update(tensor.name for tensor in node.outputs)
    return data


def exposable_on_tensorrt(model: Model) -> set[str]:
    """TensorRT folds weights and shapes away, and holds quantized tensors in types of its own."""
    data = data_tensors(model)
    typed = ((n, t.dtype) for n, t in computed(model).items() if n in data and t.dtype is not None)
    inner = {name for name, dtype in typed if dtype.itemsize > 1 or dtype.kind == "b"}
    return inner | {tensor.name for tensor in model.graph.outputs}


def cut(model: Model, outputs: Sequence[str], given: Feed, dynamic: Container[str]) -> Model:
    """A given tensor becomes an input, which keeps the sizes that are named in `dynamic`.

    One that may be a weight or a shape becomes a constant, as TensorRT needs those to be.
    """
    model = graph_fixes.clone(model)
    graph, data = model.graph, data_tensors(model)
    tensors = {**{tensor.name: tensor for tensor in graph.outputs}, **computed(model)}
    graph.nodes, used = needs(model, outputs, given)
    graph.outputs = [tensors[name] for name in outputs]
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name in used]
    for tensor in (tensors[name] for name in given if name in used):
        values = given[tensor.name]
        values = values if tensor.dtype is None else values.astype(tensor.dtype, copy=False)
        # Its node stays if another of its results is needed.
        node = tensor.inputs[0]
        spare = gs.Variable(model.fresh_name(tensor.name), tensor.dtype, tensor.shape)
        node.outputs[node.outputs.index(tensor)] = spare
        if tensor.name not in data or _may_be_shape(values):
            tensor.to_constant(values)
        else:
            dims = zip(tensor.shape or values.shape, values.shape, strict=True)
            tensor.shape = [dim if dim in dynamic else size for dim, size in dims]
            tensor.dtype = values.dtype
            graph.inputs.append(tensor)
    return model


def _may_be_shape(values: np.ndarray) -> bool:
    return values.dtype.kind == "i" and values.ndim < 2 and values.size <= _SHAPE_ELEMENTS
