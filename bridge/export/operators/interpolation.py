"""`F.interpolate` with PyTorch's own lengths and pixels at every size.

ONNX's Resize takes its factor in float32, and so gets some lengths wrong. And it finds the nearest
pixel by other arithmetic than PyTorch, which tips those that lie on an edge. Where either can
happen, the pixels are gathered at places that are computed in integers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.export.named_sizes import named
from bridge.export.operators.axes import Size, along, floating, per_axis, positions, upper_bound
from bridge.export.operators.rules import Rules, UnsupportedError, aten, prims

RULES = Rules()

# Places are counted in parts of a pixel, this many to the whole.
_UNIT_BITS = 38
_UNIT = 2**_UNIT_BITS
_LONGEST = 2**22
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
# Up to this height plus width of the result, PyTorch has a kernel of its own on the CPU.
_SMALL_IMAGE = 128


@RULES.intercepts("F.interpolate")
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Tracing would freeze the sizes that a factor is computed from."""
    rank = input.dim() - 2
    factors = [] if scale_factor is None or size is not None else per_axis(scale_factor, rank)
    if recompute_scale_factor and len(factors) == rank:
        plain = _lengths(input, factors)
        if any(map(operator.is_not, plain, lengths := list(map(named, plain)))):
            for length in lengths:
                torch._check(length > 0)
            settings: Any = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
            return torch.nn.functional.interpolate(input, lengths, **settings)
    for length in _lengths(input, factors) if len(factors) == rank else ():
        torch._check(length > 0)
    is_nearest = mode in ("nearest", "nearest-exact") and align_corners is None
    if (
        len(factors) != rank
        or not any(isinstance(factor, torch.SymFloat | torch.SymInt) for factor in factors)
        or not (is_nearest or _RANKS.get(mode) == rank)
        or recompute_scale_factor
        or antialias
    ):
        return NotImplemented
    lengths = _lengths(input, factors)
    if align_corners:
        return torch.nn.functional.interpolate(input, lengths, mode=mode, align_corners=True)
    return _gathered(input, lengths, factors, mode)


def _lengths(x: Tensor, factors: Sequence[Any]) -> list[Size]:
    return [
        length * int(factor) if _is_whole(factor) else torch.sym_int(length * factor)
        for length, factor in zip(x.shape[2:], factors, strict=True)
    ]


def _is_whole(factor: Any) -> bool:
    return isinstance(factor, int | float) and factor % 1 == 0


def _nearest(mode: str, x: Tensor, size: Sequence[Size] | None, factors: Any) -> Tensor:
    lengths = list(size or _lengths(x, factors))
    factors = factors or [None] * len(lengths)
    if mode == "nearest" and all(map(_only_repeats, x.shape[2:], lengths, factors)):
        return NotImplemented
    return _gathered(x, lengths, factors, mode)


