"""Cutting, padding and writing through views."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.operators.axes import Size, is_one, per_axis, positions
from bridge.export.operators.rules import Rules, aten, prims

RULES = Rules()
# hstack and its kin call these, whose translations give a sequence of the wrong type.
RULES.distrusts(aten.atleast_1d.Sequence, aten.atleast_2d.Sequence, aten.atleast_3d.Sequence)


@RULES.intercepts("torch.chunk", "Tensor.chunk", aten.chunk.default)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    length = input.shape[dim]
    if isinstance(length, int) or not isinstance(chunks, int):
        return NotImplemented
    is_even = statically_known_true(length % chunks == 0)
    size = length // chunks if is_even else (length + chunks - 1) // chunks
    # On a short axis torch returns fewer pieces.
    if not length > size * (chunks - 1):
        return NotImplemented
    return input.split_with_sizes([size] * (chunks - 1) + [length - size * (chunks - 1)], dim)


@RULES.intercepts("torch.tensor_split", "Tensor.tensor_split", aten.tensor_split.sections)
def tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **_: Any) -> Sequence[Tensor]:
    """torch's tracing fixes which pieces are the longer ones."""
    length = input.shape[dim]
    if isinstance(length, int) or not isinstance(sections, int):
        return NotImplemented
    sizes = [(length + sections - 1 - piece) // sections for piece in range(sections)]
    return tuple(input.narrow(dim, sum(sizes[:piece]), size) for piece, size in enumerate(sizes))


@RULES.intercepts("torch.narrow", "Tensor.narrow", aten.narrow.Tensor)
def narrow(input: Tensor, dim: int, start: Any, length: Size) -> Tensor:
    """torch cannot trace a start that is a tensor."""
    if not isinstance(start, Tensor):
        return NotImplemented
    first = torch.where(start < 0, start + input.shape[dim], start).reshape(())
    return input.index_select(dim, first + positions(length, input))


@RULES.intercepts("torch.cat", "torch.concat", "torch.concatenate", aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Tensor:
    """torch passes over an empty vector among tensors of any shape, and ONNX does not."""
    kept = [x for x in tensors if x.dim() != 1 or not statically_known_true(x.shape[0] == 0)]
    if len(kept) in (0, len(tensors)):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return torch.cat([x.to(dtype) for x in kept], dim if axis is None else axis)


@RULES.decomposes(aten.pad.default)
def pad(x: Tensor, widths: Sequence[Size], mode: str = "constant", value: Any = None) -> Tensor:
    """TensorRT cannot wrap around, and ONNX crops only in constant mode."""
    crops = any(isinstance(width, int) and width < 0 for width in widths)
    if mode == "constant" or (mode != "circular" and not crops):
        return NotImplemented
    for dim, before, after in zip(range(x.dim())[::-1], widths[::2], widths[1::2], strict=False):
        length = x.shape[dim]
        place = positions(before + length + after, x) - before
        if mode == "circular":
            start = torch.sym_max(-before, 0)
            place = start + (place - start) % (length - start - torch.sym_max(-after, 0))
        elif mode == "reflect":
            place = length - 1 - (length - 1 - place.abs()).abs()
        x = x.index_select(dim, place.clamp(0, length - 1))
    return x


@RULES.decomposes(aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    """torch leaves an axis that is not 1, where ONNX fails."""
    named = per_axis(dim, 1) if x.dim() else []
    dropped = sorted((axis % x.dim() for axis in named if is_one(x.shape[axis])), reverse=True)
    if isinstance(dim, int) and dropped:
        return NotImplemented
    for axis in dropped:
        x = x.squeeze(axis)
    return x


@RULES.decomposes(aten.pixel_shuffle.default)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """onnxruntime has the node for floats alone."""
    if x.is_floating_point():
        return NotImplemented
    x = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return x.flatten(-2).flatten(-3, -2)


@RULES.decomposes(prims.view_of.default)
def view_of(x: Tensor) -> Tensor:
    return x


@RULES.decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The translation multiplies by a mask, so a NaN or infinity elsewhere would spoil it."""
    x = x.movedim((dim1, dim2), (-2, -1))
    (rows, columns), down, across = x.shape[-2:], max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - down, columns - across), 0)
    place = positions(length, x)
    return x.flatten(-2).index_select(-1, (place + down) * columns + place + across)


@RULES.decomposes(aten.diagonal_scatter.default)
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    place = positions(source.shape[-1], x)
    indices = [None] * (x.dim() - 2) + [place + max(-offset, 0), place + max(offset, 0)]
    moved = aten.index_put.default(x.movedim((dim1, dim2), (-2, -1)), indices, source.to(x.dtype))
    return moved.movedim((-2, -1), (dim1, dim2))


@RULES.decomposes(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[Size], stride: Sequence[Size], offset: Size = None
) -> Tensor:
    if not x.is_contiguous():
        return NotImplemented
    place = x.new_full((), offset or 0, dtype=torch.int64)
    for length, step in zip(size, stride, strict=True):
        place = place.unsqueeze(-1) + positions(length, x) * step
    return x.put(place, source)


@RULES.decomposes(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The translation does not broadcast. And it reads `x`, which may be a loop's own."""
    sizes = zip(x.shape, source.shape, strict=False)
    if x.dim() == source.dim() and all(statically_known_true(a == b) for a, b in sizes):
        return source.to(x.device, x.dtype, copy=True)
    return source.to(x.device, x.dtype).expand(x.shape)


@RULES.decomposes(aten.roll.default)
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    """The translation takes shifts for constants."""
    shifts, dims = per_axis(shifts, 1), per_axis(dims, 1)
    x = input if dims else input.flatten()
    if all(isinstance(n, int) for n in shifts):
        return NotImplemented
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = x.index_select(dim, (positions(x.shape[dim], x) - shift) % x.shape[dim])
    return x.reshape(input.shape)
