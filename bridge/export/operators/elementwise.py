"""Elementwise functions whose translation is missing, or wrong at zero, infinity or NaN."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import float_type, floating, of_one_type
from bridge.export.operators.rules import Rules, aten, prims

RULES = Rules()
# Their translations overflow where the result does not.
RULES.distrusts(aten.logaddexp.default, aten.logaddexp2.default, aten.log_sigmoid.default)
# Its translation rounds the tolerances to the type of integers.
RULES.distrusts(aten.isclose.default)
# The exporter promotes mixed types only under an operator's main name.
for _alias in ("divide", "true_divide", "multiply", "subtract"):
    RULES.distrusts(getattr(aten, _alias).Tensor, getattr(aten, _alias).Scalar)
RULES.distrusts(
    aten.greater.Tensor, aten.greater_equal.Tensor, aten.less.Tensor, aten.less_equal.Tensor
)


@RULES.decomposes(aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    """The exporter's type promotion fails on numbers here."""
    dtype = torch.result_type(a, b)
    a, b = (
        x.to(dtype) if isinstance(x, Tensor) else condition.new_full((), x, dtype=dtype)
        for x in (a, b)
    )
    return torch.where(condition, a, b)


def _with_a_size(name: str) -> None:
    @RULES.decomposes(getattr(aten, name).Scalar)
    def apply(x: Tensor, other: Any) -> Tensor:
        """The translation takes the number for a constant."""
        if not isinstance(other, torch.SymInt | torch.SymFloat):
            return NotImplemented
        return getattr(aten, name).Tensor(*of_one_type(x, other))


for _name in ("fmod", "bitwise_and", "bitwise_or", "bitwise_xor"):
    _with_a_size(_name)


@RULES.decomposes(prims.scalar_tensor.default)
def scalar_tensor(value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


@RULES.decomposes(aten.sign.default, prims.sign.default)
def sign(x: Tensor) -> Tensor:
    """The sign of NaN is 0. onnxruntime 1.30 gets that of a large integer wrong."""
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@RULES.decomposes(aten.trunc.default)
def trunc(x: Tensor) -> Tensor:
    return NotImplemented if x.is_floating_point() else x


@RULES.decomposes(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * (exponent.to(float_type(x)) + 1) if exponent.dtype == torch.bool else NotImplemented


@RULES.intercepts("torch.square", "Tensor.square", "torch.pow", "Tensor.pow", "Tensor.__pow__")
def power_of_booleans(input: Any = None, exponent: Any = 2, **_: Any) -> Tensor:
    """It is int64, and torch traces it as boolean."""
    is_mask = isinstance(input, Tensor) and input.dtype == torch.bool
    return input.long() ** exponent if is_mask and type(exponent) is int else NotImplemented


@RULES.decomposes(aten.heaviside.default)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))


@RULES.decomposes(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    return torch.where(x != x, math.nan, (x < 0).to(float_type(x)) * math.pi)


@RULES.decomposes(aten.logit.default, aten.special_logit.default)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = floating(input)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log().to(float_type(input))


@RULES.decomposes(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
def xlogy(x: Any, y: Any) -> Tensor:
    x, y = of_one_type(x, y)
    return torch.where((x == 0) & (y == y), 0, x * y.log())


@RULES.decomposes(aten.signbit.default, prims.signbit.default)
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@RULES.decomposes(aten.atan2.default, prims.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    dtype = torch.result_type(y, x)
    rise, run = floating(y).abs(), floating(x).abs()
    angle = torch.where(rise == run, torch.where(run == 0, 0, math.pi / 4), (rise / run).atan())
    angle = torch.where(signbit(x), math.pi - angle, angle)
    angle = torch.where(signbit(y), -angle, angle)
    return angle.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


@RULES.decomposes(prims.hypot.default)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    """Scaled by the larger, so that no square overflows."""
    larger, smaller = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = torch.where(smaller == larger, 1, smaller / larger)
    is_infinite = (a.abs() == math.inf) | (b.abs() == math.inf)
    return torch.where(is_infinite, math.inf, larger * (1 + ratio * ratio).sqrt())


@RULES.decomposes(prims.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | (b != b), a, b)


@RULES.decomposes(prims.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | (b != b), a, b)


@RULES.decomposes(aten.log1p.default, prims.log1p.default)
def log1p(input: Tensor) -> Tensor:
    """log(1 + x) would lose a small x."""
    if not input.is_floating_point():
        return NotImplemented
    x = floating(input)
    series = x * (1 - x * (1 / 2 - x / 3))
    return torch.where(x.abs() < 0.01, series, (1 + x).log()).to(input.dtype)


@RULES.decomposes(aten.expm1.default, aten.special_expm1.default, prims.expm1.default)
def expm1(input: Tensor) -> Tensor:
    if not input.is_floating_point():
        return NotImplemented
    x = floating(input)
    series = x * (1 + x * (1 / 2 + x / 6))
    return torch.where(x.abs() < 0.01, series, x.exp() - 1).to(input.dtype)


@RULES.decomposes(aten.log2.default)
def log2(x: Tensor) -> Tensor:
    """Exact at powers of two, where a quotient of logarithms may fall short and `int` drop one."""
    wide = x if x.dtype == torch.float64 else x.float()
    plain = wide.log() / math.log(2)
    result = torch.where(2.0 ** plain.round() == wide, plain.round(), plain)
    return result.to(x.dtype) if x.is_floating_point() else result
