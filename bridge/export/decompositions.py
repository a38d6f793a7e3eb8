"""ATen operators that are rewritten as others before the exporter translates them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from bridge.export.attention import attention

aten = torch.ops.aten


def decompositions(opset: int) -> dict[Any, Callable[..., Any]]:
    """A new table for each export: nothing is registered with torch."""
    return {
        aten.scaled_dot_product_attention.default: functools.partial(attention, opset),
    }
