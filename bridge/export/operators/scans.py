"""Cumulative operators, in log2(length) steps that each combine an element with an earlier one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bridge.export.operators.axes import along, floating, positions, upper_bound
from bridge.export.operators.rules import Rules, aten

RULES = Rules()

_Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def _scan(combine: _Combine, state: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
    rank = state[0].dim()
    if rank == 0:
        return state
    length = state[0].shape[dim]
    place = positions(length, state[0])
    for step in range(max(upper_bound(length) - 1, 0).bit_length()):
        back = place - 2**step
        combined = combine([t.index_select(dim, back.clamp(min=0)) for t in state], state)
        has_earlier = along(back >= 0, dim, rank)
        state = [torch.where(has_earlier, *pair) for pair in zip(combined, state, strict=True)]
    return state


def _running_extreme(x: Tensor, dim: int, wins: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> Sequence[Tensor]:
        takes_later = wins(later[0], earlier[0])
        if x.is_floating_point():
            takes_later = takes_later | later[0].isnan()
        return [torch.where(takes_later, *pair) for pair in zip(later, earlier, strict=True)]

    if x.dim() == 0:
        return x, torch.zeros_like(x, dtype=torch.int64)
    index = along(positions(x.shape[dim], x), dim, x.dim()).expand(x.shape)
    return tuple(_scan(combine, [x, index], dim))


@RULES.decomposes(aten.cummax.default)
def cummax(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _running_extreme(x, dim, torch.ge)


@RULES.decomposes(aten.cummin.default)
def cummin(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _running_extreme(x, dim, torch.le)


@RULES.decomposes(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    if x.is_floating_point() and x.dim():
        # What follows a zero must not overflow among itself, which would make the zero a NaN.
        follows_zero = (x == 0).cumsum(dim) > 0
        x = torch.where(follows_zero & (x.abs() < math.inf), x.sign(), x)
    return _scan(lambda earlier, later: [earlier[0] * later[0]], [x], dim)[0]


@RULES.decomposes(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """torch's translation subtracts one maximum from all, so early elements underflow."""
    (result,) = _scan(lambda a, b: [torch.logaddexp(a[0], b[0])], [floating(x)], dim)
    return result.to(x.dtype)
