"""From whatever the user has to an ONNX graph, its call signature, and a reference to check it by."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx

from bridge.errors import UsageError
from bridge.export.exported import Exported, Request

__all__ = ["Exported", "Request", "export"]


def export(model: Any, request: Request) -> Exported:
    if isinstance(model, str | os.PathLike):
        model = Path(model).expanduser()
        if not model.is_file():
            raise UsageError(
                f"{model} is not a file.", "Pass a model, or the path of a .pt2 or .onnx file."
            )
    # Imported here, since an ONNX file needs no torch.
    if isinstance(model, onnx.ModelProto) or (
        isinstance(model, Path) and model.suffix.lower() != ".pt2"
    ):
        from bridge.export.from_onnx import from_onnx

        return from_onnx(model, request)
    from bridge.export.from_torch import from_torch

    return from_torch(model, request)
