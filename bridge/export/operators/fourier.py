"""Fourier transforms. A fixed length becomes ONNX's DFT; a dynamic one a matrix product."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.operators.axes import (
    Size,
    floating,
    packed_tight,
    per_axis,
    positions,
    take,
    upper_bound,
)
from bridge.export.operators.rules import Rules, UnsupportedError, aten
from bridge.export.operators.windows import overlap_add, window_places

RULES = Rules()

# The matrix of a dynamic transform is made at run time, and grows with the square of this.
LONGEST_DYNAMIC = 8192


def _forward(x: Tensor, *, onesided: bool = False) -> Tensor:
    """Along the last axis, not normalised."""
    length = x.shape[-1]
    bins = length // 2 + 1 if onesided else length
    if isinstance(length, int):
        pairs = torch.view_as_real(x) if x.is_complex() else x.unsqueeze(-1)
        # With three axes, DFT's default axis is the same in every opset.
        rows = pairs.reshape(math.prod(x.shape[:-1]), length, pairs.shape[-1])
        shape = [rows.shape[0], bins, 2]
        attributes: dict[str, Any] = {"onesided": int(onesided)}
        y = torch.onnx.ops.symbolic("DFT", [rows], attributes, dtype=rows.dtype, shape=shape)
        return torch.view_as_complex(y.to(x.device).reshape(*x.shape[:-1], bins, 2))
    turns = positions(length, x)[:, None] * positions(bins, x) % length
    angles = turns.to(x.dtype.to_real()) * (-2 * math.pi) / length
    return torch.matmul(x.to(x.dtype.to_complex()), torch.polar(torch.ones_like(angles), angles))


def _along(x: Tensor, length: Size, kind: str, *, inverse: bool, norm: str | None) -> Tensor:
    """One transform along the last axis. `kind` is r2c (real to complex), c2c or c2r."""
    if upper_bound(length) > LONGEST_DYNAMIC and not isinstance(length, int):
        raise UnsupportedError(
            f"A Fourier transform of dynamic length can be at most {LONGEST_DYNAMIC} long.",
            "give it a fixed length with n=, or lower the profile's maximum.",
        )
    x = _resized(x, length // 2 + 1 if kind == "c2r" else length)
    # The inverse is the forward transform between two conjugations.
    x = x.conj_physical() if inverse else x
    if kind == "c2r":
        # Each inner bin stands for its mirror image too.
        place = positions(x.shape[-1], x)
        x = _resized(x * torch.where((place == 0) | (2 * place == length), 1, 2), length)
    y = _forward(x, onesided=kind == "r2c")
    y = y.real if kind == "c2r" else y.conj_physical() if inverse else y
    count = y.new_full((), length, dtype=y.dtype.to_real())
    if norm == "ortho":
        return y / count.sqrt()
    return y / count if (norm == "forward") != inverse else y


def _resized(x: Tensor, length: Size) -> Tensor:
    """The last axis, cut or filled with zeros."""
    if statically_known_true(x.shape[-1] == length):
        return x
    place = positions(length, x)
    return torch.where(place < x.shape[-1], take(x, -1, place.clamp(max=x.shape[-1] - 1)), 0)


def _many_axes(
    kind: str,
    inverse: bool,
    default_dim: Sequence[int] | None,
    input: Tensor,
    s: Sequence[Size] | None = None,
    dim: Sequence[int] | int | None = None,
    norm: str | None = None,
) -> Tensor:
    x = input if input.is_complex() else floating(input)
    dims = (default_dim or range(-len(s or x.shape), 0)) if dim is None else per_axis(dim, 1)
    steps = []
    for index, (axis, length) in enumerate(zip(dims, s or [-1] * len(dims), strict=True)):
        own = kind if index == len(dims) - 1 else "c2c"
        if isinstance(length, int) and length == -1:
            length = 2 * (x.shape[axis] - 1) if own == "c2r" else x.shape[axis]
        steps.append((axis, length, own))
    for axis, length, own in steps[:: -1 if kind == "r2c" else 1]:
        x = _along(x.movedim(axis, -1), length, own, inverse=inverse, norm=norm).movedim(-1, axis)
    return packed_tight(x)


def _one_axis(
    kind: str, inverse: bool, input: Tensor, n: Size = None, dim: int = -1, norm: str | None = None
) -> Tensor:
    return _many_axes(kind, inverse, None, input, None if n is None else [n], dim, norm)


# torch's tracing of these freezes dynamic sizes, and leaves conjugations as flags.
for _name, _kind, _inverse in (
    ("fft", "c2c", False),
    ("ifft", "c2c", True),
    ("rfft", "r2c", False),
    ("irfft", "c2r", True),
    ("hfft", "c2r", False),
    ("ihfft", "r2c", True),
):
    for _suffix, _rule in (
        ("", functools.partial(_one_axis, _kind, _inverse)),
        ("2", functools.partial(_many_axes, _kind, _inverse, (-2, -1))),
        ("n", functools.partial(_many_axes, _kind, _inverse, None)),
    ):
        _operator = getattr(aten, f"fft_{_name}{_suffix}").default
        RULES.intercepts(f"torch.fft.{_name}{_suffix}", _operator)(_rule)


def _whole_window(window: Tensor | None, n_fft: int, win_length: int | None, x: Tensor) -> Tensor:
    if window is None:
        window = x.new_ones(win_length or n_fft, dtype=x.dtype.to_real())
    missing = n_fft - window.shape[0]
    return F.pad(window, (missing // 2, missing - missing // 2))


@RULES.intercepts("torch.stft", "Tensor.stft", aten.stft.center)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        return NotImplemented
    hop = hop_length or n_fft // 4
    x = F.pad(input[None], (n_fft // 2, n_fft // 2), pad_mode)[0] if center else input
    frames = take(x, -1, window_places(x, (x.shape[-1] - n_fft) // hop + 1, n_fft, hop))
    frames = frames * _whole_window(window, n_fft, win_length, x)
    kind = "c2c" if frames.is_complex() or onesided is False else "r2c"
    y = _along(frames, n_fft, kind, inverse=False, norm="ortho" if normalized else None).mT
    is_complex = frames.is_complex() if return_complex is None else return_complex
    return y if is_complex else torch.view_as_real(y)


@RULES.intercepts(aten.stft.default)
def _stft_in_a_program(x: Tensor, *settings: Any, **named: Any) -> Tensor:
    names = "n_fft hop_length win_length window normalized onesided return_complex align_to_window"
    return stft(x, center=False, **dict(zip(names.split(), settings, strict=False)), **named)


@RULES.intercepts("torch.istft", "Tensor.istft", aten.istft.default)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size = None,
    return_complex: bool = False,
) -> Tensor:
    hop, window = hop_length or n_fft // 4, _whole_window(window, n_fft, win_length, input)
    kind = "c2c" if return_complex else "c2r"
    frames = _along(input.mT, n_fft, kind, inverse=True, norm="ortho" if normalized else None)
    count, margin = input.shape[-1], n_fft // 2 if center else 0
    length = n_fft + hop * (count - 1) - 2 * margin if length is None else length
    total = overlap_add(frames * window, input.dim() - 2, length, hop, margin)
    envelope = overlap_add((window.abs() ** 2).expand(count, n_fft), 0, length, hop, margin)
    return total / torch.where(envelope == 0, 1, envelope)
