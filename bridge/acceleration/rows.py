"""Shows that the rows of a batch are independent, so that a large batch may run in pieces."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from bridge.acceleration.axes import Size
from bridge.acceleration.trial import Axis, Meter, Trial, tensors_in
from bridge.runtime import arrays
from bridge.verify import metrics

# One of these divides no other length in the model, and so marks the axes that hold rows.
_PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_MOST_ROWS = 1024
_SHAPE_ALONE = ("new_", "empty_like", "full_like", "ones_like", "zeros_like")


def row_axes(
    batch: Size, others: Mapping[Axis, int], trial: Trial, budget: float
) -> tuple[int | None, ...] | None:
    """For each output, the axis of its rows, if it has one. None where rows may affect each other.

    Two things must hold: no output comes from an operator that merged or paired rows, and rows that
    all differ give the same results whole, in pieces, and among many.
    """
    single = _Lengths()
    trial.outputs(trial.tensors({**others, **batch.at(1)}), single)
    count = next((prime for prime in _PRIMES if all(n % prime for n in single.found if n)), None)
    if count is None:
        return None
    axes = [dict(batch.axes).get(name) for name in trial.call.tensors]
    tensors = list(map(_distinct, trial.tensors({**others, **batch.at(count)}), axes))

    def outputs(rows: Sequence[int], meter: Meter) -> list[torch.Tensor] | None:
        return trial.outputs(
            [take(t, axis, rows) for t, axis in zip(tensors, axes, strict=True)], meter
        )

    tracker = _Tracker(count)
    whole, first = outputs(range(count), tracker), outputs([0], Meter())
    if whole is None or first is None or any(output in tracker.mixed for output in whole):
        return None
    found = tuple(
        next((i for i, n in enumerate(part.shape) if (n, all_.shape[i]) == (1, count)), None)
        for part, all_ in zip(first, whole, strict=True)
    )
    many = min(int(budget / tracker.work * count), _MOST_ROWS) if tracker.work else _MOST_ROWS
    pieces = [[0], [2, 1], range(3, count)]
    pieces += [[row % count for row in range(many)]] if many > count else []
    tolerance = metrics.TOLERANCES[precision_of([*tensors, *whole, *trial.model.parameters()])]
    for rows in pieces:
        if (own := first if rows == [0] else outputs(rows, Meter())) is None:
            return None
        for part, all_, axis in zip(own, whole, found, strict=True):
            actual, wanted = map(arrays.to_numpy, (part, take(all_, axis, rows)))
            typical = metrics.typical_magnitude(arrays.to_numpy(all_))
            if metrics.difference(actual, wanted, tolerance, typical).problem:
                return None
    return found


def take(tensor: torch.Tensor, axis: int | None, rows: Sequence[int]) -> torch.Tensor:
    if axis is None:
        return tensor.clone()
    return tensor.index_select(axis, torch.tensor(rows, device=tensor.device))


def precision_of(tensors: Sequence[torch.Tensor]) -> str:
    """The coarsest among them."""
    types = {tensor.dtype for tensor in tensors}
    return "bf16" if torch.bfloat16 in types else "fp16" if torch.float16 in types else "fp32"


def _distinct(tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
    """Tiling leaves rows of ids equal, so each is turned by another amount. Masks stay whole."""
    if axis is None or tensor.is_floating_point() or tensor.dim() < 2 or axis == tensor.dim() - 1:
        return tensor
    return torch.stack([row.roll(i, -1) for i, row in enumerate(tensor.unbind(axis))], axis)


class _Lengths(Meter):
    """Gathers the length of every axis that an operator meets."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.found.update(n for tensor in tensors_in([args, kwargs, result]) for n in tensor.shape)
        return result


class _Tracker(Meter):
    """Follows what is computed from an operator whose result has more or fewer axes of rows."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.mixed: Any = WeakIdKeyDictionary()
        self._count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        inputs = tensors_in([args, kwargs])
        if func.overloadpacket.__name__.startswith(_SHAPE_ALONE):
            return result
        is_mixed = any(tensor in self.mixed for tensor in inputs)
        has_rows = any(self._row_axes(tensor) for tensor in inputs)
        for output in itertools.takewhile(torch.Tensor.numel, tensors_in(result)):
            if is_mixed or (has_rows and self._row_axes(output) != 1):
                self.mixed[output] = True
                if output._base is not None and func._schema.is_mutable:
                    self.mixed[output._base] = True
        return result

    def _row_axes(self, tensor: torch.Tensor) -> int:
        return sum(length % self._count == 0 for length in tensor.shape)
