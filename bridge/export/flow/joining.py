"""One value for a variable that the two sides of a branch leave differently."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from bridge.export import holders
from bridge.export.flow.conditions import Condition, opposite
from bridge.export.flow.parts import Lost
from bridge.export.symbols import SYMBOLIC

NUMBERS = (bool, int, float, *SYMBOLIC)
_ADVICE = "give it one type and one number of axes on both sides, as with an empty tensor."


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, SYMBOLIC) and isinstance(second, SYMBOLIC):
        return bool(first.node.expr == second.node.expr)
    return holders.is_same(first, second)


def have_one_shape(first: Tensor, second: Tensor) -> bool:
    return first.dim() == second.dim() and not _differing_axes(first, second)


def _differing_axes(first: Tensor, second: Tensor) -> list[int]:
    pairs = enumerate(zip(first.shape, second.shape, strict=True))
    return [axis for axis, (one, other) in pairs if not statically_known_true(one == other)]


def as_tensor(number: Any) -> Tensor:
    is_truth = isinstance(number, bool | torch.SymBool)
    kind = torch.int64 if isinstance(number, int | torch.SymInt) else torch.float32
    return torch.scalar_tensor(number, dtype=torch.bool if is_truth else kind)


def as_number(tensor: Tensor) -> Any:
    """A float stays a tensor with no axes, which counts as a number in arithmetic."""
    return tensor if tensor.is_floating_point() else tensor.item()


class Join:
    def __init__(self, condition: Condition) -> None:
        self._condition = condition
        # Tensors whose lengths agree on each side keep one length.
        self._rows: dict[tuple[str, str], Tensor] = {}

    def __call__(self, name: object, first: Any, second: Any) -> Any:
        """`first` is the value where the condition holds."""
        if is_same(first, second) or second is holders.ABSENT:
            return first
        if first is holders.ABSENT:
            return second
        (ones, form), (others, other_form) = map(pytree.tree_flatten, (first, second))
        if form != other_form:
            return self._lost(name, first, second)
        if not form.is_leaf():
            leaves = [self(name, *pair) for pair in zip(ones, others, strict=True)]
            return pytree.tree_unflatten(leaves, form)
        if isinstance(first, NUMBERS) and isinstance(second, NUMBERS):
            return as_number(self.where(as_tensor(first), as_tensor(second)))
        found = self._tensor(first, second)
        return self._lost(name, first, second) if found is None else found

    def where(self, first: Any, second: Any) -> Tensor:
        device = next(value.device for value in (first, second) if isinstance(value, Tensor))
        return torch.where(self._condition.tensor.to(device), first, second)

    def _tensor(self, first: Any, second: Any) -> Tensor | None:
        if isinstance(first, NUMBERS) or isinstance(second, NUMBERS):
            is_known = all(isinstance(value, (Tensor, *NUMBERS)) for value in (first, second))
            return self.where(first, second) if is_known else None
        if not isinstance(first, Tensor) or not isinstance(second, Tensor):
            return None
        if first.dtype != second.dtype:
            return None
        if have_one_shape(first, second):
            return self.where(first, second)
        for own, other, holds in (
            (first, second, self._condition),
            (second, first, opposite(self._condition)),
        ):
            is_empty = any(statically_known_true(size == 0) for size in other.shape)
            if is_empty or holds.holds_unless_empty(other):
                # As in `if len(x) == 0: return x`, which only takes a short cut.
                if holds.holds_unless_empty(own):
                    return own
                if own.dim() and own.dim() != other.dim():
                    pair = own, own[:0]
                    return self._along(0, *(pair if own is first else pair[::-1]))
        axes = _differing_axes(first, second) if first.dim() == second.dim() else []
        return self._along(axes[0], first, second) if len(axes) == 1 else None

    def _along(self, axis: int, first: Tensor, second: Tensor) -> Tensor:
        key = str(first.shape[axis]), str(second.shape[axis])
        if key not in self._rows:
            holds = self._condition.tensor.to(first.device)
            mask = torch.cat([holds.expand(first.shape[axis]), ~holds.expand(second.shape[axis])])
            self._rows[key] = mask.nonzero().squeeze(1)
        return torch.cat([first, second], axis).index_select(axis, self._rows[key])

    def _lost(self, name: object, first: Any, second: Any) -> Lost:
        if known := [value for value in (first, second) if isinstance(value, Lost)]:
            return known[0]
        kinds = [
            f"{str(v.dtype).removeprefix('torch.')}{list(v.shape)}"
            if isinstance(v, Tensor)
            else f"a {type(v).__name__}"
            for v in (first, second)
        ]
        why = f"A branch on a count leaves {name} as {kinds[0]} or as {kinds[1]}."
        return Lost(why, _ADVICE)
