"""Means, variances and truth over axes that may be empty, or whose values lie far from zero."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import Size, floating, is_one, may_be_empty, per_axis, upper_bound
from bridge.export.operators.rules import Rules, aten, prims

RULES = Rules()
# Its translation takes a mean of its own.
RULES.distrusts(aten.mse_loss.default)

_LONGEST_PLAIN_SUM = 1024

Dims = Sequence[int] | int | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    """Counted from 0. Naming none means all."""
    named = [] if dim is None or x.dim() == 0 else per_axis(dim, 1)
    return [axis % x.dim() for axis in named or range(x.dim())]


def _count(x: Tensor, dim: Dims) -> Size:
    return math.prod(x.shape[axis] for axis in _axes(x, dim))


def _number(count: Size, like: Tensor) -> Tensor:
    return like.new_full((), count, dtype=torch.int64).to(like.dtype)


@RULES.decomposes(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean of nothing is NaN, which ONNX leaves open."""
    if not may_be_empty(x, _axes(x, dim)):
        return NotImplemented
    total = floating(x).sum(_axes(x, dim), keepdim)
    return (total / _number(_count(x, dim), total)).to(dtype or x.dtype)


@RULES.decomposes(prims.var.default)
def variance(x: Tensor, dims: Dims, correction: float | None = 1, **_: Any) -> Tensor:
    axes = _axes(x, dims)
    centred = x - x.mean(axes, keepdim=True)
    if upper_bound(_count(x, dims)) > _LONGEST_PLAIN_SUM:
        # Far from zero a long sum rounds by more than the spread, which a second mean takes out.
        centred = centred - centred.mean(axes, keepdim=True)
    count = _number(_count(x, dims), floating(x))
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    return (centred * centred).mean(axes) * (count / freedom).to(x.dtype)


@RULES.decomposes(aten.linalg_vector_norm.default)
def norm(
    x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, **rest: Any
) -> Tensor:
    """With no axes named, the translation drops `keepdim`. Of one element, no power overflows."""
    if order not in (0, 1) and is_one(_count(x, dim)):
        return torch.linalg.vector_norm(x, 1, dim, keepdim, **rest)
    if dim is not None or not keepdim:
        return NotImplemented
    return torch.linalg.vector_norm(x, order, **rest).reshape([1] * x.dim())


@RULES.decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The translation takes a maximum, which of nothing is not zero."""
    if dim in ([], ()):
        return (x != 0).to(_truth_type(x))
    if not may_be_empty(x, _axes(x, dim)):
        return NotImplemented
    return ((x != 0).sum(_axes(x, dim), keepdim) > 0).to(_truth_type(x))


@RULES.decomposes(aten.all.dims)
def all_of(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Here, unlike elsewhere, an empty list names no axis."""
    return (x != 0).to(_truth_type(x)) if dim in ([], ()) else NotImplemented


@RULES.decomposes(aten._is_all_true.default)
def is_all_true(x: Tensor) -> Tensor:
    return ~(~x).any()


@RULES.decomposes(aten._is_any_true.default)
def is_any_true(x: Tensor) -> Tensor:
    return x.any()


def _truth_type(x: Tensor) -> torch.dtype:
    return torch.uint8 if x.dtype == torch.uint8 else torch.bool
