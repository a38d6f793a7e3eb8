"""Reading and writing ONNX models. Weights are mapped from disk, never gathered in one proto."""

from __future__ import annotations

import keyword
import os
import re
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from graph_fixes import old_resizes
from graph_fixes.convert import to_ir, to_surgeon
from graph_fixes.model import Model
from graph_fixes.reading import read_file, read_proto

# From here on, axes and split sizes are inputs, which is how the passes spell them.
OLDEST_OPSET = 13
# Shape inference and TensorRT's parser read small tensors (shapes, axes) from the graph itself.
_INLINE_BYTES = 1024
# A protobuf holds 2 GiB, nodes included.
_ONE_FILE_BYTES = 1800 << 20
_MAKE_CONTAINERS = frozenset(
    "Optional SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap "
    "SplitToSequence".split()
)

Source = onnx.ModelProto | ir.Model | str | os.PathLike[str]


def load(source: Source, *, trust_shapes: bool = False) -> Model:
    """Read a model. A proto or file is left as it is; an `ir.Model` is taken over.

    Files often carry shapes that are true of the export's example alone, and a pass that believed
    them would freeze a size. So shapes are inferred anew from the inputs, unless `trust_shapes`.
    """
    if isinstance(source, onnx.ModelProto):
        source = read_proto(source)
    elif not isinstance(source, ir.Model):
        source = read_file(source)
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
    _untype_containers(source)
    model = to_surgeon(source)
    for output, shape in zip(model.header.graph.outputs, declared, strict=True):
        output.shape = shape
    return model


def save(model: Model, path: str | os.PathLike[str], *, one_file: bool = False) -> None:
    """Write `path`, and the weights beside it as `<name>.data` if there are any.

    With `one_file` the weights stay inside, unless they are too large for that.
    """
    path = Path(path)
    result = to_ir(model)
    tensors = [value.const_value for value in result.graph.initializers.values()]
    weights = sum(t.nbytes for t in tensors if t is not None and t.nbytes > _INLINE_BYTES)
    data = f"{path.name}.data" if weights > (_ONE_FILE_BYTES if one_file else 0) else None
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
    opset = source.opset_imports[""]
    old_resizes.replace_retired_mode(source)
    common.AddInitializersToInputsPass()(source)
    held = [source.graph.initializers.pop(name) for name in weights]
    proto = ir.to_proto(source)
    for value in held:
        source.graph.register_initializer(value)
    try:
        converted = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return source
    # The converter drops the batch axis of a Scan from the model's own inputs.
    ranks = ([len(v.type.tensor_type.shape.dim) for v in p.graph.input] for p in (proto, converted))
    if any(before != after for before, after in zip(*ranks, strict=False)):
        return source
    source = read_proto(converted)
    for value in source.graph.inputs:
        if value.name in weights:
            value.const_value = weights[value.name]
            source.graph.register_initializer(value)
    if opset < old_resizes.SPELLED_OUT_OPSET:
        common.RemoveInitializersFromInputsPass()(source)
        old_resizes.spell_out(source)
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


def size_name(text: str) -> str:
    """A file's name for a size, which is free text, as an identifier: "batch-size" has no minus."""
    name = text if text.isidentifier() else re.sub(r"\W+", "_", text).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"size_{name}"


def _is_unnamed(dim: int | ir.SymbolicDim) -> bool:
    return dim < 0 if isinstance(dim, int) else dim.value in (None, "", "?", "None", "-1")


def _forget_shapes(source: ir.Model) -> None:
    for node in ir.traversal.RecursiveGraphIterator(source.graph):
        for value in node.outputs:
            value.shape = None


def _untype_containers(source: ir.Model) -> None:
    """onnx-ir 1.0 gives a sequence or optional that it infers the type of the tensors inside."""
    for node in ir.traversal.RecursiveGraphIterator(source.graph):
        for value in node.outputs if node.op_type in _MAKE_CONTAINERS else ():
            if isinstance(value.type, ir.TensorType):
                value.type = value.shape = None
