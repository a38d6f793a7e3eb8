"""What a loop runs over, where the number of its steps is a dynamic size."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from bridge.export.flow import parts
from bridge.export.operators.rules import UnsupportedError

_FEW = 4


@dataclass(frozen=True)
class Steps:
    count: Any
    at: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(self.count))


def _is_dynamic(count: Any) -> bool:
    """Not one like `n // 64` with few values. Each of those is a side, which runs faster."""
    if not isinstance(count, torch.SymInt) or has_free_unbacked_symbols(count):
        return False
    bounds = count.node.shape_env.bound_sympy(count.node.expr)
    is_coarse = count.node.expr.is_number or count.node.expr.atoms(sympy.Function)
    return not is_coarse or bool(bounds.upper - bounds.lower >= _FEW)


def steps_of(value: Any) -> Steps | None:
    if parts.has_parts(value):
        value = parts.stacked(value)
    if isinstance(value, Tensor) and value.dim() and _is_dynamic(value.shape[0]):
        return Steps(value.shape[0], functools.partial(value.select, 0))
    return value if isinstance(value, Steps) else None


def call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A call of `range`, `reversed`, `enumerate`, `zip` or `list` that a loop runs over."""
    if function is builtins.range and any(isinstance(bound, torch.SymInt) for bound in args):
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
        count = (span + stride - 1) // stride
        return Steps(count, lambda t: start + t * step) if _is_dynamic(count) else range(*args)
    if function is builtins.reversed and not isinstance(args[0], Steps):
        return parts.flipped(args[0]) if parts.has_parts(args[0]) else function(*args)
    own = steps_of(args[0]) if args else None
    if own is None:
        return function(*args, **kwargs)
    if function is builtins.reversed:
        return Steps(own.count, lambda t: own.at(own.count - 1 - t))
    if function is builtins.enumerate:
        first = args[1] if len(args) > 1 else kwargs.get("start", 0)
        return Steps(own.count, lambda t: (first + t, own.at(t)))
    if function is builtins.zip and len(each := [*filter(None, map(steps_of, args))]) == len(args):
        count = functools.reduce(torch.sym_min, (steps.count for steps in each))
        return Steps(count, lambda t: tuple(steps.at(t) for steps in each))
    return own if function is builtins.list else function(*args, **kwargs)


def lazily(name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The single rows along a dynamic axis, as a tuple of no fixed length."""
    if name not in ("unbind", "split", "chunk") or not isinstance(x, Tensor):
        return NotImplemented
    size, *rest = (1, *args) if name == "unbind" else args or (None,)
    dim = rest[0] if rest else kwargs.get("dim", 0)
    if not isinstance(size, int | torch.SymInt) or not _is_dynamic(x.shape[dim]):
        return NotImplemented
    if not statically_known_true(size == (x.shape[dim] if name == "chunk" else 1)):
        return NotImplemented
    rows = x.movedim(dim, 0)
    return (parts.Block(rows if name == "unbind" else rows.unsqueeze(dim % x.dim() + 1)),)


def with_windows(x: Tensor, index: Any, loops: Sequence[tuple[Any, Any]]) -> Any:
    """`x[:, t : t + 2]` as a gather, since no shape in a loop may hang on its step."""
    entries = list(index) if isinstance(index, tuple) else [index]
    moving = [
        place
        for place, entry in enumerate(entries)
        if isinstance(entry, slice) and any(_rate(entry.stop, step) for step, _ in loops)
    ]
    if not moving:
        return index
    place, window = moving[0], entries[moving[0]]
    width = window.stop - (window.start or 0)
    is_alone = len(moving) == 1 and not any(isinstance(e, Tensor | list) for e in entries)
    if is_alone and window.step in (None, 1) and not has_free_unbacked_symbols(width):
        axis = axis_of(entries, place)
        starts = _ends(window.start, loops)
        if all(start >= 0 and start + width <= x.shape[axis] for start in starts):
            entries[place] = torch.arange(width, device=x.device) + window.start
            return tuple(entries)
    raise UnsupportedError(
        "This slice is not equally long at every step of the loop.",
        "pad the tensor so that it is, or keep it whole and mask it.",
    )


def with_rows_selected(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """For `x[:, t] = ...`, where torch would freeze a size and refuse a step."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for place in reversed(range(len(entries))):
        if isinstance(entry := entries[place], torch.SymInt):
            x = x.select(axis_of(entries, place), entry)
            del entries[place]
            index = tuple(entries)
    return x, index


def axis_of(entries: Sequence[Any], place: int) -> int:
    """The one that an entry of an index is for."""

    def width(entry: Any) -> int:
        if isinstance(entry, Tensor) and entry.dtype == torch.bool:
            return entry.dim()
        return int(entry is not None and not isinstance(entry, bool))

    if any(entry is ... for entry in entries[:place]):
        return -sum(map(width, entries[place:]))
    return sum(map(width, entries[:place]))


def _rate(number: Any, step: Any) -> int:
    if not isinstance(number, torch.SymInt) or step.node.expr not in number.node.expr.free_symbols:
        return 0
    rate = number.node.expr.coeff(step.node.expr)
    return int(rate) if rate.is_Integer and rate else 1


def _ends(number: Any, loops: Sequence[tuple[Any, Any]]) -> list[Any]:
    """At the second and the last step of each loop. The first step is recorded on its own."""
    ends = [number]
    for step, count in reversed(loops):
        second = torch.sym_min(1, count - 1)
        ends = [end + _rate(end, step) * (at - step) for end in ends for at in (second, count - 1)]
    return ends
