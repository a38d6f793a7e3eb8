"""Special functions, from their series, recurrences and asymptotic forms, to float32 accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import along, float_type, floating, positions
from bridge.export.operators.rules import Rules, aten, prims

RULES = Rules()

# B2, B4, ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)
# Arguments are moved up by this much, to where the asymptotic series are accurate.
_SHIFT = 6
_ROOT_PI = math.sqrt(math.pi)


def _function_of(*operators: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a function of one real tensor, to be computed in float32 at least."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        RULES.decomposes(*operators)(lambda x: function(floating(x)).to(float_type(x)))
        return function

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _shifts(x: Tensor) -> Tensor:
    """x, x + 1, ... along a new first axis."""
    return x + along(positions(_SHIFT, x), 0, x.dim() + 1)


def _angle(x: Tensor) -> Tensor:
    """pi x, less whole half turns. It is exactly 0 at the poles of the reflection formulas."""
    return math.pi * (x - x.round())


@_function_of(aten.lgamma.default, prims.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + _polynomial(z**-2, terms) / z
    value = stirling - _shifts(y).log().sum(0)
    value = torch.where(x < 0, (math.pi / _angle(x).sin().abs()).log() - value, value)
    return torch.where(x.abs() == math.inf, math.inf, value)


@_function_of(aten.digamma.default, prims.digamma.default)
def digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = _polynomial(z**-2, [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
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
    return (_shifts(q) ** -s).sum(0) + tail * z**-s


@RULES.decomposes(aten.polygamma.default)
def polygamma(n: int, input: Tensor) -> Tensor:
    x = floating(input)
    if n == 0:
        return digamma(x).to(float_type(input))
    value = math.factorial(n) * _hurwitz(n + 1, torch.where(x < 0, 1 - x, x))
    # The n-th derivative of cot is a polynomial in cot.
    cot = [0, 1]
    for _ in range(n):
        slope = [power * c for power, c in enumerate(cot)][1:]
        cot = [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    reflected = -value - math.pi ** (n + 1) * _polynomial(1 / _angle(x).tan(), cot)
    return torch.where(x < 0, reflected, value if n % 2 else -value).to(float_type(input))


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x**2) erfc(x) for x >= 0. Far out, by Laplace's continued fraction."""
    fraction = x
    for k in range(16, 0, -1):
        fraction = x + k / 2 / fraction
    return torch.where(x < 1.5, (x * x).exp() * (1 - x.erf()), 1 / (_ROOT_PI * fraction))


@_function_of(aten.special_erfcx.default, prims.erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@_function_of(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    half = _scaled_tail(x.abs() / math.sqrt(2)) / 2
    return torch.where(x < 0, half.log() - x * x / 2, (-half * (-x * x / 2).exp()).log1p())


@_function_of(aten.special_spherical_bessel_j0.default)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.abs() == math.inf, 0, x.sin() / x))


def _inverse_tail(p: Tensor) -> Tensor:
    """y in erfc(y) = p, for p up to 1: Winitzki's estimate, and Newton's steps on the logarithm."""
    log = (p * (2 - p)).log()
    middle = 2 / (math.pi * 0.147) + log / 2
    y = ((middle * middle - log / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(2):
        tail = _scaled_tail(y)
        y = y + (tail.log() - y * y - p.log()) * tail * (_ROOT_PI / 2)
    return torch.where(p > 0, y, torch.where(p == 0, math.inf, math.nan))


@_function_of(aten.erfinv.default, prims.erf_inv.default)
def erfinv(x: Tensor) -> Tensor:
    small = x * (_ROOT_PI / 2) * (1 + math.pi / 12 * x * x)
    return torch.where(x.abs() < 0.03, small, x.sign() * _inverse_tail(1 - x.abs()))


@_function_of(aten.special_ndtri.default, prims.ndtri.default)
def ndtri(p: Tensor) -> Tensor:
    return math.sqrt(2) * (p - 0.5).sign() * _inverse_tail(2 * torch.minimum(p, 1 - p))


def _power_series(order: int, x: Tensor, sign: int) -> Tensor:
    """Bessel's I (sign 1) or J (sign -1). The variable is scaled to keep coefficients in range."""
    terms = [(sign * 16) ** k / math.factorial(k) / math.factorial(k + order) for k in range(18)]
    return _polynomial(x * x / 64, terms) * (x / 2 if order else 1)


def _asymptotic_terms(order: int) -> list[float]:
    terms = [1.0]
    for k in range(1, 8):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    far = _polynomial(-1 / size, _asymptotic_terms(order)) / (2 * math.pi * size).sqrt()
    near = _power_series(order, x, 1) * (-size).exp()
    return torch.where(size < 8, near, far * x.sign() if order else far)


def _bessel_i(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel_i(order, x) * x.abs().exp()


def _bessel_j(order: int, x: Tensor) -> Tensor:
    size, terms = x.abs(), _asymptotic_terms(order)
    phase, t = size - (2 * order + 1) * math.pi / 4, -1 / (x * x)
    far = (
        _polynomial(t, terms[::2]) * phase.cos() - _polynomial(t, terms[1::2]) / size * phase.sin()
    )
    far = far * (2 / math.pi / size).sqrt()
    return torch.where(size < 6, _power_series(order, x, -1), far * x.sign() if order else far)


for _order in (0, 1):
    for _function, _operator in (
        (_scaled_bessel_i, getattr(prims, f"bessel_i{_order}e")),
        (_bessel_i, getattr(prims, f"bessel_i{_order}")),
        (_bessel_i, getattr(aten, f"special_modified_bessel_i{_order}")),
        (_bessel_j, getattr(prims, f"bessel_j{_order}")),
    ):
        _function_of(_operator.default)(functools.partial(_function, _order))
