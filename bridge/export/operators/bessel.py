"""Bessel functions of order 0 and 1, and Airy's: series, asymptotic forms and an integral."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from bridge.export.operators.axes import along, positions
from bridge.export.operators.rules import Rules, aten, prims
from bridge.export.operators.series import function_of, polynomial

RULES = Rules()

_EULER = 0.5772156649015329
_TERMS = 18
_NODES = 32


def _power_series(order: int, x: Tensor, sign: int, weights: list[float] | None = None) -> Tensor:
    """Bessel's I (sign 1) or J (sign -1). The variable is scaled to keep coefficients in range."""
    terms = [
        weight * (sign * 16) ** k / math.factorial(k) / math.factorial(k + order)
        for k, weight in enumerate(weights or [1] * _TERMS)
    ]
    return polynomial(x * x / 64, terms) * (x / 2 if order else 1)


def _asymptotic_terms(order: float) -> list[float]:
    terms = [1.0]
    for k in range(1, 8):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


def _waves(order: float, x: Tensor, phase: Tensor) -> Tensor:
    """For large x. With the phase of J it is J, and a quarter turn later it is Y."""
    terms, t = _asymptotic_terms(order), -1 / (x * x)
    far = polynomial(t, terms[::2]) * phase.cos() - polynomial(t, terms[1::2]) / x * phase.sin()
    return far * (2 / math.pi / x).sqrt()


def _scaled_i(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    far = polynomial(-1 / size, _asymptotic_terms(order)) / (2 * math.pi * size).sqrt()
    near = _power_series(order, x, 1) * (-size).exp()
    return torch.where(size < 8, near, far * x.sign() if order else far)


def _i(order: int, x: Tensor) -> Tensor:
    return _scaled_i(order, x) * x.abs().exp()


def _j(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    far = _waves(order, size, size - (2 * order + 1) * math.pi / 4)
    return torch.where(size < 6, _power_series(order, x, -1), far * x.sign() if order else far)


def _y(order: int, x: Tensor) -> Tensor:
    harmonic = [sum(1 / n for n in range(1, k + 1)) for k in range(_TERMS + 1)]
    weights = [(harmonic[k] + harmonic[k + order]) / 2 for k in range(_TERMS)]
    near = ((x / 2).log() + _EULER) * _power_series(order, x, -1)
    near = near - _power_series(order, x, -1, weights) - (1 / x if order else 0)
    far = _waves(order, x, x - (2 * order + 3) * math.pi / 4)
    return torch.where(x == 0, -math.inf, torch.where(x < 6, near * (2 / math.pi), far))


def _integral_of_k(order: float, x: Tensor) -> Tensor:
    """exp(x) K(x) is the integral of exp(x - x cosh t) cosh(order t), here by the midpoint rule."""
    # Up to where the exponent is -20.
    step = 2 * (10 / x).sqrt().asinh() / _NODES
    t = step * along(positions(_NODES, x) + 0.5, 0, x.dim() + 1)
    return step * ((-2 * x * (t / 2).sinh() ** 2).exp() * (order * t).cosh()).sum(0)


def _scaled_k(order: int, x: Tensor) -> Tensor:
    near = 1 / x.abs() if order else -(x / 2).log() - _EULER
    far = polynomial(1 / x, _asymptotic_terms(order)) * (math.pi / 2 / x).sqrt()
    value = torch.where(x < 1e-6, near, torch.where(x < 8, _integral_of_k(order, x), far))
    return torch.where(x < 0, math.nan, value)


def _k(order: int, x: Tensor) -> Tensor:
    return _scaled_k(order, x) * (-x).exp()


@function_of(RULES, aten.special_airy_ai.default)
def airy(x: Tensor) -> Tensor:
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [3 ** (-1 / 3) / math.gamma(1 / 3)]
    for k in range(1, _TERMS):
        even.append(even[-1] * 64 / (3 * k * (3 * k - 1)))
        odd.append(odd[-1] * 64 / (3 * k * (3 * k + 1)))
    cube, size = x * x * x / 64, x.abs()
    near = polynomial(cube, even) - x * polynomial(cube, odd)
    z = 2 / 3 * size * size.sqrt()
    left = (size / 3).sqrt() * _waves(1 / 3, z, z - math.pi / 4)
    right = (size / 3).sqrt() / math.pi * _integral_of_k(1 / 3, z) * (-z).exp()
    value = torch.where(x < -4.5, left, torch.where(x < 1, near, right))
    return torch.where((x > 104) & (x < math.inf), 0, value)


@function_of(RULES, aten.special_spherical_bessel_j0.default)
def spherical_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.abs() == math.inf, 0, x.sin() / x))


for _order in (0, 1):
    for _function, _operator in (
        (_scaled_i, getattr(prims, f"bessel_i{_order}e")),
        (_i, getattr(prims, f"bessel_i{_order}")),
        (_i, getattr(aten, f"special_modified_bessel_i{_order}")),
        (_j, getattr(prims, f"bessel_j{_order}")),
        (_y, getattr(aten, f"special_bessel_y{_order}")),
        (_k, getattr(aten, f"special_modified_bessel_k{_order}")),
        (_scaled_k, getattr(aten, f"special_scaled_modified_bessel_k{_order}")),
    ):
        function_of(RULES, _operator.default)(functools.partial(_function, _order))
