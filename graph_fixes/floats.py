"""Changing the floating-point type that each node computes in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model

FLOAT32 = np.dtype(np.float32)
# As Python floats: NumPy would cast the other side of a comparison to float16.
FLOAT16_SMALLEST = float(np.finfo(np.float16).smallest_normal)
FLOAT16_LARGEST = float(np.finfo(np.float16).max)
_CONVERTED = (*query.HALF_TYPES, FLOAT32)
_SCHEMA_NAMES = dict(
    zip(_CONVERTED, ("tensor(float16)", "tensor(bfloat16)", "tensor(float)"), strict=True)
)
# The attribute that decides a result's type, where no input does.
_TYPE_ATTRIBUTES = {"Cast": "to", "EyeLike": "dtype"}
_LARGE_MODEL_BYTES, _LARGE_WEIGHT_BYTES = 256 << 20, 1 << 20

# The type that a node is to compute in; None leaves it as it is.
Choice = Callable[[gs.Node], np.dtype | None]


def retype(model: Model, choose: Choice) -> None:
    """Convert nodes, with casts between those that differ. Inputs and outputs keep their types.

    A converted tensor keeps its name, and a weight is converted once for all its readers.
    """
    weights: dict[tuple[str, np.dtype], gs.Constant] = {}
    declared = {t.name: t.dtype for graph in model.graphs() for t in graph.tensors().values()}
    for graph in list(model.graphs()):
        _Retyper(model, declared, weights).convert(graph, choose)
    # NumPy's half-precision casts are slow, and release the interpreter's lock.
    with ThreadPoolExecutor() as pool:
        arrays = pool.map(lambda key: converted(weights[key].values, key[1]), list(weights))
        for weight, values in zip(weights.values(), arrays, strict=True):
            weight.values = values
    model.remove_dead_nodes()


def widen(model: Model, *, rounding: bool = False) -> None:
    """Compute in float32 what the graph computes in half precision, inputs and outputs too.

    With `rounding`, every such result is rounded to its half type and back. That shows the
    overflow and the error of real half arithmetic, which onnxruntime's CPU provider hides.
    """
    narrow_weights = _large_half_weights(model)
    for graph in list(model.graphs()):
        nodes = []
        for node in graph.nodes:
            for index, tensor in enumerate(node.inputs):
                if tensor.name in narrow_weights:
                    wide = gs.Variable(model.fresh_name(tensor.name), FLOAT32, tensor.shape)
                    node.inputs[index] = wide
                    nodes.append(_cast(model, tensor, wide, FLOAT32, node))
            nodes.append(node)
            halves = [
                (i, t, t.dtype) for i, t in enumerate(node.outputs) if t.dtype in query.HALF_TYPES
            ]
            if halves:
                _set_result_type(node, FLOAT32)
            for index, tensor, dtype in halves if rounding else ():
                exact = node.outputs[index] = gs.Variable(
                    model.fresh_name(tensor.name), FLOAT32, tensor.shape
                )
                # Unset, so that the sweep below leaves this tensor narrow.
                narrow = gs.Variable(model.fresh_name(tensor.name))
                nodes += [
                    _cast(model, exact, narrow, dtype, node),
                    _cast(model, narrow, tensor, FLOAT32, node),
                ]
        graph.nodes = nodes
    for graph in model.graphs():
        for tensor in graph.tensors().values():
            if tensor.name in narrow_weights:
                continue
            if tensor.dtype in query.HALF_TYPES and isinstance(tensor, gs.Constant):
                tensor.values = tensor.values.astype(FLOAT32)
            elif tensor.dtype in query.HALF_TYPES:
                tensor.dtype = FLOAT32


def _large_half_weights(model: Model) -> set[str]:
    """A large model's weights are widened as they are read: a whole copy is twice their size."""
    sizes = {
        tensor.name: tensor.values.nbytes
        for graph in model.graphs()
        for tensor in graph.tensors().values()
        if isinstance(tensor, gs.Constant) and tensor.dtype in query.HALF_TYPES
    }
    if sum(sizes.values()) < _LARGE_MODEL_BYTES:
        return set()
    outputs = {tensor.name for graph in model.graphs() for tensor in graph.outputs}
    return {name for name, size in sizes.items() if size >= _LARGE_WEIGHT_BYTES} - outputs


def float_types(model: Model) -> set[np.dtype]:
    tensors = (tensor for graph in model.graphs() for tensor in graph.tensors().values())
    return {np.dtype(t.dtype) for t in tensors if t.dtype is not None} & set(query.FLOAT_TYPES)


