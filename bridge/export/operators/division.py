"""Rounded division and remainders, as PyTorch computes them.

The translations round a float32 quotient: 99999999 over 1000 becomes 100000, and 1 // 0.1 is 10.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import floating, of_one_type
from bridge.export.operators.rules import Rules, aten, prims

RULES = Rules()
RULES.distrusts(aten.divide.Tensor_mode, aten.divide.Scalar_mode)


@RULES.decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return torch.true_divide(a, b)
    a, b = of_one_type(a, b)
    if rounding_mode == "floor":
        return torch.floor_divide(a, b)
    if a.is_floating_point():
        return (a / b).trunc()
    # ONNX's Div of integers truncates, and no operator of torch becomes that node alone.
    shape = list(torch.broadcast_shapes(a.shape, b.shape))
    return torch.onnx.ops.symbolic("Div", [a, b], dtype=a.dtype, shape=shape).to(a.device)


def _has_other_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _are_like_integers(a: Any, b: Any) -> bool:
    """Those are translated exactly."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and a.dtype == b.dtype and not a.is_floating_point()


@RULES.decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Any, b: Any) -> Tensor:
    if _are_like_integers(a, b):
        return NotImplemented
    a, b = of_one_type(a, b)
    if not a.is_floating_point():
        return aten.floor_divide.default(a, b)
    x, y = floating(a), floating(b)
    rest = x.fmod(y)
    quotient = ((x - rest) / y).round() - _has_other_sign(rest, y).to(x.dtype)
    return torch.where(y == 0, x / y, quotient).to(a.dtype)


@RULES.decomposes(
    aten.remainder.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
    prims.remainder.default,
)
def remainder(a: Any, b: Any) -> Tensor:
    if _are_like_integers(a, b):
        return NotImplemented
    a, b = of_one_type(a, b)
    if not a.is_floating_point():
        return aten.remainder.Tensor(a, b)
    rest = a.fmod(b)
    return torch.where(_has_other_sign(rest, b), rest + b, rest)
