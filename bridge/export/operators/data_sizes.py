"""Operators whose result's size depends on the data, as `nonzero` or `arange(total)` and gathers.

Those two are what the graph passes know how to bound.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import Size, positions
from bridge.export.operators.order import searchsorted
from bridge.export.operators.rules import Rules, UnsupportedError, aten

RULES = Rules()


def size_from(count: Tensor) -> Size:
    size = count.item()
    torch._check(size >= 0)
    return size


def _runs(
    x: Tensor, dim: int | None, *, sorts: bool, inverse: bool, counts: bool
) -> Tensor | tuple[Tensor, ...]:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    place = order = positions(rows.shape[0], x)
    keys = rows.unsqueeze(-1).flatten(1)
    if sorts:
        if not isinstance(keys.shape[1], int):
            raise UnsupportedError(
                "unique along an axis needs the other axes to be fixed.",
                "combine each slice into one integer key, and take unique of the keys.",
            )
        for column in reversed(keys.unbind(1)):
            order = order[column[order].sort(stable=True).indices]
        keys = keys[order]
    is_first = (keys != keys[(place - 1).clamp(min=0)]).any(1) | (place == 0)
    run = is_first.cumsum(0) - 1
    firsts = is_first.nonzero().squeeze(1)
    results = [rows[order].index_select(0, firsts).movedim(0, dim or 0)]
    if inverse:
        runs = run.scatter(0, order, run) if sorts else run
        results.append(runs.reshape(x.shape) if dim is None else runs)
    if counts:
        results.append((searchsorted(run, run, right=True) - place).index_select(0, firsts))
    return tuple(results) if len(results) > 1 else results[0]


@RULES.intercepts("torch.unique", "Tensor.unique")
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    return _runs(input, dim, sorts=True, inverse=return_inverse, counts=return_counts)


@RULES.intercepts("torch.unique_consecutive", "Tensor.unique_consecutive")
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _runs(input, dim, sorts=False, inverse=return_inverse, counts=return_counts)


@RULES.intercepts(aten._unique2.default)
def _unique_in_a_program(x: Tensor, *_: Any, **__: Any) -> Any:
    return _runs(x, None, sorts=True, inverse=True, counts=True)


@RULES.intercepts(aten.unique_dim.default)
def _unique_along_in_a_program(x: Tensor, dim: int, *_: Any, **__: Any) -> Any:
    return _runs(x, dim, sorts=True, inverse=True, counts=True)


@RULES.intercepts(aten.unique_consecutive.default)
def _consecutive_in_a_program(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _runs(x, dim, sorts=False, inverse=True, counts=True)


@RULES.intercepts("torch.masked_select", "Tensor.masked_select", aten.masked_select.default)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(input, mask)
    return x.flatten()[mask.flatten()]


@RULES.intercepts(
    "torch.repeat_interleave",
    "Tensor.repeat_interleave",
    aten.repeat_interleave.Tensor,
    aten.repeat_interleave.self_Tensor,
)
def repeat_interleave(
    input: Tensor | None = None,
    repeats: Any = None,
    dim: int | None = None,
    *,
    output_size: Size = None,
) -> Tensor:
    if input is None or repeats is None:
        repeats = repeats if input is None else input
        input = positions(repeats.shape[0], repeats).to(repeats.dtype)
    if not isinstance(repeats, Tensor):
        return NotImplemented
    x, dim = (input.flatten(), 0) if dim is None else (input, dim)
    repeats = repeats.expand(x.shape[dim])
    total = size_from(repeats.sum()) if output_size is None else output_size
    source = searchsorted(repeats.cumsum(0), positions(total, x), right=True)
    return x.index_select(dim, source.clamp(max=x.shape[dim] - 1))


@RULES.decomposes(aten.repeat_interleave.self_int)
def repeat_each(x: Tensor, repeats: Size, dim: int | None = None, **_: Any) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return copies.flatten(dim, dim + 1)


@RULES.intercepts("torch.bincount", "Tensor.bincount", aten.bincount.default)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    ids, order = input.long().sort()
    bins = positions(size_from((ids[-1] + 1).clamp(min=minlength)), ids)
    starts, ends = (searchsorted(ids, bins, right=right) for right in (False, True))
    if weights is None:
        return ends - starts
    weights = (weights if weights.dtype == torch.float32 else weights.double())[order]
    # Each element gets the sum of its whole run, which is then read at the run's start.
    run = searchsorted(ids, ids)
    sums = torch.zeros_like(weights).scatter_add(0, run, weights)
    return torch.where(ends > starts, sums[starts.clamp(max=ids.shape[0] - 1)], 0)


@RULES.decomposes(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    if x.dim() == 0:
        return x.new_zeros((size, 0), dtype=torch.int64)
    flat = searchsorted((x != 0).flatten().cumsum(0), positions(size, x), right=True)
    coordinates, rest = [], flat
    for length in reversed(x.shape):
        coordinates.append(rest % length)
        rest = rest // length
    return torch.where((flat < x.numel())[:, None], torch.stack(coordinates[::-1], 1), fill_value)


@RULES.intercepts("torch.combinations")
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """torch selects them with a mask, though their number is known."""
    if not isinstance(input.shape[0], int) or not 0 < r <= input.shape[0]:
        return NotImplemented
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return input[torch.tensor(list(choose(range(input.shape[0]), r)), device=input.device)]


@RULES.intercepts("F.one_hot", aten.one_hot.default)
def one_hot(input: Tensor, num_classes: Size = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = size_from(input.max() + 1)
    return (input.unsqueeze(-1) == positions(num_classes, input)).long()