def supports(node: gs.Node, dtype: np.dtype, opset: int) -> bool:
    """Whether the operator is defined for `dtype` wherever the node now has a convertible float."""
    if (
        not query.is_standard(node)
        or query.has_subgraphs(node)
        or not onnx.defs.has(node.op, opset)
    ):
        return False
    tensors = [t for t in (*node.inputs, *node.outputs) if not t.is_empty()]
    if any(tensor.dtype is None for tensor in tensors) or node.op in query.RANDOM:
        return False
    schema = onnx.defs.get_schema(node.op, opset)
    results = [
        _allowed(schema.outputs, i) for i, t in enumerate(node.outputs) if t.dtype in _CONVERTED
    ]
    sources = [
        _allowed(schema.inputs, i) for i, t in enumerate(node.inputs) if t.dtype in _CONVERTED
    ]
    return all(_SCHEMA_NAMES[dtype] in allowed for allowed in (*results, *sources[:1]))


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Finite values stay finite, so that a mask of `finfo.min` does not become minus infinity."""
    limit = float(ml_dtypes.finfo(dtype).max)
    if values.size and not -limit <= float(values.min()) <= float(values.max()) <= limit:
        values = np.where(np.isinf(values), values, values.clip(-limit, limit))
    return values.astype(dtype, order="C")


def _allowed(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> set[str]:
    return set(parameters[min(index, len(parameters) - 1)].types)


def _set_result_type(node: gs.Node, dtype: np.dtype) -> None:
    if node.op in _TYPE_ATTRIBUTES:
        node.attrs[_TYPE_ATTRIBUTES[node.op]] = query.onnx_type(dtype)
    elif node.op == "ConstantOfShape":
        value = node.attrs["value"].values if "value" in node.attrs else np.zeros(1, FLOAT32)
        node.attrs["value"] = gs.Constant("", converted(value, dtype))


def _cast(
    model: Model, source: gs.Tensor, result: gs.Tensor, dtype: np.dtype, like: gs.Node
) -> gs.Node:
    return model.new_node("Cast", [source], [result], {"to": query.onnx_type(dtype)}, like=like)


class _Retyper:
    """Converts one graph, node by node."""

    def __init__(
        self,
        model: Model,
        declared: dict[str, np.dtype],
        weights: dict[tuple[str, np.dtype], gs.Constant],
    ) -> None:
        self._model = model
        self._declared = declared
        self._weights = weights
        self._casts: dict[tuple[str, np.dtype], gs.Tensor] = {}
        self._nodes: list[gs.Node] = []

    def convert(self, graph: gs.Graph, choose: Choice) -> None:
        outputs = {tensor.name for tensor in graph.outputs}
        for node in graph.nodes:
            dtype = choose(node)
            if dtype is not None and not supports(node, dtype, self._model.opset):
                dtype = None
            self._convert_inputs(node, dtype)
            self._nodes.append(node)
            for index, tensor in enumerate(node.outputs):
                if dtype is None or tensor.dtype not in _CONVERTED or tensor.dtype == dtype:
                    continue
                _set_result_type(node, dtype)
                if tensor.name in outputs:
                    inner = node.outputs[index] = gs.Variable(
                        self._model.fresh_name(tensor.name), dtype, tensor.shape
                    )
                    self._casts[tensor.name, dtype] = inner
                    self._nodes.append(_cast(self._model, inner, tensor, tensor.dtype, node))
                else:
                    tensor.dtype = dtype
        graph.nodes = self._nodes

    def _convert_inputs(self, node: gs.Node, dtype: np.dtype | None) -> None:
        if node.op in ("Shape", "Size", "Cast"):  # These read any type as it is.
            return
        for index, tensor in enumerate(node.inputs):
            if tensor.dtype not in _CONVERTED:
                continue
            wanted = np.dtype(self._declared[tensor.name])
            if dtype is not None:
                schema = onnx.defs.get_schema(node.op, self._model.opset)
                wanted = dtype if _SCHEMA_NAMES[dtype] in _allowed(schema.inputs, index) else wanted
            if tensor.dtype != wanted:
                node.inputs[index] = self._as(tensor, wanted, node)

    def _as(self, tensor: gs.Tensor, dtype: np.dtype, reader: gs.Node) -> gs.Tensor:
        key = tensor.name, dtype
        if isinstance(tensor, gs.Constant):
            if (
                key not in self._weights
            ):  # Its values are converted at the end, with all the others.
                self._weights[key] = gs.Constant(self._model.fresh_name(tensor.name), tensor.values)
            return self._weights[key]
        if key not in self._casts:
            self._casts[key] = gs.Variable(self._model.fresh_name(tensor.name), dtype, tensor.shape)
            self._nodes.append(_cast(self._model, tensor, self._casts[key], dtype, reader))
        return self._casts[key]
