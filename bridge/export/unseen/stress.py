"""Whether two ways to run the model, whose formulas differ, also differ in their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bridge.export.unseen.rehearsal import Result, Tensors

Run = Callable[[Tensors], Result | None]

_SCALES = (-1.0, 8.0, 100.0, -1e4, 1e8, 1e-4, 0.0)
_WHOLE_SCALES = (-1, 1000, 2**20 + 1)
# Two spellings of one formula may differ by this many times what a nudge of the inputs does.
_NUDGES = 30


def stressed(inputs: Tensors) -> Iterator[Tensors]:
    """The inputs; then larger, smaller and odd floats; then other whole numbers."""

    def each(change: Callable[[torch.Tensor], torch.Tensor], *, floats: bool) -> Iterator[Tensors]:
        chosen = [t.numel() > 0 and _is_inexact(t) == floats for t in inputs]
        if any(chosen):
            yield [change(t).to(t.dtype) if c else t for t, c in zip(inputs, chosen, strict=True)]

    yield inputs
    for scale in _SCALES:
        yield from each(lambda t, by=scale: (t + _noise(t)) * by, floats=True)  # type: ignore[misc]
    for odd in (math.nan, math.inf, -math.inf):
        yield from each(lambda t, by=odd: _with_first(t, by), floats=True)  # type: ignore[misc]
    yield from each(lambda t: t.max().expand(t.shape).clone(), floats=False)
    yield from each(lambda t: t.flatten().roll(1).view(t.shape), floats=False)
    for whole in _WHOLE_SCALES:
        yield from each(lambda t, by=whole: t.long() * by, floats=False)  # type: ignore[misc]


def other_values(inputs: Tensors) -> list[torch.Tensor]:
    """Other than the example's, and as likely to be valid."""
    return [t * 0.75 if _is_inexact(t) else t.flip(0) if t.dim() > 1 else t for t in inputs]


def ever_differ(first: Run, second: Run, inputs: Tensors) -> bool:
    return any(differ(first, second, values) for values in stressed(inputs))


def differ(first: Run, second: Run, inputs: Tensors) -> bool:
    """Inputs that either rejects show nothing."""
    one = first(inputs)
    other = one and second(inputs)
    if one is None or other is None or are_close(one, other):
        return False
    nudged = [
        t * (1 + 4 * torch.finfo(t.dtype).eps * _noise(t)) if _is_inexact(t) else t for t in inputs
    ]
    return not are_close(one, other, first(nudged))


def are_close(one: Result, other: Result, nudged: Result | None = None) -> bool:
    return one.values.keys() == other.values.keys() and all(
        _is_close(value, other.values[place], nudged.values.get(place) if nudged else None)
        for place, value in one.values.items()
    )


def _is_close(one: Any, other: Any, nudged: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return isinstance(one, torch.Tensor) == isinstance(other, torch.Tensor) and one == other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    has_nudged = isinstance(nudged, torch.Tensor) and nudged.shape == one.shape
    if not _is_inexact(one):
        return torch.equal(one, other) or (has_nudged and not torch.equal(one, nudged))
    # How far NaN spreads is left open.
    if one.isfinite().all() != other.isfinite().all():
        return False
    if (one.isinf() & (one == -other)).any():
        return False
    finite = one.isfinite() & other.isfinite()
    if not finite.any():
        return True
    share = max(1e-3, 16 * torch.finfo(one.dtype).eps)
    sizes = one[finite].abs().float()
    allowed = share * sizes.clamp(min=sizes.median()) + 1e-5
    if has_nudged:
        moves = (nudged - one)[finite].abs().float().nan_to_num(0, 0)
        allowed += _NUDGES * moves.max() if one.element_size() > 2 else moves.max()
    return bool(((one - other)[finite].abs() <= allowed).all())


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _noise(like: torch.Tensor) -> torch.Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def _with_first(tensor: torch.Tensor, value: float) -> torch.Tensor:
    changed = tensor.flatten().clone()
    changed[0] = value
    return changed.view(tensor.shape)
