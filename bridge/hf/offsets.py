"""Lets a model count on from the cache's length, which it takes for a number and is a tensor.

    positions = torch.arange(past, past + count)        or        table[past : past + count]

Traced as written, the size of either would depend on that tensor's value.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SUMS = (Tensor.add, Tensor.__add__, Tensor.__radd__)


class CountingFrom(TorchFunctionMode):
    def __init__(self, start: Tensor) -> None:
        super().__init__()
        # Tensors that are `start` and a number: each with that number.
        self._offsets: list[tuple[Tensor, Any]] = [(start, 0)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.arange and len(args) == 2 and self._are_known(*args):
            return self._between(*args, **kwargs)
        is_slice = func is Tensor.__getitem__ and isinstance(args[1], slice) and not args[1].step
        if is_slice and self._are_known(args[1].start, args[1].stop):
            return args[0][self._between(args[1].start, args[1].stop, device=args[0].device)]
        result = func(*args, **kwargs)
        is_sum = func in _SUMS and not kwargs and isinstance(args[1], int | torch.SymInt)
        if is_sum and self._are_known(args[0]):
            self._offsets.append((result, self._offset(args[0]) + args[1]))
        return result

    def _offset(self, value: Any) -> Any:
        return next((offset for tensor, offset in self._offsets if tensor is value), None)

    def _are_known(self, *values: Any) -> bool:
        return all(self._offset(value) is not None for value in values)

    def _between(self, first: Tensor, end: Tensor, **kwargs: Any) -> Tensor:
        steps = torch.arange(self._offset(end) - self._offset(first), **kwargs)
        return steps + first.to(steps.device)
