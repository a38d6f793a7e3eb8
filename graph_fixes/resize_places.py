"""Where the entries of a Resize's result lie in its input."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes.build import Builder

_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


def coordinates(node: gs.Node) -> str | None:
    """None for a mode that `places` lacks."""
    mode = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    return mode if mode in _COORDINATES else None


def places(
    own: gs.Tensor,
    mode: str,
    old: gs.Tensor,
    new: gs.Tensor,
    over: gs.Tensor,
    under: gs.Tensor,
    edit: Builder,
) -> tuple[gs.Tensor, gs.Tensor]:
    """Of the entries `own`, as a fraction with an even bottom. A step is `over / under`.

    In whole numbers, so that a place on the edge between two pixels falls alike everywhere.
    """
    if mode == "align_corners":
        over, under = edit.op("Sub", old, 1), edit.op("Max", edit.op("Sub", new, 1), 1)
    top = edit.op("Mul", own, edit.op("Mul", over, 2))
    if mode.endswith("half_pixel"):
        top = edit.op("Add", top, edit.op("Sub", over, under))
    if mode == "pytorch_half_pixel":
        top = edit.op("Mul", top, edit.op("Min", edit.op("Sub", new, 1), 1))
    return top, edit.op("Mul", under, 2)
