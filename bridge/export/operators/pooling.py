"""The pooling that ONNX or TensorRT lacks: adaptive, with indices, with a divisor of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.operators.axes import (
    Size,
    along,
    floating,
    is_one,
    packed_tight,
    per_axis,
    positions,
)
from bridge.export.operators.rules import Rule, Rules, aten
from bridge.export.operators.windows import window_places, windows

RULES = Rules()


def _adaptive_places(x: Tensor, length: Size, count: Size) -> Tensor:
    """Windows differ in width; the taps that one lacks are -1."""
    index = positions(count, x)[:, None]
    places = index * length // count + positions((length + 2 * count - 2) // count, x)
    return torch.where(places * count < (index + 1) * length, places, -1)


def _sliding_places(
    x: Tensor, rank: int, ceil_mode: bool, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> list[Tensor]:
    settings = (
        per_axis(values, rank)
        for values in (kernel, kernel if stride in (None, (), []) else stride, padding, dilation)
    )
    found = []
    for length, size, step, pad, gap in zip(x.shape[-rank:], *settings, strict=True):
        last = length + 2 * pad - gap * (size - 1) - 1
        if ceil_mode:  # The last window still starts before the padding at the end.
            last = torch.sym_min(last + step - 1, length + pad - 1)
        found.append(window_places(x, last // step + 1, size, step, pad, gap))
    return found


def _winner(x: Tensor, dim: int, is_real: Tensor | bool = True) -> Tensor:
    """The place of the last NaN, or else of the first maximum that is no padding."""
    is_nan, late = x != x, along(positions(x.shape[dim], x), dim, x.dim()) + 2.0
    numbers = torch.where(is_nan, 0, x) if x.is_floating_point() else x
    is_largest = (x == numbers.amax(dim, keepdim=True)) & is_real
    return torch.where(is_nan, late, is_largest.to(late.dtype)).argmax(dim, keepdim=True)


def _maxima(x: Tensor, places: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Axis by axis from the last, which finds the first of equal maxima as torch does."""
    shape = x.shape[-len(places) :]
    index = positions(math.prod(shape), x).reshape(shape).expand(x.shape)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    for dim, own in zip(range(x.dim() - 1, -1, -1), reversed(places), strict=False):
        values, indices = windows(x, dim, own, lowest), windows(index, dim, own, -1)
        tap = _winner(values, dim + 1, indices >= 0)
        x, index = (t.gather(dim + 1, tap).squeeze(dim + 1) for t in (values, indices))
    return x, index


