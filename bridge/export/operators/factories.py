"""Tensors made from a size alone. torch's tracing freezes that size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.export.operators.axes import Size, positions
from bridge.export.operators.rules import Rules, aten

RULES = Rules()


def _is_dynamic(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt | torch.SymFloat) for size in sizes)


def _may_be_fraction(number: Any) -> bool:
    return isinstance(number, torch.SymFloat) or (isinstance(number, float) and number % 1 != 0)


def _typed(x: Tensor, settings: dict[str, Any]) -> Tensor:
    return x.to(settings.get("dtype") or torch.get_default_dtype())


def _counting(count: Size, settings: dict[str, Any]) -> Tensor:
    return torch.arange(count, device=settings.get("device"))


def _whole_line(start: Any, end: Any, steps: Size) -> Tensor:
    """PyTorch computes integers in float64, which an engine lacks."""
    like = start if isinstance(start, Tensor) else end
    start, end = (x.long() if isinstance(x, Tensor) else torch.sym_int(x) for x in (start, end))
    gaps = torch.sym_max(steps - 1, 1)
    return (start * gaps + (end - start) * positions(steps, like)).div(gaps, rounding_mode="trunc")


@RULES.intercepts("torch.linspace", aten.linspace.default)
def linspace(start: Any, end: Any, steps: Size, **settings: Any) -> Tensor:
    has_tensors = isinstance(start, Tensor) or isinstance(end, Tensor)
    if has_tensors and settings.get("dtype") in (torch.int32, torch.int64):
        return _whole_line(start, end, steps).to(settings["dtype"])
    if not _is_dynamic(start, end, steps):
        return NotImplemented
    place = _counting(steps, settings)
    gaps = place.new_full((), steps - 1).clamp(min=1)
    return _typed(place * (end - start) / gaps + start, settings)


@RULES.decomposes(aten.arange.start, aten.arange.start_step)
def arange(start: Any, end: Any, step: Any = 1, **settings: Any) -> Tensor:
    """ONNX finds the length from rounded float32 bounds, and so at some sizes one more or less."""
    dtype = settings.get("dtype") or torch.get_default_dtype()
    if not any(map(_may_be_fraction, (start, end, step))) or not dtype.is_floating_point:
        return NotImplemented
    return _typed(_counting(math.ceil((end - start) / step), settings) * step + start, settings)


@RULES.decomposes(aten.arange.default)
def arange_from_zero(end: Any, **settings: Any) -> Tensor:
    return arange(0, end, **settings)


@RULES.intercepts("torch.eye", aten.eye.default, aten.eye.m)
def eye(n: Size, m: Size = None, **settings: Any) -> Tensor:
    m = n if m is None else m
    if not _is_dynamic(n, m):
        return NotImplemented
    return _typed(_counting(n, settings)[:, None] == _counting(m, settings), settings)


def _cosine_window(
    weights: Sequence[float],
    window_length: Size,
    periodic: bool = True,
    *shape: float,
    **settings: Any,
) -> Tensor:
    if not _is_dynamic(window_length) or shape or settings.keys() & {"alpha", "beta"}:
        return NotImplemented
    place = _counting(window_length, settings)
    length = place.new_full((), window_length)
    angle = 2 * math.pi * place / (length if periodic else length - 1)
    window = sum(weight * (k * angle).cos() for k, weight in enumerate(weights))
    return _typed(torch.where(length == 1, 1, window), settings)


for _function, _weights in (
    ("torch.hann_window", (0.5, -0.5)),
    ("torch.hamming_window", (0.54, -0.46)),
    ("torch.blackman_window", (0.42, -0.5, 0.08)),
):
    RULES.intercepts(_function)(functools.partial(_cosine_window, _weights))


@RULES.intercepts("torch.fft.fftfreq", aten.fft_fftfreq.default)
def fftfreq(n: Size, d: float = 1.0, **settings: Any) -> Tensor:
    place = _counting(n, settings)
    return _typed(torch.where(2 * place < n, place, place - n) / n / d, settings)


@RULES.intercepts("torch.fft.rfftfreq", aten.fft_rfftfreq.default)
def rfftfreq(n: Size, d: float = 1.0, **settings: Any) -> Tensor:
    return _typed(_counting(n // 2 + 1, settings) / n / d, settings)
