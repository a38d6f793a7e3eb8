"""Between onnx_ir, which reads and writes files of any size, and GraphSurgeon, which edits.

GraphSurgeon's own importer and exporter go through one protobuf (2 GB at most), copy every
weight, and drop node metadata and the types and attributes that they do not know.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import onnx_ir as ir

from graph_fixes.copying import contiguous
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.query import is_named

_Kind = ir.AttributeType
_PLAIN_SCALARS = (_Kind.INT, _Kind.FLOAT, _Kind.STRING)
_PLAIN_LISTS = (_Kind.INTS, _Kind.FLOATS, _Kind.STRINGS)


def to_surgeon(source: ir.Model) -> Model:
    """`source` has no functions, and its nodes are sorted."""
    reader = _Reader(source.graph)
    graph = reader.graph(source.graph)
    declared = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in source.graph.outputs]
    empty = ir.Graph([], declared, nodes=[], opset_imports=dict(source.opset_imports))
    return Model(graph, _with_graph(source, empty), reader.origins)


def to_ir(model: Model) -> ir.Model:
    """The result shares the weights with `model`."""
    writer = _Writer(model)
    graph = writer.graph(model.graph)
    for value in writer.initializers:
        graph.register_initializer(value)
    graph.opset_imports.update(model.header.opset_imports)
    declared = {value.name: value.shape for value in model.header.graph.outputs}
    for output in graph.outputs:
        output.shape = _with_declared_names(output.shape, declared.get(output.name))
    result = _with_graph(model.header, graph)
    # Initializers that are not inputs need IR version 4.
    result.ir_version = max(result.ir_version, 4)
    return result


def clone(model: Model) -> Model:
    """A graph to edit on its own. Weights are shared."""
    result = to_surgeon(to_ir(model))
    result.header = model.header
    return result


def _with_graph(source: ir.Model, graph: ir.Graph) -> ir.Model:
    return ir.Model(
        graph,
        ir_version=source.ir_version,
        producer_name=source.producer_name,
        producer_version=source.producer_version,
        domain=source.domain,
        model_version=source.model_version,
        doc_string=source.doc_string,
        metadata_props=dict(source.metadata_props),
    )


def _with_declared_names(inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
    if inferred is None or declared is None or len(inferred) != len(declared):
        return declared if inferred is None else inferred
    return ir.Shape(
        mine if is_named(_plain(mine)) or not isinstance(_plain(theirs), str) else theirs
        for mine, theirs in zip(inferred, declared, strict=True)
    )


def _plain(dim: int | ir.SymbolicDim) -> int | str | None:
    return dim if isinstance(dim, int) else dim.value


class _Reader:
    def __init__(self, main: ir.Graph) -> None:
        self.origins: dict[str, Origin] = {}
        self._tensors: dict[ir.Value, gs.Tensor] = {}
        self._node_names: set[str] = set()
        self._tensor_names: set[str] = set()
        # First, so that the model's own inputs and outputs keep their names.
        for value in (*main.inputs, *main.outputs):
            self._tensor(value)

    def graph(self, graph: ir.Graph) -> gs.Graph:
        inputs = [self._tensor(value) for value in graph.inputs if not value.is_initializer()]
        nodes = [self._node(node) for node in graph]
        outputs = [self._tensor(value) for value in graph.outputs]
        return gs.Graph(nodes, inputs, outputs, name=graph.name, doc_string=graph.doc_string)

    def _node(self, node: ir.Node) -> gs.Node:
        name = _unique(node.name or f"node_{node.op_type}", self._node_names)
        if origin := Origin.from_metadata(node.metadata_props):
            self.origins[name] = origin
        inputs = [self._tensor(value) for value in node.inputs]
        outputs = [self._tensor(value) for value in node.outputs]
        attrs = {key: self._attribute(attr) for key, attr in node.attributes.items()}
        return gs.Node(node.op_type, name, attrs, inputs, outputs, node.domain or None)

    def _attribute(self, attr: ir.Attr) -> Any:
        if attr.type == _Kind.GRAPH:
            return self.graph(attr.value)
        if attr.type == _Kind.TENSOR:
            return gs.Constant("", _values(attr.value))
        if attr.type in _PLAIN_SCALARS:
            return attr.value
        return list(attr.value) if attr.type in _PLAIN_LISTS and attr.value else attr

    def _tensor(self, value: ir.Value | None) -> gs.Tensor:
        if value is None or not value.name:
            return gs.Variable.empty()
        if value not in self._tensors:
            self._tensors[value] = self._new_tensor(value, _unique(value.name, self._tensor_names))
        return self._tensors[value]

    @staticmethod
    def _new_tensor(value: ir.Value, name: str) -> gs.Tensor:
        if value.is_initializer() and value.const_value is not None:
            return gs.Constant(name, _values(value.const_value))
        if value.type is None or value.dtype == ir.DataType.UNDEFINED:
            return gs.Variable(name)
        if not isinstance(value.type, ir.TensorType):
            # Sequences and optionals show no dtype to the passes, and keep their type here.
            return gs.Variable(name, type=(value.type, value.shape))
        shape = None if value.shape is None else [_plain(dim) for dim in value.shape]
        return gs.Variable(name, value.type.dtype.numpy(), shape)


def _values(tensor: ir.TensorProtocol) -> np.ndarray:
    """ONNX takes strings as objects, and onnx-ir 1.0 gives them as bytes of a fixed width."""
    return np.asarray(tensor.numpy(), object if tensor.dtype == ir.DataType.STRING else None)


def _unique(name: str, taken: set[str]) -> str:
    candidate = name
    while candidate in taken:
        candidate = f"{candidate}_{len(taken)}"
    taken.add(candidate)
    return candidate


class _Writer:
    def __init__(self, model: Model) -> None:
        self.initializers: list[ir.Value] = []
        self._model = model
        self._values: dict[str, ir.Value] = {}

    def graph(self, graph: gs.Graph) -> ir.Graph:
        inputs = [self._value(tensor) for tensor in graph.inputs]
        nodes = [self._node(node) for node in graph.nodes]
        outputs = [self._value(tensor) for tensor in graph.outputs]
        if graph is not self._model.graph:
            # Constants live in the main graph, and a subgraph must make its own outputs.
            for index, tensor in enumerate(graph.outputs):
                if isinstance(tensor, gs.Constant):
                    source, name = outputs[index], self._model.fresh_name(tensor.name)
                    outputs[index] = ir.Value(name=name, type=source.type, shape=source.shape)
                    nodes.append(ir.node("Identity", [source], outputs=[outputs[index]]))
        return ir.Graph(
            inputs, outputs, nodes=nodes, name=graph.name, doc_string=graph.doc_string or None
        )

    def _node(self, node: gs.Node) -> ir.Node:
        origin = self._model.origins.get(node.name)
        return ir.node(
            node.op,
            [None if tensor.is_empty() else self._value(tensor) for tensor in node.inputs],
            {key: self._attribute(value) for key, value in node.attrs.items()},
            domain=node.domain or "",
            outputs=[self._value(tensor) for tensor in node.outputs],
            name=node.name,
            metadata_props=origin.to_metadata() if origin else None,
        )

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, gs.Graph):
            return self.graph(value)
        return _ir_tensor(value) if isinstance(value, gs.Constant) else value

    def _value(self, tensor: gs.Tensor) -> ir.Value:
        if tensor.is_empty():
            return ir.Value(name="")
        if tensor.name not in self._values:
            self._values[tensor.name] = self._new_value(tensor)
        return self._values[tensor.name]

    def _new_value(self, tensor: gs.Tensor) -> ir.Value:
        value = ir.Value(name=tensor.name)
        if isinstance(tensor, gs.Constant):
            value.const_value = _ir_tensor(tensor)
            value.type, value.shape = ir.TensorType(value.const_value.dtype), ir.Shape(tensor.shape)
            self.initializers.append(value)
        elif isinstance(tensor.type, tuple):
            value.type, value.shape = copy.copy(tensor.type)
        elif tensor.dtype is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(tensor.dtype)))
            value.shape = None if tensor.shape is None else ir.Shape(tensor.shape)
        return value


class _Weight(ir.Tensor):
    def tofile(self, file: Any) -> None:
        """NumPy would write a transposed view element by element, which is slower than a copy."""
        ir.Tensor(contiguous(self.numpy())).tofile(file)


def _ir_tensor(constant: gs.Constant) -> ir.TensorProtocol:
    if constant.values.dtype.kind in "OSU":
        return ir.StringTensor(constant.values.astype(np.bytes_), name=constant.name)
    return _Weight(constant.values, name=constant.name)