@RULES.decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, size: Sequence[Size]) -> Tensor:
    pairs = list(zip(x.shape[-len(size) :], size, strict=True))
    if all(isinstance(n, int) and isinstance(count, int) and n % count == 0 for n, count in pairs):
        pool = aten.avg_pool2d if len(size) == 2 else aten.avg_pool3d
        return pool(x, [length // count for length, count in pairs])
    result = floating(x)
    for dim, (length, count) in enumerate(pairs, x.dim() - len(size)):
        if is_one(count):
            result = result.mean(dim, keepdim=True)
        elif not statically_known_true(length == count):
            places = _adaptive_places(x, length, count)
            widths = along((places >= 0).sum(1), dim, x.dim())
            result = windows(result, dim, places, 0).sum(dim + 1) / widths
    return result.to(x.dtype)


@RULES.decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, size: Sequence[Size]) -> tuple[Tensor, Tensor]:
    if all(map(is_one, size)):
        flat = x.flatten(-len(size))
        return along(flat.amax(-1), 0, x.dim()), along(_winner(flat, -1), 0, x.dim())
    pairs = zip(x.shape[-len(size) :], size, strict=True)
    return _maxima(x, [_adaptive_places(x, length, count) for length, count in pairs])


@RULES.intercepts(
    "F.adaptive_max_pool2d",
    "F.adaptive_max_pool3d",
    "F.adaptive_max_pool2d_with_indices",
    "F.adaptive_max_pool3d_with_indices",
)
def adaptive_max_pool_to_dynamic_size(
    input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """torch takes the result's size for a constant, also where None keeps an axis."""
    if not isinstance(output_size, Sequence) or all(isinstance(n, int) for n in output_size):
        return NotImplemented
    pairs = zip(output_size, input.shape[-len(output_size) :], strict=True)
    result = adaptive_max_pool(input, [length if n is None else n for n, length in pairs])
    return tuple(map(packed_tight, result)) if return_indices else packed_tight(result[0])


def _max_pool_with_indices(
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    return _maxima(x, _sliding_places(x, rank, ceil_mode, kernel, stride, padding, dilation))


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The exporter drops the divisor, and with `ceil_mode` counts what lies past the padding."""
    is_fixed = all(isinstance(size, int) for size in [*per_axis(kernel, 1), *per_axis(stride, 1)])
    pads = per_axis(padding, rank)
    is_plain = not ceil_mode or not (count_include_pad or any(pads))
    if is_fixed and is_plain and divisor_override is None and x.is_floating_point():
        return NotImplemented
    result = floating(x) if x.is_floating_point() else x
    divisor: Any = divisor_override or 1
    every = _sliding_places(x, rank, ceil_mode, kernel, stride, padding, 1)
    for dim, (places, pad) in enumerate(zip(every, pads, strict=True), x.dim() - rank):
        result = windows(result, dim, places, 0).sum(dim + 1)
        if divisor_override is None:
            margin = pad if count_include_pad else 0
            counted = (places >= -margin) & (places < x.shape[dim] + margin)
            divisor = divisor * along(counted.sum(1), dim, x.dim())
    return result.div(divisor, rounding_mode=None if x.is_floating_point() else "trunc").to(x.dtype)


def _with_dynamic_kernel(
    pool: Rule,
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch takes a kernel for a constant, and models pool with `x.shape[2:]`."""
    kernel, returns_indices = per_axis(kernel_size, rank), kwargs.pop("return_indices", False)
    if not any(isinstance(size, torch.SymInt) for size in [*kernel, *per_axis(stride, 1)]):
        return NotImplemented
    result = pool(rank, input, kernel, stride, *args, **kwargs)
    if isinstance(result, Tensor):
        return packed_tight(result)
    return tuple(map(packed_tight, result)) if returns_indices else packed_tight(result[0])


for _rank in (1, 2, 3):
    RULES.intercepts(f"F.avg_pool{_rank}d")(
        functools.partial(_with_dynamic_kernel, _avg_pool, _rank)
    )
    RULES.intercepts(f"F.max_pool{_rank}d", f"F.max_pool{_rank}d_with_indices")(
        functools.partial(_with_dynamic_kernel, _max_pool_with_indices, _rank)
    )
    RULES.decomposes(getattr(aten, f"avg_pool{_rank}d").default)(
        functools.partial(_avg_pool, _rank)
    )
    RULES.decomposes(getattr(aten, f"max_pool{_rank}d_with_indices").default)(
        functools.partial(_max_pool_with_indices, _rank)
    )


@RULES.intercepts("F.max_pool1d", "torch.max_pool1d", aten.max_pool1d.default)
def max_pool_of_rows(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Tensor:
    """As a pooling of images one pixel high, since torch's own freezes dynamic sizes."""
    stride = kernel_size if stride in (None, (), []) else stride
    pairs = ((1, kernel_size), (1, stride), (0, padding), (1, dilation))
    settings = [[first, *per_axis(own, 1)] for first, own in pairs]
    images = input.unsqueeze(-2)
    pooled = _with_dynamic_kernel(_max_pool_with_indices, 2, images, *settings, ceil_mode)
    if pooled is NotImplemented:
        pooled = aten.max_pool2d.default(images, *settings, ceil_mode)
    return pooled.squeeze(-2)
