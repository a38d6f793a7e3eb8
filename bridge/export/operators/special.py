"""Special functions, from their series, recurrences and asymptotic forms, to float32 accuracy."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import along, float_type, floating, of_one_type, positions
from bridge.export.operators.rules import Rules, aten, prims
from bridge.export.operators.series import function_of, polynomial

RULES = Rules()

# B2, B4, ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)
# Arguments are moved up by this much, to where the asymptotic series are accurate.
_SHIFT = 6
_ROOT_PI = math.sqrt(math.pi)


def _shifts(x: Tensor) -> Tensor:
    """x, x + 1, ... along a new first axis."""
    return x + along(positions(_SHIFT, x), 0, x.dim() + 1)


def _angle(x: Tensor) -> Tensor:
    """pi x, less whole half turns. It is exactly 0 at the poles of the reflection formulas."""
    return math.pi * (x - x.round())


@function_of(RULES, aten.lgamma.default, prims.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + polynomial(z**-2, terms) / z
    value = stirling - _shifts(y).log().sum(0)
    value = torch.where(x < 0, (math.pi / _angle(x).sin().abs()).log() - value, value)
    return torch.where(x.abs() == math.inf, math.inf, value)


@function_of(RULES, aten.digamma.default, prims.digamma.default)
def digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = polynomial(z**-2, [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = z.log() - 0.5 / z - series - _shifts(y).reciprocal().sum(0)
    reflected = torch.where(x == x.round(), math.nan, value - math.pi / _angle(x).tan())
    return torch.where(x < 0, reflected, value)


def _hurwitz(s: Any, q: Tensor) -> Tensor:
    """The sum of (q + k)**-s over all k, by Euler and Maclaurin, for positive q."""
    z = q + _SHIFT
    tail, rising = z / (s - 1) + 0.5, s
    for k, b in enumerate(_BERNOULLI, 1):
        tail = tail + b / math.factorial(2 * k) * rising * z ** (1 - 2 * k)
        rising = rising * (s + 2 * k - 1) * (s + 2 * k)
    # The tail's factors may overflow where it has long vanished.
    has_vanished = (z**-s == 0) & (z + s < math.inf)
    return (_shifts(q) ** -s).sum(0) + torch.where(has_vanished, 0, tail * z**-s)


@RULES.decomposes(aten.special_zeta.default, prims.zeta.default)
def zeta(exponent: Any, offset: Any) -> Tensor:
    exponent, offset = of_one_type(exponent, offset)
    s, q = torch.broadcast_tensors(floating(exponent), floating(offset))
    # The terms left of zero mirror a difference of two sums right of it.
    part = q - q.floor()
    mirrored = (_hurwitz(s, 1 - part) - _hurwitz(s, 1 - q)) * (1 - 2 * (s - 2 * (s / 2).floor()))
    value = _hurwitz(s, torch.where(q < 0, part, q))
    left = torch.where(part == 0, math.inf, torch.where(s == s.floor(), value + mirrored, math.nan))
    value = torch.where(q <= 0, torch.where(q == -math.inf, math.inf, left), value)
    value = torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, value))
    return value.to(float_type(exponent))


@RULES.decomposes(aten.polygamma.default)
def polygamma(n: int, input: Tensor) -> Tensor:
    x = floating(input)
    if n == 0:
        return digamma(x).to(float_type(input))
    value = math.factorial(n) * _hurwitz(n + 1, torch.where(x < 0, 1 - x, x))
    if n == 1:
        value = torch.where(x == math.inf, 0, value)
    # The n-th derivative of cot is a polynomial in cot.
    cot = [0, 1]
    for _ in range(n):
        slope = [power * c for power, c in enumerate(cot)][1:]
        cot = [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    reflected = -value - math.pi ** (n + 1) * polynomial(1 / _angle(x).tan(), cot)
    # PyTorch's trigamma misses its poles by the rounding of pi x.
    pole = (math.pi / (math.pi * x).sin()) ** 2 - value if n == 1 else math.inf * (-1) ** (n + 1)
    reflected = torch.where(x == x.floor(), pole, reflected)
    return torch.where(x < 0, reflected, value if n % 2 else -value).to(float_type(input))


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x**2) erfc(x) for x >= 0. Far out, by Laplace's continued fraction."""
    fraction = x
    for k in range(16, 0, -1):
        fraction = x + k / 2 / fraction
    return torch.where(x < 1.5, (x * x).exp() * (1 - x.erf()), 1 / (_ROOT_PI * fraction))


@function_of(RULES, aten.special_erfcx.default, prims.erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@function_of(RULES, aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    half = _scaled_tail(x.abs() / math.sqrt(2)) / 2
    return torch.where(x < 0, half.log() - x * x / 2, (-half * (-x * x / 2).exp()).log1p())


def _inverse_tail(p: Tensor) -> Tensor:
    """y in erfc(y) = p, for p up to 1: Winitzki's estimate, and Newton's steps on the logarithm."""
    log = (p * (2 - p)).log()
    middle = 2 / (math.pi * 0.147) + log / 2
    y = ((middle * middle - log / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(2):
        tail = _scaled_tail(y)
        y = y + (tail.log() - y * y - p.log()) * tail * (_ROOT_PI / 2)
    return torch.where(p > 0, y, torch.where(p == 0, math.inf, math.nan))


@function_of(RULES, aten.erfinv.default, prims.erf_inv.default)
def erfinv(x: Tensor) -> Tensor:
    small = x * (_ROOT_PI / 2) * (1 + math.pi / 12 * x * x)
    return torch.where(x.abs() < 0.03, small, x.sign() * _inverse_tail(1 - x.abs()))


@function_of(RULES, aten.special_ndtri.default, prims.ndtri.default)
def ndtri(p: Tensor) -> Tensor:
    return math.sqrt(2) * (p - 0.5).sign() * _inverse_tail(2 * torch.minimum(p, 1 - p))
