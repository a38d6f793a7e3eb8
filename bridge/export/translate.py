"""From the traced program to our graph, through torch's ONNX exporter."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import torch
import torch.fx.experimental._config as shape_config
from onnxscript import version_converter
from torch.onnx._internal.exporter import _core, _fx_passes

import graph_fixes
from bridge.errors import ExportError, Place, summary
from bridge.export import arithmetic, refusals
from bridge.export.decompositions import Refused, decompositions, loosen_views, registry
from bridge.export.empties import settle_empty_tensors
from bridge.export.failures import UNTRANSLATABLE
from bridge.export.flow import fold_loops
from bridge.export.operators.rules import Rule
from bridge.export.promotion import promote_types
from bridge.export.repeats import copy_repeats
from bridge.export.symbols import Symbols
from bridge.export.tracing import MODEL_ATTRIBUTE, Trace
from bridge.shapes import Dim
from graph_fixes import Model, Origin, spans
from graph_fixes.formulas import Tree

_FAILED_NODE = re.compile(r"Error when translating node %(\w+)")
_signature_of = ir.schemas.OpSignature.from_op_schema
_signatures: dict[tuple[str, str, int], ir.schemas.OpSignature] = {}


class DrawsError(ExportError):
    """The program draws random numbers. It may convert once it is given a seed."""


def translate(
    trace: Trace,
    opset: int,
    symbols: Symbols,
    dims: Sequence[Sequence[Dim]],
    ranges: spans.Ranges,
    own_rules: Mapping[Any, Rule],
) -> tuple[Model, dict[str, Tree]]:
    """The graph, and the formulas of some of its integers. `dims` are the inputs' shapes.

    These are the steps of torch.onnx.export, which itself takes no decompositions, stops at the
    first operator that it lacks, and builds its registry anew for each call. Its optimiser is left
    out: that takes longer than all our passes, and loses source lines.
    """
    refused: Refused = {}
    program = _decomposed(trace.program, decompositions(opset, refused) | dict(own_rules))
    symbols.add_named(trace.shape_env)
    if changed := program.graph_signature.buffers_to_mutate.values():
        raise ExportError(
            f"forward changes the buffer {', '.join(map(module_path, changed))} "
            "in a way that an engine cannot keep between calls.",
            "Pass the state in as an argument, and return the new state.",
        )
    aside = arithmetic.set_aside(
        program.graph_module, symbols, ranges, registry(opset).is_registered
    )
    onnx_model = _translated(program, opset, refused)
    version_converter.convert_version(onnx_model, opset, fallback=True)
    _rename_sizes(onnx_model, program, symbols)
    model = graph_fixes.load(onnx_model, trust_shapes=True)
    model.origins = {name: user_origin(origin) for name, origin in model.origins.items()}
    known = arithmetic.put_back(model, aside, dims, ranges)
    copy_repeats(model)
    fold_loops(model)
    return model, known


def _decomposed(
    program: torch.export.ExportedProgram, table: dict[Any, Any]
) -> torch.export.ExportedProgram:
    settle_empty_tensors(program.graph_module)
    loosen_views(program.graph_module)
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = program.run_decompositions(table)
        if program.graph_signature.input_tokens:
            # Such as the checks in torch.linalg, which then go as unused.
            from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

            program = _remove_effect_tokens(program)
        _fx_passes.remove_assertion_nodes(program.graph_module)
        # What no output needs is not refused. torch itself would keep unused random numbers.
        for node in reversed(list(refusals.calls(program.graph_module))):
            if not node.users:
                node.graph.erase_node(node)
        promote_types(program.graph_module)
    return program


def _translated(program: torch.export.ExportedProgram, opset: int, refused: Refused) -> ir.Model:
    places = list(refusals.untranslatable(program.graph_module, registry(opset), refused))
    draws = any(map(refusals.is_random, refusals.calls(program.graph_module)))
    kind = DrawsError if draws else ExportError
    try:
        with mock.patch.object(ir.schemas.OpSignature, "from_op_schema", _signature):
            model = _core._exported_program_to_onnx_program(program, registry=registry(opset)).model
    except torch.onnx.OnnxExporterError as error:
        raise _refusal(kind, places or [_failed_place(program, error)]) from error
    if places:
        raise _refusal(kind, places) from next(iter(refused.values()), None)
    return model


def _signature(schema: onnx.defs.OpSchema) -> ir.schemas.OpSignature:
    """torch works it out anew for every node, which is up to two fifths of a translation."""
    key = schema.domain, schema.name, schema.since_version
    if key not in _signatures:
        _signatures[key] = _signature_of(schema)
    return _signatures[key]


def _failed_place(program: torch.export.ExportedProgram, error: BaseException) -> Place:
    names = _FAILED_NODE.findall(str(error))
    node = next((n for n in refusals.calls(program.graph_module) if n.name in names), None)
    while error.__cause__:
        error = error.__cause__
    if node is None:
        return Place(None, summary(error))
    return Place(
        refusals.origin_of(node.meta),
        f"{refusals.operator_name(node)} has no translation for these arguments. {summary(error)}",
        "write it with other operators.",
    )


def _refusal(kind: type[ExportError], places: list[Place]) -> ExportError:
    """One entry for each line and reason, however many layers run that line."""
    alike: dict[Place, dict[Origin | None, None]] = {}
    for place in places:
        origin = place.origin and user_origin(place.origin)
        line = origin and dataclasses.replace(origin, module="")
        alike.setdefault(dataclasses.replace(place, origin=line), {})[origin] = None
    listed = []
    for place, (first, *others) in alike.items():
        also = f" The same holds in {len(others)} other modules." if len(others) > 1 else ""
        also = f" The same holds at {others[0]}." if len(others) == 1 else also
        listed.append(Place(first, place.why + also, place.advice))
    return kind(UNTRANSLATABLE, places=listed)


def module_path(path: str) -> str:
    return "" if path == MODEL_ATTRIBUTE else path.removeprefix(f"{MODEL_ATTRIBUTE}.")


def user_origin(origin: Origin) -> Origin:
    return dataclasses.replace(origin, module=module_path(origin.module))


def _rename_sizes(model: ir.Model, program: torch.export.ExportedProgram, symbols: Symbols) -> None:
    values = (node.meta.get("val") for node in refusals.calls(program.graph_module))
    dims: list[Any] = [dim for v in values if isinstance(v, torch.Tensor) for dim in v.shape]
    known = {dim.node.expr for dim in dims if isinstance(dim, torch.SymInt)}
    expressions = {str(expression): expression for expression in known}
    renamed = functools.cache(lambda text: symbols.dim(text, expressions.get(text)))
    results = (
        value for node in ir.traversal.RecursiveGraphIterator(model.graph) for value in node.outputs
    )
    for value in (*(value for graph in model.graphs() for value in graph.inputs), *results):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape(
                dim if isinstance(dim, int) or dim.value is None else renamed(dim.value)
                for dim in value.shape
            )
