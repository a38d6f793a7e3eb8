"""Chebyshev's polynomials in closed form, since their degree may be a tensor."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import float_type, floating, of_one_type
from bridge.export.operators.rules import Rules, aten

RULES = Rules()

# With x = cos(t), each kind is f((n + shift) t) / f(shift t). Here: whether f is the sine; shift.
_KINDS = {"t": (False, 0.0), "u": (True, 1.0), "v": (False, 0.5), "w": (True, 0.5)}
# At -x, and up to its sign, each kind is this one.
_MIRRORED = dict(zip("tuvw", "tuwv", strict=True))


def _right_of_zero(kind: str, x: Tensor, n: Tensor) -> Tensor:
    is_sine, shift = _KINDS[kind]
    angle, sign = x.acos(), -1 if is_sine else 1
    wave = torch.sin if is_sine else torch.cos
    inside = wave((n + shift) * angle) / wave(shift * angle)
    # Beyond 1, with exp(t) as the base, so that nothing overflows before the result does.
    base = x + (x - 1).sqrt() * (x + 1).sqrt()
    ratio = (1 + sign * base ** (-2 * (n + shift))) / (1 + sign * base ** (-2 * shift))
    half = base ** (n / 2)
    at_one = n / shift + 1 if is_sine else torch.ones_like(n)
    return torch.where(x == 1, at_one, torch.where(x < 1, inside, half * ratio * half))


def _chebyshev(kind: str, is_shifted: bool, x: Any, n: Any) -> Tensor:
    x, n = of_one_type(x, n)
    dtype, x, n = float_type(x), floating(x), floating(n).trunc()
    x = 2 * x - 1 if is_shifted else x
    right = left = _right_of_zero(kind, x.abs(), n)
    if _MIRRORED[kind] != kind:
        left = _right_of_zero(_MIRRORED[kind], x.abs(), n)
    value = torch.where(x < 0, left * (1 - 2 * (n - 2 * (n / 2).floor())), right)
    return torch.where(n == 0, 1, torch.where((n > 0) & (n < math.inf), value, 0)).to(dtype)


for _kind in _KINDS:
    for _prefix in ("", "shifted_"):
        _operator = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        RULES.decomposes(_operator.default, _operator.x_scalar, _operator.n_scalar)(
            functools.partial(_chebyshev, _kind, bool(_prefix))
        )
