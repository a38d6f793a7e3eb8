"""Reading and writing ONNX models. Weights are mapped from disk, never gathered in one proto."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from graph_fixes.convert import to_ir, to_surgeon
from graph_fixes.model import Model

# From here on, axes and split sizes are inputs, which is how the passes spell them.
OLDEST_OPSET = 13
# Shape inference and TensorRT's parser read small tensors (shapes, axes) from the graph itself.
_INLINE_BYTES = 1024

Source = onnx.ModelProto | ir.Model | str | os.PathLike[str]


def load(source: Source, *, trust_shapes: bool = False) -> Model:
    """Read a model. A proto or file is left as it is; an `ir.Model` is taken over.

    Files often carry shapes that are true of the export's example alone, and a pass that believed
    them would freeze a size. So shapes are inferred anew from the inputs, unless `trust_shapes`.
    """
    if isinstance(source, onnx.ModelProto):
        source = ir.from_proto(source)
    elif not isinstance(source, ir.Model):
        source = ir.load(source, format="protobuf")
    common.InlinePass()(source)
    common.TopologicalSortPass()(source)
    if 0 < source.opset_imports.get("", 0) < OLDEST_OPSET:
        source = _upgraded(source)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(source)
    common.RemoveInitializersFromInputsPass()(source)
    declared = [value.shape for value in source.graph.outputs]
    _name_input_sizes(source.graph)
    if not trust_shapes:
        _forget_shapes(source)
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(source)
    model = to_surgeon(source)
    for output, shape in zip(model.header.graph.outputs, declared, strict=True):
        output.shape = shape
    return model


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `path`, and the weights beside it as `<name>.data` if there are any."""
    path = Path(path)
    result = to_ir(model)
    tensors = [value.const_value for value in result.graph.initializers.values()]
    has_weights = any(tensor is not None and tensor.nbytes > _INLINE_BYTES for tensor in tensors)
    data = f"{path.name}.data" if has_weights else None
    ir.save(result, path, "protobuf", external_data=data, size_threshold_bytes=_INLINE_BYTES)


def to_proto(model: Model) -> onnx.ModelProto:
    return ir.to_proto(to_ir(model))


def _upgraded(source: ir.Model) -> ir.Model:
    """The model at `OLDEST_OPSET`; as it was if ONNX has no converter for one of its operators."""
    weights = {
        name: value.const_value
        for name, value in source.graph.initializers.items()
        if value.const_value is not None and value.const_value.nbytes > _INLINE_BYTES
    }
    common.AddInitializersToInputsPass()(source)
    held = [source.graph.initializers.pop(name) for name in weights]
    proto = ir.to_proto(source)
    for value in held:
        source.graph.register_initializer(value)
    with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
        source = ir.from_proto(onnx.version_converter.convert_version(proto, OLDEST_OPSET))
        for value in source.graph.inputs:
            if value.name in weights:
                value.const_value = weights[value.name]
                source.graph.register_initializer(value)
    return source


def _name_input_sizes(graph: ir.Graph) -> None:
    """Give each unnamed dynamic axis a name of its own, so that passes and profiles can cite it."""
    for value in graph.inputs:
        if isinstance(value.type, ir.TensorType) and value.shape is not None:
            value.shape = ir.Shape(
                default_size_name(value.name or "", axis) if _is_unnamed(dim) else dim
                for axis, dim in enumerate(value.shape)
            )


def default_size_name(tensor: str, axis: int) -> str:
    stem = "".join(letter if letter.isalnum() else "_" for letter in tensor)
    return f"{stem}_{axis}" if stem.isidentifier() else f"input_{stem}_{axis}"


def _is_unnamed(dim: int | ir.SymbolicDim) -> bool:
    return dim < 0 if isinstance(dim, int) else dim.value in (None, "", "?", "None", "-1")


def _forget_shapes(source: ir.Model) -> None:
    for node in ir.traversal.RecursiveGraphIterator(source.graph):
        for value in node.outputs:
            value.shape = None
