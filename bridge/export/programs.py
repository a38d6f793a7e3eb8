"""The forms that a PyTorch model comes in, and the dynamic sizes that they bring along."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from bridge.errors import ExportError, UsageError, summary
from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes
from bridge.export.symbols import in_user_sizes
from graph_fixes.files import default_size_name


def load_program(path: Path) -> torch.export.ExportedProgram:
    try:
        return torch.export.load(path)
    except Exception as error:
        raise ExportError(
            f"{path} is not a readable .pt2 file. {summary(error)}",
            "Write it with torch.export.save.",
        ) from error


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    while isinstance(
        model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    ) or hasattr(model, "_orig_mod"):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    parts = model.named_modules() if isinstance(model, torch.nn.Module) else [("", model)]
    for path, part in parts:
        if isinstance(part, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise ExportError(
                f"{path or 'The model'} is a TorchScript ScriptModule, "
                "which the dynamo exporter cannot read.",
                "Pass the nn.Module as it was before torch.jit.script or torch.jit.trace.",
            )
    if not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"The model is a {type(model).__name__}.",
            "Pass an nn.Module, an ExportedProgram, or the path of a .pt2 or .onnx file.",
        )
    return model


def read_marks(axes: Axes, call: ExampleCall) -> None:
    """Axes marked with torch._dynamo.mark_dynamic. A name from `dynamic_shapes` is kept."""
    for name, tensor in call.tensors.items():
        bounds = {span.dim: span for span in getattr(tensor, "_dynamo_dynamic_range", ())}
        for axis in sorted(getattr(tensor, "_dynamo_dynamic_indices", ())):
            if isinstance(axes.dims[name][axis], int):
                axes.dims[name][axis] = default_size_name(name, axis % tensor.dim())
            if axis in bounds and str(axes.dims[name][axis]).isidentifier():
                axes.bound(str(axes.dims[name][axis]), bounds[axis].min, bounds[axis].max)


def read_program_sizes(axes: Axes, program: torch.export.ExportedProgram) -> None:
    """The dynamic axes of an exported program, where `dynamic_shapes` did not name them."""
    placeholders = {
        node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"
    }
    values = [placeholders.get(str(name)) for name in program.graph_signature.user_inputs]
    tensors: list[Any] = [value for value in values if isinstance(value, torch.Tensor)]
    dynamic = [
        (name, axis, size.node)
        for name, tensor in zip(axes.dims, tensors, strict=False)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
        and size.node.expr.free_symbols
        and axis < len(axes.dims[name])
    ]
    names: dict[str, str] = {}
    for name, axis, size in sorted(
        dynamic, key=lambda entry: isinstance(axes.dims[entry[0]][entry[1]], int)
    ):
        declared = axes.dims[name][axis]
        for symbol in size.expr.free_symbols:
            own = declared if isinstance(declared, str) and size.expr.is_Symbol else None
            names.setdefault(
                str(symbol),
                own or _dim_name(size.shape_env, symbol) or default_size_name(name, axis),
            )
        if isinstance(declared, int):
            axes.declare(name, axis, in_user_sizes(str(size.expr), names))
    for symbol, span in program.range_constraints.items():
        if names.get(str(symbol), "").isidentifier():
            # torch reports a lower bound of 2 for sizes that may well be 1.
            low = int(span.lower) if span.lower > 2 else None
            axes.bound(
                names[str(symbol)],
                low,
                int(span.upper) if span.upper.is_Integer and span.upper < 2**62 else None,
            )


def _dim_name(shape_env: Any, symbol: Any) -> str | None:
    """The name of the Dim that a symbol was declared with. A saved program has lost it."""
    sources = (source.name for source in shape_env.var_to_sources.get(symbol, ()))
    declared = getattr(shape_env, "source_name_to_debug_name", {})
    names = (declared.get(source, "") for source in sources)
    return next((name for name in names if name.isidentifier()), None)