def _only_repeats(old: Size, new: Size, factor: float | None) -> bool:
    """Whether each pixel is simply repeated, in PyTorch's float32 too."""
    times = factor or (upper_bound(new) // max(upper_bound(old), 1))
    if times % 1 or not times or not statically_known_true(new == old * int(times)):
        return False
    if math.log2(times) % 1 == 0:
        return True
    places = np.arange(min(upper_bound(new), _LONGEST))
    return np.array_equal(
        np.floor(places.astype(np.float32) * np.float32(1 / times)), places // times
    )


def _smooth(
    mode: str, x: Tensor, size: Sequence[Size] | None, align_corners: bool, factors: Any
) -> Tensor:
    if mode == "linear" and align_corners and size and isinstance(size[0], torch.SymInt):
        # torch's own decomposition divides by 0 where the result has one entry.
        return aten.upsample_linear1d.default(x, size, True)
    if size is not None or all(map(_is_whole, factors)):
        return NotImplemented
    lengths = _lengths(x, factors)
    pairs = zip(x.shape[2:], lengths, factors, strict=True)
    if align_corners or all(_is_exact_ratio(*axis) for axis in pairs):
        return getattr(aten, f"upsample_{mode}{len(lengths)}d").default(x, lengths, align_corners)
    if all(math.log2(factor) % 1 == 0 for factor in factors):
        return NotImplemented
    return _gathered(x, lengths, factors, mode)


def _is_exact_ratio(old: Size, new: Size, factor: float) -> bool:
    return _is_whole(factor) or (isinstance(old, int) and new == old * factor)


for _rank in (1, 2, 3):
    for _mode, _name in (
        ("nearest", "upsample_nearest"),
        ("nearest-exact", "_upsample_nearest_exact"),
    ):
        RULES.decomposes(getattr(aten, f"{_name}{_rank}d").vec)(functools.partial(_nearest, _mode))
for _mode, _rank in _RANKS.items():
    RULES.decomposes(getattr(aten, f"upsample_{_mode}{_rank}d").vec)(
        functools.partial(_smooth, _mode)
    )


def _gathered(x: Tensor, lengths: Sequence[Size], factors: Sequence[Any], mode: str) -> Tensor:
    for length in (*x.shape[2:], *lengths):
        torch._check(length > 0)
    is_nearest = mode.startswith("nearest")
    result = x if is_nearest else floating(x)
    for dim, (new, factor) in enumerate(zip(lengths, factors, strict=True), 2):
        old = x.shape[dim]
        if factor is None and statically_known_true(old == new):
            continue
        if isinstance(old, int) and old > _LONGEST:
            raise UnsupportedError(
                f"interpolate is exact for at most {_LONGEST} pixels on an axis.",
                "resize it in pieces.",
            )
        step = _step(x, dim, lengths, factor, mode)
        if is_nearest:
            places = _nearest_places(step, new, x, is_centred=mode != "nearest")
            result = result.index_select(dim, places.clamp(max=old - 1))
        else:
            result = _blended(result, dim, step, new, is_cubic=mode == "bicubic")
    return result.to(x.dtype)


def _number(value: Size, like: Tensor) -> Tensor:
    return torch.full((1,), value, dtype=torch.int64, device=like.device)


def _quotient(top: Tensor, bottom: Tensor | int) -> Tensor:
    """Of integers that are not negative, as one node."""
    return prims.div.default(top, bottom)


def _step(x: Tensor, dim: int, lengths: Sequence[Size], factor: Any, mode: str) -> Tensor:
    """From one pixel of the result to the next, in units."""
    old, new = _number(x.shape[dim], x), _number(lengths[dim - 2], x)
    by_lengths = _quotient(old * _UNIT, new)
    if factor is None:
        return by_lengths
    by_factor = _number(torch.sym_int(_UNIT / factor), x)
    # PyTorch's kernels disregard the factor where they can copy, each by a rule of its own.
    if not x.is_cpu:
        pairs = zip(x.shape[2:], lengths, strict=True)
        copies = _number(sum(abs(before - after) for before, after in pairs), x) == 0
        is_blind = mode.startswith("nearest") and len(lengths) != 2
        return by_factor if is_blind else torch.where(copies, by_lengths, by_factor)
    if mode.endswith("linear"):
        return torch.where(new == old, by_lengths, by_factor)
    if mode == "nearest" and len(lengths) == 2:
        copies = ((new == old) | (new == 2 * old)) & (_number(sum(lengths), x) <= _SMALL_IMAGE)
        return torch.where(copies, by_lengths, by_factor)
    return by_factor


def _power_of_two(values: Tensor) -> Tensor:
    """The largest that is at most each value, and 1 for 0."""
    powers = values.new_full((_UNIT_BITS,), 2) ** positions(_UNIT_BITS, values)
    return torch.where(powers <= values[:, None], powers, 1).amax(-1)


def _nearest_places(step: Tensor, count: Size, like: Tensor, *, is_centred: bool) -> Tensor:
    """floor(place * step), with the step and the product each rounded as float32 rounds."""
    spacing = _power_of_two(_quotient(step, 2**23))
    step = _quotient(step + _quotient(spacing, 2), spacing) * spacing
    doubled = (2 * positions(count, like) + int(is_centred)) * step
    below = _quotient(doubled, 2 * _UNIT)
    # Half the spacing of float32 just under the next whole number, which rounds up to that.
    slack = torch.where(below > 0, 2 * _power_of_two(below), 1) * (2 * _UNIT // 2**25)
    return _quotient(doubled + slack, 2 * _UNIT)


def _blended(x: Tensor, dim: int, step: Tensor, count: Size, *, is_cubic: bool) -> Tensor:
    # One pixel on, so that no place is negative.
    doubled = (2 * positions(count, x) + 1) * step + _UNIT
    doubled = doubled if is_cubic else doubled.clamp(min=2 * _UNIT)
    after = _quotient(doubled, 2 * _UNIT)
    fine = _quotient(doubled - after * (2 * _UNIT), 2 * _UNIT // 2**20)
    # In two parts, each of which half precision can hold.
    coarse = _quotient(fine, 2**10)
    part = (coarse.to(x.dtype) + (fine - coarse * 2**10).to(x.dtype) / 2**10) / 2**10
    weights = {-1: 1 - part, 0: part}
    if is_cubic:
        weights = {-2: _far(part + 1), -1: _near(part), 0: _near(1 - part), 1: _far(2 - part)}
    terms = [
        x.index_select(dim, (after + shift).clamp(min=0).clamp(max=x.shape[dim] - 1))
        * along(weight, dim, x.dim())
        for shift, weight in weights.items()
    ]
    return functools.reduce(torch.add, terms)


def _near(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.75, within one pixel."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    return -0.75 * (((distance - 5) * distance + 8) * distance - 4)
