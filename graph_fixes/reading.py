"""Opens an ONNX file, or says in one line why it is not one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

# How the files begin that people mistake for an ONNX model.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with: git lfs pull",
    b"/annex/objects": "a git-annex pointer; fetch the real file with: git annex get",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or a .pt2 file",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"<": "a web page or other text; download the raw file",
    b"ftrt": "a TensorRT plan",
}
_HEAD_BYTES = 64


class UnreadableModel(ValueError):
    """The message is one line that names the file and the cause."""


def read_file(path: str | os.PathLike[str]) -> ir.Model:
    """The file as it is, with its external weights mapped, not loaded."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if not head:
            raise UnreadableModel(f"{path} is empty, not an ONNX model.")
        if impostor := _impostor(head):
            raise UnreadableModel(f"{path} is not an ONNX model but {impostor}.")
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise UnreadableModel(f"{path} cannot be read: {error.strerror}.") from error
    except DecodeError as error:
        raise UnreadableModel(f"{path} is cut short, or is not an ONNX model.") from error
    model = read_proto(proto, str(path))
    for tensor, replace in _external_tensors(model):
        replace(_located(path, tensor))
    return model


def read_proto(proto: onnx.ModelProto, title: str = "The proto") -> ir.Model:
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not proto.graph.output or not proto.opset_import:
        lacks = "opset" if proto.graph.output else "graph with outputs"
        raise UnreadableModel(f"{title} is cut short, or is not an ONNX model: it has no {lacks}.")
    if proto.graph.sparse_initializer:
        raise UnreadableModel(f"{title} has sparse initializers; store them as dense tensors.")
    try:
        model = ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        why = str(cause).partition("\n")[0]
        raise UnreadableModel(f"{title} is not a valid ONNX model: {why}") from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for graph in model.graphs():
        for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
            if value is not None and not _is_defined(value):
                raise UnreadableModel(
                    f"{title} is not a valid ONNX model: nothing computes {value.name!r}."
                )
    return model


def files_of(path: Path) -> list[Path]:
    """The file itself, then those that hold its weights."""
    weights = (Path(tensor.path) for tensor, _ in _external_tensors(read_file(path)))
    return [path, *dict.fromkeys(weights)]


def _external_tensors(
    model: ir.Model,
) -> Iterator[tuple[ir.ExternalTensor, Callable[[ir.ExternalTensor], None]]]:
    """Each with a function that puts another in its place."""
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            yield value.const_value, functools.partial(setattr, value, "const_value")
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for node in (node for body in bodies for node in ir.traversal.RecursiveGraphIterator(body)):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                yield attribute.value, functools.partial(_set_attribute, node, name)


def _set_attribute(node: ir.Node, name: str, tensor: ir.ExternalTensor) -> None:
    node.attributes[name] = ir.AttrTensor(name, tensor)


def _impostor(head: bytes) -> str | None:
    return next((what for start, what in _IMPOSTORS.items() if head.startswith(start)), None)


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _located(path: Path, tensor: ir.ExternalTensor) -> ir.ExternalTensor:
    """The tensor, read from the real file behind any link.

    A link may lead to where the model's own file really lies, as in the Hugging Face cache.
    """
    folder = path.absolute().parent.resolve()
    named = Path(os.path.normpath(folder / tensor.location))
    data = Path(os.path.realpath(folder / tensor.location))
    title = f"{path} keeps its weights in {tensor.location}, which"
    homes = folder, path.resolve().parent
    if not named.is_relative_to(folder) or not any(map(data.is_relative_to, homes)):
        raise UnreadableModel(f"{title} leads out of its folder; copy both into one folder.")
    if not data.is_file():
        raise UnreadableModel(f"{title} is missing; copy it beside the model.")
    if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        with data.open("rb") as file:
            raise UnreadableModel(f"{title} is {_impostor(file.read(_HEAD_BYTES)) or 'cut short'}.")
    return ir.ExternalTensor(
        data.name,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
        base_dir=data.parent,
    )
