"""`torch.compile(model, backend="onnx_bridge")`. Importing this module registers the backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from bridge.export.torch_release import importing_torch_internals
from bridge.runtime import Engine

with importing_torch_internals():
    import torch._dynamo

    from bridge.torch_backend import fallback, variant
    from bridge.torch_backend.fallback import FallbackWarning
    from bridge.torch_backend.graph import CompiledGraph

__all__ = ["FallbackWarning", "compile_graph", "engines"]

NAME = "onnx_bridge"


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Engines are built at the first call, where inputs have values and errors keep their type.

    `mode` chooses among Inductor's settings, and changes nothing here.
    """
    return CompiledGraph(module, example_inputs, options or {}).run


def engines() -> list[Engine]:
    """The engines that compiled models hold at the moment, oldest first."""
    return list(variant.LIVE_ENGINES)


# torch.compiler.reset() calls it.
compile_graph.reset = fallback.forget_warnings  # type: ignore[attr-defined]

# Where the package is installed, dynamo registers the entry point by itself, and only once.
if NAME not in torch._dynamo.list_backends():
    torch._dynamo.register_backend(compile_graph, name=NAME)  # type: ignore[arg-type]
