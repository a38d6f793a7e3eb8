"""Lists every operator of a program that has no translation, each at the user's line."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.onnx._internal.exporter import _dispatching
from torch.onnx._internal.exporter._registration import ONNXRegistry

from bridge.errors import Place
from bridge.export.custom import example_for
from bridge.export.decompositions import Refused
from graph_fixes import Origin

_OUTSIDE = "compute it outside the model, and pass the result in as an argument."
# A pattern of operator names, why they are refused, and what to write instead.
_REASONS = (
    (
        r"aten::_?(linalg_)?(eig|svd|lstsq|pinv|matrix_rank)",
        "needs an iteration that runs until it converges",
        f"use a fixed number of power or Newton-Schulz steps, or {_OUTSIDE}",
    ),
    (
        r"aten::.*sparse",
        "works on sparse tensors, which TensorRT lacks",
        "use dense tensors, or index_add over the indices.",
    ),
    (
        r"(while_loop|map_impl|scan|associative_scan)$",
        "is a loop, which has no translation",
        "write a Python for loop.",
    ),
    (r"(aten|prims)::", "has no ONNX translation", f"write it with other operators, or {_OUTSIDE}"),
    (
        r"",
        "is a custom operator, which has no ONNX translation",
        "say what it computes in plain torch, as in Options(decompositions={example}).",
    ),
)


def untranslatable(
    module: torch.fx.GraphModule, registry: ONNXRegistry, refused: Refused
) -> Iterator[Place]:
    for node in calls(module):
        name = operator_name(node)
        if error := refused.get((node.target, node.stack_trace)):
            yield Place(origin_of(node.meta), error.why, error.advice)
        elif is_random(node):
            why = f"{name} draws random numbers that the engine does not supply."
            advice = "pass the random tensor in as an argument."
            if "dropout" in name:
                advice = "give dropout training=self.training."
            yield Place(origin_of(node.meta), why, advice)
        elif not _has_translation(node, registry):
            _, why, advice = next(row for row in _REASONS if re.match(row[0], name))
            if callable(node.target) and registry.is_registered(node.target):
                why = "has no ONNX translation for complex numbers"
                advice = "work on the real and imaginary parts, from torch.view_as_real."
            advice = advice.replace("{example}", example_for(node.target))
            yield Place(origin_of(node.meta), f"{name} {why}.", advice)


def calls(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """Those in the branches of torch.cond too."""
    for inner in module.modules():
        if isinstance(inner, torch.fx.GraphModule):
            yield from (node for node in inner.graph.nodes if node.op == "call_function")


def origin_of(meta: Mapping[str, Any]) -> Origin | None:
    paths = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    return Origin.from_stack_trace(meta.get("stack_trace") or "", paths[-1] if paths else "")


def operator_name(node: torch.fx.Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target._schema.name)
    return getattr(node.target, "__name__", str(node.target))


def is_random(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    assert isinstance(node.target, torch._ops.OpOverload)
    names = [argument.name for argument in node.target._schema.arguments]
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    switches = [given.get(name) for name in ("train", "training", "dropout_p") if name in names]
    return all(switches) and not ("dropout" in operator_name(node) and given.get("p") == 0)


def _has_translation(node: torch.fx.Node, registry: ONNXRegistry) -> bool:
    if node.target is operator.getitem or operator_name(node).startswith("onnx::"):
        return True
    return _dispatching.dispatch(node, registry)[0] is not None
