"""Indexed writes and reductions, brought into the few forms that the exporter gets right."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from bridge.export.operators.axes import along, is_one, take
from bridge.export.operators.rules import Rules, aten

RULES = Rules()


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@RULES.decomposes(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(used) == 1 and _is_mask(used[0][1]):
        return _put_by_mask(x, used[0][0], used[0][1].bool(), values, accumulate)
    if any(map(_is_mask, indices)):
        return aten.index_put.default(x, _without_masks(indices), values, accumulate)
    axes = [axis for axis, _ in used]
    if axes == list(range(len(axes))):
        return NotImplemented
    # The indexed axes go to the front. In `values` they are there already, unless they adjoin.
    front = list(range(len(axes)))
    if axes[-1] - axes[0] == len(axes) - 1:
        rank = max(index.dim() for _, index in used)
        values = _with_rank(values, x.dim() - len(axes) + rank)
        values = values.movedim(list(range(axes[0], axes[0] + rank)), list(range(rank)))
    moved = aten.index_put.default(x.movedim(axes, front), [i for _, i in used], values, accumulate)
    return moved.movedim(front, axes)


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Each selected place takes the value of its running number, so no size depends on the data."""
    values = _with_rank(values, x.dim() - mask.dim() + 1).to(x.device, x.dtype)
    count = values.shape[axis]
    if is_one(count):
        spread = values.unflatten(axis, [1] * mask.dim()) if mask.dim() else values.squeeze(axis)
    elif isinstance(count, torch.SymInt) and has_free_unbacked_symbols(count):
        # The values were themselves selected by a mask. The graph passes pair the two up.
        if axis == 0:
            return NotImplemented
        axes, front = list(range(axis, axis + mask.dim())), list(range(mask.dim()))
        moved = x.movedim(axes, front)
        moved = aten.index_put.default(moved, [mask], values.movedim(axis, 0), accumulate)
        return moved.movedim(front, axes)
    else:
        # One more entry, for the places that are not selected and in case there are no values.
        spare = values.new_zeros(*values.shape[:axis], 1, *values.shape[axis + 1 :])
        number = mask.flatten().cumsum(0).clamp(max=count).reshape(mask.shape)
        spread = take(torch.cat([spare, values], axis), axis, number)
    return torch.where(along(mask, axis, x.dim()), x + spread if accumulate else spread, x)


def _with_rank(values: Tensor, rank: int) -> Tensor:
    return values.reshape(([1] * rank + list(values.shape))[values.dim() :])


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        plain += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return plain


@RULES.decomposes(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if has_free_unbacked_symbols(source):
        return NotImplemented
    if is_one(source.numel()):
        return torch.where(mask, source.reshape(()), x)
    return _put_by_mask(x, 0, mask, source.flatten(), accumulate=False)


@RULES.decomposes(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@RULES.decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if statically_known_true(index.numel() == 0):
        return x
    if x.dim() == 0:
        flat = x.reshape(1).scatter_reduce(
            0, index.reshape(-1), source.reshape(-1), reduce, include_self=include_self
        )
        return flat.reshape(())
    if _is_larger(source, index):
        source = _cropped(source, index)
    elif include_self and reduce != "mean":
        return NotImplemented
    start = x
    if not include_self and reduce in ("amax", "amin"):
        # Any one of a place's own values is a neutral start.
        start = x.scatter(dim, index, source)
    elif not include_self:
        start = x.scatter(dim, index, torch.full_like(source, reduce == "prod"))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
    rounding = None if x.is_floating_point() else "floor"
    return start.scatter_add(dim, index, source).div(counts.clamp(min=1), rounding_mode=rounding)


def _is_larger(source: Tensor, index: Tensor) -> bool:
    pairs = zip(source.shape, index.shape, strict=False)
    return not all(statically_known_true(a == b) for a, b in pairs)


def _cropped(source: Tensor, index: Tensor) -> Tensor:
    """torch reads only as much of the source as the index covers. ONNX needs equal shapes."""
    for axis, size in enumerate(index.shape):
        source = source.narrow(axis, 0, size)
    return source


def _scatter_cropped(operator: Any) -> None:
    @RULES.decomposes(operator)
    def scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
        if statically_known_true(index.numel() == 0):
            return x
        if x.dim() == 0 or index.dim() == 0:
            flat = source.reshape(-1) if isinstance(source, Tensor) else source
            return operator(x.reshape(-1), 0, index.reshape(-1), flat).reshape(x.shape)
        if not isinstance(source, Tensor) or not _is_larger(source, index):
            return NotImplemented
        return operator(x, dim, index, _cropped(source, index))


_scatter_cropped(aten.scatter.src)
_scatter_cropped(aten.scatter.value)
_scatter_cropped(aten.scatter_add.default)


@RULES.decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@RULES.decomposes(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if x.dim():
        index = along(index.long().reshape(-1), dim, x.dim()).expand(source.shape)
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


@RULES.decomposes(aten.grid_sampler_3d.default)
def sample_volume(*args: Any) -> Tensor:
    """Only its general name has a translation."""
    return aten.grid_sampler.default(*args)


@RULES.decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    lead = x.shape[: -len(size)]
    flat = x.new_zeros(*lead, math.prod(size))
    flat = flat.scatter(-1, indices.flatten(len(lead)), x.flatten(len(lead)))
    return flat.reshape(*lead, *size)
