"""ATen operators that are rewritten as others before the exporter translates them."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.onnx._internal.exporter import _decomp
from torch.onnx._internal.exporter._registration import ONNXRegistry

from bridge.export.attention import attention
from bridge.export.operators import FAMILIES
from bridge.export.operators.rules import Rule, UnsupportedError, aten

# What a rule could not do, with the metadata of the node that it was given.
Refused = list[tuple[dict[str, Any], UnsupportedError]]


def registry(opset: int) -> ONNXRegistry:
    """torch's translations to ONNX. They include torchvision's once that is imported."""
    return _registry(opset, "torchvision" in sys.modules)


@functools.cache
def _registry(opset: int, _has_torchvision: bool) -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(opset)


def decompositions(opset: int, refused: Refused) -> dict[Any, Rule]:
    """A new table for each export: nothing is registered with torch."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry(opset)))
    table = _decomp.create_onnx_friendly_decomposition_table(translated)
    for family in FAMILIES:
        for operator, rule in family.decompositions.items():
            table[operator] = _tried_first(rule, table.get(operator), refused)
    table[aten.scaled_dot_product_attention.default] = functools.partial(attention, opset)
    return table


def _tried_first(rule: Rule, otherwise: Rule | None, refused: Refused) -> Rule:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        try:
            result = rule(*args, **kwargs)
        except UnsupportedError as error:
            # The operator stays, so that the export goes on to find the other refusals.
            refused.append((dict(torch.fx.traceback.get_current_meta()), error))
            return NotImplemented
        return otherwise(*args, **kwargs) if result is NotImplemented and otherwise else result

    return decompose
