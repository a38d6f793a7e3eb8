"""Antialiased resizing, sampling grids, fold, and convolutions with a dynamic number of groups."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import Size, along, floating, packed_tight, per_axis, positions
from bridge.export.operators.rules import Rules, aten
from bridge.export.operators.windows import overlap_add, window_places, windows

RULES = Rules()
# With no bias, the translation makes one of two axes.
RULES.distrusts(aten.conv3d.default)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5, as torch uses when it antialiases."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _antialiased(
    kernel: Callable[[Tensor], Tensor],
    x: Tensor,
    size: Sequence[Size],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    """One product with a matrix of weights for each axis."""
    result = floating(x)
    for count, factor in zip(size[::-1], (scales_w, scales_h), strict=True):
        length = result.new_full((), result.shape[-1])
        if align_corners:
            scale = (length - 1) / result.new_full((), count - 1).clamp(min=1)
            scale = scale * result.new_full((), count - 1).clamp(max=1)
        else:
            scale = result.new_full((), 1 / factor) if factor else length / count
        centres = (positions(count, x) + 0.5) * scale
        distance = positions(result.shape[-1], x)[:, None] + 0.5 - centres
        weights = kernel(distance.abs() / scale.clamp(min=1)).to(result.dtype)
        result = (result @ (weights / weights.sum(0))).transpose(-1, -2)
    return (result if x.is_floating_point() else result.round().clamp(0, 255)).to(x.dtype)


RULES.decomposes(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, _triangle))
RULES.decomposes(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, _cubic))


@RULES.intercepts("F.affine_grid", aten.affine_grid_generator.default)
def affine_grid(theta: Tensor, size: Sequence[Size], align_corners: bool | None = None) -> Tensor:
    """Sums in place of a matrix product, whose rounding on a GPU would shift the samples."""
    rank = len(size)
    columns = [c.reshape(-1, *[1] * (rank - 2), rank - 2) for c in floating(theta).unbind(-1)]
    grid = columns[-1]
    for column, dim in zip(columns, range(rank - 2, 0, -1), strict=False):
        length = grid.new_full((), size[dim + 1])
        span = (length - 1).clamp(min=1) if align_corners else length
        steps = (2 * positions(size[dim + 1], theta) + 1 - length) / span
        grid = grid + along(steps, dim, rank) * column
    return grid.to(theta.dtype)


def _window_count(length: Size, kernel: Size, stride: int, padding: Size, dilation: int) -> Size:
    return (length + padding - dilation * (kernel - 1) - 1) // stride + 1


def _folded(x: Tensor, lengths: Sequence[Size], *settings: Sequence[Any]) -> Tensor:
    """[..., *taps, *windows] to [..., *lengths]. The settings are stride, padding and dilation."""
    rank = len(lengths)
    lead = x.dim() - 2 * rank
    paired = (lead + axis + offset for axis in range(rank) for offset in (rank, 0))
    x = x.permute(*range(lead), *paired)
    for dim, own in enumerate(zip(lengths, *settings, strict=True), lead):
        x = overlap_add(x, dim, *own)
    return packed_tight(x)


@RULES.intercepts("F.fold", aten.col2im.default)
def fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    size, kernel, stride, padding, dilation = (
        per_axis(values, 2) for values in (output_size, kernel_size, stride, padding, dilation)
    )
    counts = map(_window_count, size, kernel, stride, [2 * pad for pad in padding], dilation)
    x = input.reshape(*input.shape[:-2], input.shape[-2] // math.prod(kernel), *kernel, *counts)
    return _folded(x, size, stride, padding, dilation)


def _suits_onnx(weight: Tensor, groups: Size) -> bool:
    """ONNX convolves floats alone, with a kernel of a fixed shape."""
    is_fixed = all(isinstance(size, int) for size in (groups, *weight.shape))
    return is_fixed and (weight.is_floating_point() or weight.is_complex())


@RULES.intercepts("torch.conv1d", "torch.conv2d", "torch.conv3d")
@RULES.intercepts(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Size = 1,
) -> Tensor:
    """A kernel for each sample makes `groups` the batch size, and ONNX fixes that number."""
    if _suits_onnx(weight, groups):
        return NotImplemented
    kernel, rank = weight.shape[2:], weight.dim() - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if padding == "same":
        both_sides = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
    else:
        both_sides = [2 * pad for pad in per_axis(0 if padding == "valid" else padding, rank)]
    counts = list(map(_window_count, input.shape[-rank:], kernel, stride, both_sides, dilation))
    lead, x = input.dim() - rank, input
    for axis in reversed(range(rank)):
        settings = (kernel[axis], stride[axis], both_sides[axis] // 2, dilation[axis])
        x = windows(x, lead + axis, window_places(x, counts[axis], *settings), 0)
    x = x.permute(*range(lead), *range(lead + 1, x.dim(), 2), *range(lead, x.dim(), 2))
    batch, taps = input.shape[: lead - 1], math.prod(weight.shape[1:])
    x = x.reshape(*batch, groups, taps, math.prod(counts))
    y = weight.reshape(groups, weight.shape[0] // groups, taps) @ x
    y = y.reshape(*batch, weight.shape[0], *counts)
    return y if bias is None else y + along(bias, lead - 1, y.dim())


@RULES.intercepts("torch.conv_transpose1d", "torch.conv_transpose2d", "torch.conv_transpose3d")
@RULES.intercepts(
    aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input
)
def transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Size = 1,
    dilation: Any = 1,
) -> Tensor:
    kernel, rank = weight.shape[2:], weight.dim() - 2
    batch, counts = input.shape[: -rank - 1], input.shape[-rank:]
    *settings, extra = (per_axis(v, rank) for v in (stride, padding, dilation, output_padding))
    lengths = [
        (count - 1) * step - 2 * pad + gap * (size - 1) + more + 1
        for count, size, step, pad, gap, more in zip(counts, kernel, *settings, extra, strict=True)
    ]
    # A dilation lets output_padding reach the stride, which onnxruntime does not take.
    pairs = zip(extra, settings[0], strict=True)
    if _suits_onnx(weight, groups) and all(more < step for more, step in pairs):
        if all(isinstance(more, int) for more in extra):
            return NotImplemented
        # It follows from `output_size`, and ONNX fixes it. So the longest result is cut.
        most = [step - 1 for step in settings[0]]
        x = input if batch else input[None]
        y = aten.convolution.default(x, weight, bias, *settings, True, most, groups)
        for axis, length in enumerate(lengths, 2):
            y = y.narrow(axis, 0, length)
        return y if batch else y[0]
    channels = weight.shape[0] // groups
    x = input.reshape(*batch, groups, channels, math.prod(counts))
    x = weight.reshape(groups, channels, math.prod(weight.shape[1:])).transpose(1, 2) @ x
    y = _folded(x.reshape(*batch, groups * weight.shape[1], *kernel, *counts), lengths, *settings)
    return (y if bias is None else y + along(bias, len(batch), y.dim())).to(input.dtype)
