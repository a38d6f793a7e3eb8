"""From the traced program to our graph, through torch's ONNX exporter."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

import graph_fixes
from bridge.errors import ExportError
from bridge.export.decompositions import decompositions
from bridge.export.tracing import MODEL_ATTRIBUTE
from graph_fixes import Model, Origin

_SYMBOL = re.compile(r"\bs\d+\b")


def translate(
    program: torch.export.ExportedProgram, opset: int, size_names: Mapping[str, str]
) -> Model:
    """`size_names` maps torch's symbols to the user's sizes."""
    run_decompositions = program.run_decompositions

    def with_ours(table: Mapping[Any, Any]) -> torch.export.ExportedProgram:
        return run_decompositions({**table, **decompositions(opset)})

    # The exporter takes no decompositions, and a run of our own would trace the model once more.
    program.run_decompositions = with_ours  # type: ignore[method-assign,assignment]
    # Its optimiser takes longer than all our passes, and loses source lines.
    result = torch.onnx.export(
        program, dynamo=True, opset_version=opset, optimize=False, verbose=False
    )
    assert result is not None and result.exported_program is not None
    if changed := result.exported_program.graph_signature.buffers_to_mutate.values():
        raise ExportError(
            f"forward changes the buffer {', '.join(map(module_path, changed))}, and an engine keeps no state between calls.",
            "Pass the state in as an argument, and return the new state.",
        )
    _rename_sizes(result.model, size_names)
    model = graph_fixes.load(result.model, trust_shapes=True)
    model.origins = {name: user_origin(origin) for name, origin in model.origins.items()}
    return model


def module_path(path: str) -> str:
    return "" if path == MODEL_ATTRIBUTE else path.removeprefix(f"{MODEL_ATTRIBUTE}.")


def user_origin(origin: Origin) -> Origin:
    return dataclasses.replace(origin, module=module_path(origin.module))


def in_user_sizes(expression: str, size_names: Mapping[str, str]) -> str:
    if expression in size_names:
        return size_names[expression]

    def substitute(match: re.Match[str]) -> str:
        name = size_names.get(match[0], match[0])
        return name if name.isidentifier() else f"({name})"

    return _SYMBOL.sub(substitute, expression)


def _rename_sizes(model: ir.Model, size_names: Mapping[str, str]) -> None:
    results = (
        value for node in ir.traversal.RecursiveGraphIterator(model.graph) for value in node.outputs
    )
    for value in (*(value for graph in model.graphs() for value in graph.inputs), *results):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape(
                dim
                if isinstance(dim, int) or dim.value is None
                else in_user_sizes(dim.value, size_names)
                for dim in value.shape
            )
