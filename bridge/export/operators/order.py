"""Order statistics and searching, as a sort and gathers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import may_be_empty, positions, upper_bound
from bridge.export.operators.rules import Rules, aten

RULES = Rules()

Pair = tuple[Tensor, Tensor]

# Up to here, comparing with every entry is cheaper than a search.
_SHORT = 32


@RULES.decomposes(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal elements in their order."""
    return tuple(aten.sort.default(x, dim, descending))


@RULES.decomposes(aten.topk.default)
def topk(x: Tensor, k: Any, *_: Any, **__: Any) -> Pair:
    """ONNX's needs an axis."""
    return NotImplemented if x.dim() else (x, torch.zeros_like(x, dtype=torch.int64))


def _sorted(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The order, with NaN last, and how many elements are not NaN."""
    return x.sort(dim).indices, (x == x).sum(dim, keepdim=True)


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> Pair:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@RULES.decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    x, keepdim = torch.atleast_1d(x), keepdim and x.dim() > 0
    return _picked(x, dim, _sorted(x, dim)[0].narrow(dim, k - 1, 1), keepdim)


@RULES.decomposes(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    x, keepdim = torch.atleast_1d(x), keepdim and x.dim() > 0
    order, count = _sorted(x, dim)
    return _picked(x, dim, order.gather(dim, (count - 1).clamp(min=0) // 2), keepdim)


@RULES.decomposes(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    x, keepdim = torch.atleast_1d(x), keepdim and x.dim() > 0
    has_nan, first_nan = (x != x).float().max(dim, keepdim=True)
    index = torch.where(has_nan > 0, first_nan, nanmedian(x, dim, True)[1])
    return _picked(x, dim, index, keepdim)


@RULES.decomposes(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    if x.is_floating_point() and may_be_empty(x):
        return torch.where((x != x).any(), math.nan, nanmedian_of_all(x))
    return median(x.flatten(), 0)[0]


@RULES.decomposes(aten.nanmedian.default)
def nanmedian_of_all(x: Tensor) -> Tensor:
    flat = x.flatten()
    if x.is_floating_point() and may_be_empty(x):
        flat = torch.cat([flat, flat.new_full([1], math.nan)])
    return nanmedian(flat, 0)[0]


@RULES.decomposes(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the most frequent values, and the last place where it stands."""
    x, keepdim = torch.atleast_1d(x), keepdim and x.dim() > 0
    values, order = x.movedim(dim, -1).sort(-1)
    so_far = positions(x.shape[dim], x) - searchsorted(values, values)
    index = order.gather(-1, so_far.float().argmax(-1, keepdim=True))
    return _picked(x, dim, index.movedim(-1, dim), keepdim)


def _quantile(
    skips_nan: bool,
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    x = input.flatten() if dim is None else torch.atleast_1d(input).movedim(dim, -1)
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    order, count = _sorted(x, -1)
    rank = q.reshape(-1) * (count - 1).clamp(min=0)

    def at(rank: Tensor) -> Tensor:
        return x.gather(-1, order.gather(-1, rank.long()))

    if interpolation in ("linear", "midpoint"):
        below, share = at(rank.floor()), rank - rank.floor() if interpolation == "linear" else 0.5
        result = below.lerp(at(rank.ceil()), share)
    else:
        result = at(
            {"lower": rank.floor, "higher": rank.ceil, "nearest": rank.round}[interpolation]()
        )
    if not skips_nan:
        result = torch.where(count < x.shape[-1], math.nan, result)
    kept = [
        1 if dim is None or axis == dim % input.dim() else size
        for axis, size in enumerate(input.shape)
    ]
    return result.movedim(-1, 0).reshape((*q.shape, *(kept if keepdim else x.shape[:-1])))


@RULES.intercepts("torch.quantile", "Tensor.quantile", aten.quantile.default, aten.quantile.scalar)
def quantile(*args: Any, **kwargs: Any) -> Tensor:
    return _quantile(False, *args, **kwargs)


@RULES.intercepts(
    "torch.nanquantile", "Tensor.nanquantile", aten.nanquantile.default, aten.nanquantile.scalar
)
def nanquantile(*args: Any, **kwargs: Any) -> Tensor:
    return _quantile(True, *args, **kwargs)


@RULES.decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    edges: Tensor,
    values: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if not isinstance(values, Tensor):
        values = edges.new_full((), values, dtype=torch.result_type(edges, values))
    edges = edges if sorter is None else edges.gather(-1, sorter)
    rows = values.reshape(-1) if edges.dim() == 1 else values
    # Asked this way round, NaN goes past the end, as in torch.
    stops = torch.gt if right or side == "right" else torch.ge
    length = edges.shape[-1]
    if upper_bound(length) <= _SHORT:
        found = (~stops(edges.unsqueeze(-2), rows.unsqueeze(-1))).sum(-1)
    else:
        found = torch.zeros_like(rows, dtype=torch.int64)
        for bit in reversed(range(upper_bound(length).bit_length())):
            further = (found + 2**bit).clamp(max=length)
            found = torch.where(stops(edges.gather(-1, further - 1), rows), found, further)
    return found.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@RULES.decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Tensor | float, edges: Tensor, **settings: bool) -> Tensor:
    return searchsorted(edges, values, **settings)  # type: ignore[arg-type]


@RULES.decomposes(aten.isin.Tensor_Tensor)
def isin(
    x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    members = members.flatten()
    if upper_bound(members.shape[0]) <= _SHORT:
        found = (x.unsqueeze(-1) == members).any(-1)
    else:
        members = members[_sorted(members, 0)[0]]
        found = members[searchsorted(members, x).clamp(max=members.shape[0] - 1)] == x
    return ~found if invert else found


@RULES.decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.flatten()
    low, high = (x.min(), x.max()) if min == max else (x.new_full((), min), x.new_full((), max))
    widening = (low == high).to(x.dtype)
    low, high = low - widening, high + widening
    place = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    # Far from zero the widening is rounded away.
    place = torch.where(low == high, bins // 2, place)
    return x.new_zeros(bins).scatter_add(0, place, ((x >= low) & (x <= high)).to(x.dtype))
