"""A PyTorch model to a TensorRT engine that is fast and shown to be right, in one call."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from bridge.errors import (
    BridgeError,
    BuildError,
    BundleError,
    CallError,
    ExportError,
    FixError,
    PrecisionError,
    ProfileError,
    RunError,
    UsageError,
    VerificationError,
)
from bridge.options import Options, Tolerance

if TYPE_CHECKING:
    from bridge.acceleration import Acceleration, FallbackWarning, accelerate
    from bridge.bundle import load
    from bridge.deploy import rebuild_bundle, verify_bundle, write_triton_repository
    from bridge.diagnose.comparison import compare
    from bridge.pipeline import export_and_build
    from bridge.report import Report
    from bridge.runtime import Engine

__version__ = "0.1.0"

__all__ = [
    "Acceleration",
    "BridgeError",
    "BuildError",
    "BundleError",
    "CallError",
    "Engine",
    "ExportError",
    "FallbackWarning",
    "FixError",
    "Options",
    "PrecisionError",
    "ProfileError",
    "Report",
    "RunError",
    "Tolerance",
    "UsageError",
    "VerificationError",
    "accelerate",
    "compare",
    "export_and_build",
    "load",
    "rebuild_bundle",
    "verify_bundle",
    "write_triton_repository",
]

# Imported on first use, so that serving a bundle never imports torch or the graph tools.
_HOMES = {
    "Acceleration": "bridge.acceleration",
    "Engine": "bridge.runtime",
    "FallbackWarning": "bridge.torch_backend",
    "Report": "bridge.report",
    "accelerate": "bridge.acceleration",
    "compare": "bridge.diagnose.comparison",
    "export_and_build": "bridge.pipeline",
    "load": "bridge.bundle",
    "rebuild_bundle": "bridge.deploy",
    "verify_bundle": "bridge.deploy",
    "write_triton_repository": "bridge.deploy",
}


def __getattr__(name: str) -> Any:
    if name == "hf":
        return importlib.import_module("bridge.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
