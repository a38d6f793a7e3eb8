"""Sliding windows along one axis, by gathers, so that any of the sizes may be dynamic."""

from __future__ import annotations

import torch
from torch import Tensor

from bridge.export.operators.axes import Size, along, positions, take


def window_places(
    x: Tensor, count: Size, kernel: Size, stride: int, padding: Size = 0, dilation: int = 1
) -> Tensor:
    """[count, kernel]: where each tap of each window lies. Padding lies outside the axis."""
    return positions(count, x)[:, None] * stride + positions(kernel, x) * dilation - padding


def windows(x: Tensor, dim: int, places: Tensor, fill: float) -> Tensor:
    """Axis `dim` becomes the two axes of `places`."""
    dim %= x.dim()
    inside = places.clamp(0, x.shape[dim] - 1)
    return torch.where(along(inside == places, dim, x.dim() + 1), take(x, dim, inside), fill)


def overlap_add(
    x: Tensor, dim: int, length: Size, stride: int, padding: Size = 0, dilation: int = 1
) -> Tensor:
    """The reverse: axes `dim` (windows) and `dim + 1` (taps) become one, summing what overlaps."""
    count, kernel = x.shape[dim : dim + 2]
    place = positions(length, x)[:, None] + padding
    window = place // stride - positions((kernel - 1) * dilation // stride + 1, x)
    offset = place - window * stride
    tap = offset // dilation
    exists = (window >= 0) & (window < count) & (tap < kernel) & (tap * dilation == offset)
    places = torch.where(exists, window * kernel + tap, -1)
    return windows(x.flatten(dim, dim + 1), dim, places, 0).sum(dim + 1)
