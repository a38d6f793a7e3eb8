"""Notices indexed writes whose result PyTorch leaves undefined."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def watching_writes(
    example: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """Tiling an example repeats its indices. Which of two writes to one element lasts is chance."""
    pairs = zip(example, inputs, strict=True)
    indices = [pair for pair in pairs if pair[0].dtype in (torch.int32, torch.int64)]
    if any(not _repeats(own) and _repeats(made) for own, made in indices):
        return _RejectConflicts()
    return contextlib.nullcontext()


def _repeats(tensor: torch.Tensor) -> bool:
    return len(tensor.unique()) < tensor.numel()


class _RejectConflicts(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if written := _read_back(func, result, args):
            kept, given = written
            if ((kept != given) & ~given.isnan()).any():
                raise IndexError("an index is repeated in a write, so the result is undefined")
        return result


def _read_back(func: Any, result: Any, args: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """What the written elements now hold, and what they were given."""
    if func in (aten.index_put.default, aten.index_put_.default) and not any(args[3:]):
        _, indices, given = args[:3]
        kept = aten.index(result, indices)
    elif func in (aten.index_copy.default, aten.index_copy_.default):
        _, axis, index, given = args
        kept = result.index_select(axis, index)
    elif func in (aten.scatter.src, aten.scatter_.src):
        _, axis, index, given = args
        kept, given = result.gather(axis, index), given[tuple(map(slice, index.shape))]
    else:
        return None
    return kept, given.to(kept.device)
