"""The copy of the graph that TensorRT's parser reads, with the spellings that only it takes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from graph_fixes import Model, Origin
from graph_fixes.convert import to_ir

# The parser reads shapes and axes from the graph itself.
_LARGEST_INLINE = 1024


def _attention(node: ir.Node) -> None:
    # Otherwise the build fails wherever no fused kernel fits, which is always so in float32.
    node.attributes.add(ir.AttrInt64("TRT_decomposable", 1))


def _grid_sample(node: ir.Node) -> None:
    # TensorRT knows the modes by their names before opset 20. The pass grid_sample mends "linear".
    if node.attributes.get_string("mode") == "cubic":
        node.attributes.add(ir.AttrString("mode", "bicubic"))


_RESPELLINGS: dict[str, Callable[[ir.Node], None]] = {
    "Attention": _attention,
    "GridSample": _grid_sample,
}


def respell(model: ir.Model) -> None:
    """The result is not standard ONNX, and so is no pass's."""
    for node in model.graph.all_nodes():
        if node.domain == "" and node.op_type in _RESPELLINGS:
            _RESPELLINGS[node.op_type](node)


def write_parser_copy(model: Model, path: Path, stored: Path) -> dict[str, Origin]:
    """Beside `stored`, whose weights it shares. Returns origins, by node and by tensor name."""
    copy, original = to_ir(model), ir.load(stored).graph
    respell(copy)
    _share_weights(copy.graph, original, path)
    _restore_names(copy.graph, original)
    ir.save(copy, path)
    return {
        name: origin
        for node in copy.graph.all_nodes()
        if (origin := Origin.from_metadata(node.metadata_props))
        for name in filter(None, (node.name, *(value.name for value in node.outputs)))
    }


def _share_weights(copy: ir.Graph, original: ir.Graph, path: Path) -> None:
    """Passes replace a weight under a new name, so one that kept its name is in the file."""
    new = {}
    for name, value in copy.initializers.items():
        earlier = original.initializers.get(name)
        if earlier is not None and isinstance(earlier.const_value, ir.ExternalTensor):
            value.const_value = earlier.const_value
        elif value.const_value is not None and value.const_value.nbytes > _LARGEST_INLINE:
            new[value] = value.const_value
    written = ir.external_data.convert_tensors_to_external(
        list(new.values()), path.parent, f"{path.name}.data"
    )
    for value, tensor in zip(new, written, strict=True):
        value.const_value = tensor


def _restore_names(copy: ir.Graph, original: ir.Graph) -> None:
    """A profile names layers, and leads back to a source line through the bundle's graph."""
    makers = {value.name: node.name for node in original.all_nodes() for value in node.outputs}
    taken = {node.name for node in copy.all_nodes()}
    for node in copy.all_nodes():
        if (name := makers.get(node.outputs[0].name, node.name)) not in taken:
            node.name = name
            taken.add(name)
