"""Keeps the meaning of Resize and Upsample when a model's opset is raised."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

# From here on, attributes say where a Resize samples and how it rounds.
SPELLED_OUT_OPSET = 11
_COORDINATES, _ROUNDING = "coordinate_transformation_mode", "nearest_mode"


def replace_retired_mode(model: ir.Model) -> None:
    """Opset 13 lacks tf_half_pixel_for_nn, which samples half a pixel later than half_pixel."""
    for node in _nearest(model):
        settings = node.attributes.get_string(_COORDINATES), node.attributes.get_string(_ROUNDING)
        if settings == ("tf_half_pixel_for_nn", "floor"):
            _set(node, "half_pixel", "round_prefer_ceil")


def spell_out(model: ir.Model) -> None:
    """For a model raised from before opset 11, where nearest rounds up on an axis that shrinks."""
    for node in _resizes(model):
        node.replace_input_with(1, None)
        _set(node, "asymmetric", "floor")
    for node in _nearest(model):
        scales = node.inputs[2]
        assert scales is not None and node.graph is not None
        known = ir.convenience.get_const_tensor(scales)
        values = None if known is None else known.numpy()
        if values is not None and (values >= 1).all():
            continue
        _set(node, "asymmetric", "ceil")
        if values is not None and (values <= 1).all():
            continue
        # The axes that grow go first, in a node of their own.
        one = ir.node("Constant", [], {"value": ir.tensor(np.ones(1, np.float32))})
        up, down = (ir.node(op, [scales, one.outputs[0]]) for op in ("Max", "Min"))
        grown = ir.node("Resize", [node.inputs[0], None, up.outputs[0]], {"mode": "nearest"})
        _set(grown, "asymmetric", "floor")
        for index, new in enumerate((one, up, down, grown)):
            new.outputs[0].name = f"{node.outputs[0].name}_step_{index}"
            new.metadata_props.update(node.metadata_props)
        node.graph.insert_before(node, [one, up, down, grown])
        node.replace_input_with(0, grown.outputs[0])
        node.replace_input_with(2, down.outputs[0])


def _resizes(model: ir.Model) -> list[ir.Node]:
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    return [node for node in nodes if (node.domain, node.op_type) == ("", "Resize")]


def _nearest(model: ir.Model) -> Iterator[ir.Node]:
    return (n for n in _resizes(model) if n.attributes.get_string("mode", "nearest") == "nearest")


def _set(node: ir.Node, coordinates: str, rounding: str) -> None:
    node.attributes[_COORDINATES] = ir.AttrString(_COORDINATES, coordinates)
    node.attributes[_ROUNDING] = ir.AttrString(_ROUNDING, rounding)
