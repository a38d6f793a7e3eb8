"""From what the user has to an ONNX graph, its call signature, and a reference to check it by."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx

from bridge.errors import UsageError
from bridge.export.collector import collector_paused
from bridge.export.exported import Exported, Request
from bridge.export.torch_release import importing_torch_internals
from bridge.turns import TURN

__all__ = ["Exported", "Request", "existing_file", "export"]


def export(model: Any, request: Request) -> Exported:
    if isinstance(model, str | os.PathLike):
        model = existing_file(model)
    # Imported here, since an ONNX file needs no torch.
    if isinstance(model, onnx.ModelProto) or (
        isinstance(model, Path) and model.suffix.lower() != ".pt2"
    ):
        from bridge.export.from_onnx import from_onnx

        return from_onnx(model, request)
    with TURN, collector_paused():
        with importing_torch_internals():
            from bridge.export.from_torch import from_torch

        return from_torch(model, request)


def existing_file(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    return path
