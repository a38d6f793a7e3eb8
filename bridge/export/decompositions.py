"""ATen operators that are rewritten as others before the exporter translates them."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

import torch
from torch.onnx._internal.exporter import _decomp
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils import _pytree as pytree

from bridge.export.attention import attention
from bridge.export.operators import FAMILIES
from bridge.export.operators.axes import packed_tight
from bridge.export.operators.rules import Absent, Rule, UnsupportedError, aten

# What a rule could not do, by operator and the call's stack trace.
Refused = dict[tuple[Any, str | None], UnsupportedError]


def registry(opset: int) -> ONNXRegistry:
    """torch's translations to ONNX. They include torchvision's once that is imported."""
    return _registry(opset, "torchvision" in sys.modules)


@functools.cache
def _registry(opset: int, _has_torchvision: bool) -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(opset)


def decompositions(opset: int, refused: Refused) -> dict[Any, Rule]:
    """A new table for each export: nothing is registered with torch."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry(opset)))
    translated.difference_update(*(family.distrusted for family in FAMILIES))
    table = _decomp.create_onnx_friendly_decomposition_table(translated)
    for family in reversed(FAMILIES):
        for target, rule in family.decompositions.items():
            table[target] = _tried_first(rule, table.get(target))
    for target in set().union(*(family.decompositions for family in FAMILIES)):
        table[target] = _refusing(target, table[target], refused)
    target = aten.scaled_dot_product_attention.default
    if not isinstance(target, Absent):
        table[target] = _refusing(target, functools.partial(attention, opset), refused)
    return table


def _refusing(target: Any, rule: Rule, refused: Refused) -> Rule:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        try:
            return rule(*args, **kwargs)
        except UnsupportedError as error:
            # The operator stays, so that the export goes on to find the other refusals.
            refused[target, torch.fx.traceback.get_current_meta().get("stack_trace")] = error
            return NotImplemented

    return decompose


def _tried_first(rule: Rule, otherwise: Rule | None) -> Rule:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        if result is NotImplemented:
            return otherwise(*args, **kwargs) if otherwise else result
        return pytree.tree_map_only(torch.Tensor, _laid_out, result)

    return decompose


def _laid_out(result: torch.Tensor) -> torch.Tensor:
    """The rules for complex numbers lay out their own, and a copy would call them again."""
    return result if result.is_complex() else packed_tight(result)


def loosen_views(module: torch.fx.GraphModule) -> None:
    """A decomposition may lay its result out differently, and a `view` of it would then fail."""
    for node in module.graph.find_nodes(op="call_function", target=aten.view.default):
        if not _is_written(node):
            node.target = aten.reshape.default
    module.recompile()


def _is_written(node: torch.fx.Node) -> bool:
    """Whether the program writes into this tensor or a view of it."""
    for user in node.users:
        schema = getattr(user.target, "_schema", None)
        alias = schema.arguments[0].alias_info if schema and user.args[:1] == (node,) else None
        if alias and alias.is_write:
            return True
        if (alias or user.target is operator.getitem) and _is_written(user):
            return True
    return False
