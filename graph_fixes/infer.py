"""Types and shapes of one node's outputs, so that a pass's nodes are as well known as the rest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model
from graph_fixes.sizes import Size, sizes
from graph_fixes.target import Dim

_LARGEST_READ = 64


def is_described(tensor: gs.Tensor) -> bool:
    if tensor.is_empty():
        return True
    return (
        tensor.dtype is not None
        and tensor.shape is not None
        and all(map(query.is_named, tensor.shape))
    )


def infer(node: gs.Node, model: Model) -> None:
    """Fill in what can be known of the node's outputs. What is known already stays."""
    if not query.is_standard(node) or query.has_subgraphs(node):
        return
    inferred = _by_onnx(node, model.opset)
    for tensor in node.outputs:
        if tensor.name in inferred and inferred[tensor.name].tensor_type.elem_type:
            known = inferred[tensor.name].tensor_type
            tensor.dtype = onnx.helper.tensor_dtype_to_np_dtype(known.elem_type)
            if known.HasField("shape"):
                _refine(tensor, [_plain(dim) for dim in known.shape.dim])
    if (shape := _by_sizes(node)) is not None:
        _refine(node.outputs[0], shape)
    for tensor in node.outputs:
        if tensor.shape is not None and None in tensor.shape:
            # A name lets later nodes see that their sizes are this one.
            tensor.shape = [
                model.fresh_name(query.UNKNOWN_SIZE) if dim is None else dim for dim in tensor.shape
            ]


def _by_onnx(node: gs.Node, opset: int) -> dict[str, onnx.TypeProto]:
    inputs = query.operands(node)
    if any(tensor.dtype is None for tensor in inputs) or not onnx.defs.has(node.op, opset):
        return {}
    types = {
        tensor.name: onnx.helper.make_tensor_type_proto(query.onnx_type(tensor.dtype), tensor.shape)
        for tensor in inputs
    }
    data = {
        tensor.name: onnx.numpy_helper.from_array(tensor.values)
        for tensor in inputs
        if isinstance(tensor, gs.Constant) and tensor.values.size <= _LARGEST_READ
    }
    if node.op in ("GreaterOrEqual", "LessOrEqual"):
        opset = max(opset, 16)  # Their older definitions have no rule for shapes.
    schema = onnx.defs.get_schema(node.op, opset)
    imports = [onnx.helper.make_opsetid("", opset)]
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, query.node_proto(node), {**types, "": onnx.TypeProto()}, data, None, imports
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        # Exporters write nodes that ONNX rejects, and passes exist to mend them.
        return {}


def _by_sizes(node: gs.Node) -> list[Dim] | None:
    """The shape of an output that is given by a computed shape tensor."""
    if (
        node.op == "Range"
        and query.scalar(node.inputs[0]) == 0
        and query.scalar(node.inputs[2]) == 1
    ):
        limit = sizes(node.inputs[1])
        return [limit[0].dim] if limit and limit[0].nonnegative else None
    if node.op == "Pad" and query.operand(node, 3) is None:
        return _unpadded(node.inputs[0].shape, sizes(query.operand(node, 1)))
    if node.op not in ("ConstantOfShape", "Expand", "Reshape"):
        return None
    wanted = sizes(node.inputs[-1])
    if wanted is None:
        return None
    dims = [size.dim if size.nonnegative else None for size in wanted]
    if node.op == "ConstantOfShape":
        return dims
    given = node.inputs[0].shape
    if node.op == "Expand":
        return None if given is None else _broadcast(given, dims)
    if node.attrs.get("allowzero"):
        return dims
    return [
        (given[axis] if given is not None and axis < len(given) else None) if dim == 0 else dim
        for axis, dim in enumerate(dims)
    ]


def _unpadded(shape: Sequence[Dim] | None, widths: list[Size] | None) -> list[Dim] | None:
    """The axes that a Pad leaves as they are."""
    if shape is None or widths is None or len(widths) != 2 * len(shape):
        return None
    sides = zip(shape, widths, widths[len(shape) :], strict=False)
    return [dim if before.number == after.number == 0 else None for dim, before, after in sides]


def _broadcast(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    def merged(one: Dim, other: Dim) -> Dim:
        if one == 1 or other == 1:
            return other if one == 1 else one
        if isinstance(one, int) or one == other:
            return one
        return other if isinstance(other, int) else None

    pairs = itertools.zip_longest(reversed(first), reversed(second), fillvalue=1)
    return [merged(one, other) for one, other in pairs][::-1]


def _plain(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    return dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None


def _refine(tensor: gs.Tensor, shape: list[Dim]) -> None:
    if tensor.shape is None or len(tensor.shape) != len(shape):
        tensor.shape = shape
        return
    tensor.shape = [
        old if new is None or (query.is_named(old) and not isinstance(new, int)) else new
        for old, new in zip(tensor.shape, shape, strict=True)
    ]
