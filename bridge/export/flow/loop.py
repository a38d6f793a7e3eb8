"""Records a loop over a dynamic size in two steps: its first, and one that stands for the rest.

The first step shows what the body changes, and gives those values their lasting types and shapes.
The second runs between two markers, with a symbol for its number, and `fold` makes a Loop of it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from bridge.export.flow import fold, parts
from bridge.export.flow.conditions import node_of
from bridge.export.flow.joining import NUMBERS, as_number, as_tensor, have_one_shape, is_same
from bridge.export.flow.region import Changes, Place, Region, whole_of
from bridge.export.flow.steps import steps_of
from bridge.export.flow.tracer import CURRENT
from bridge.export.operators.rules import UnsupportedError

_STEADY = "keep its type and shape, or append to a list and stack that after the loop."


def comprehension(value: Callable[[Any], Any], iterable: Any) -> list[Any]:
    loop, entries = Loop(iterable, (), ()), list[Any]()
    for _ in loop:
        loop.before_step({"entries": entries, "closure": value})
        entries.append(value(loop.item))
    loop.end({})
    return entries


@dataclass
class _Carried:
    """One tensor or number that a step hands to the next."""

    name: object
    first: Any
    # As the loop has it at the start of a step, and as the body gets it.
    old: Tensor
    given: Any


class Loop:
    """`before_step` and `end` return the variables that the function must set.

    `names` are those that the body assigns; it reads none of `fresh` before it has.
    """

    def __init__(
        self, iterable: Iterable[Any], names: Collection[str], fresh: Collection[str]
    ) -> None:
        self._flow, self._names, self._fresh = CURRENT.get(), names, fresh
        self._iterable, self._steps = iterable, steps_of(iterable) if self._flow else None
        self._taken, self._is_whole = 0, False
        self.item: Any = None

    def __iter__(self) -> Iterator[None]:
        if self._steps is None:
            for self.item in self._iterable:  # noqa: B020
                yield None
        elif self._steps.count >= 1:
            yield from (None, None)
            self._is_whole = True

    def before_step(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if self._steps is None or self._flow is None:
            return {}
        self._taken += 1
        changed: dict[str, Any] = {}
        step = self._begin(self._region.end(variables), changed) if self._taken > 1 else 0
        self._region: Region = Region(self._flow, {**variables, **changed}, self._names)
        self.item = self._steps.at(step)
        return changed

    def end(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if self._taken < 2 or self._flow is None:
            if self._taken:
                self._region.abandon()
            return {}
        if not self._is_whole:
            raise UnsupportedError("The loop breaks off.", "run it to its end, and mask the rest.")
        self._flow.loops.pop()
        changed: dict[str, Any] = {}
        self._finish(self._region.end(variables), changed)
        return changed

    def _begin(self, first: Changes, variables: dict[str, Any]) -> Any:
        """Puts the loop's own tensors wherever the first step changed something."""
        assert self._steps is not None and self._flow is not None
        count, self._first = self._steps.count, first
        values = {p: v for p, v in first.values.items() if id(v) not in first.written}
        for key, (entries, _) in first.appended.items():
            values[Place(key, "the list's last entry")] = entries[-1]
        values |= {Place(key, "a tensor"): held for key, (_, held) in first.written.items()}
        self._forms = {place: pytree.tree_flatten(value) for place, value in values.items()}
        leaves = {
            (place, index): leaf
            for place, (own, _) in self._forms.items()
            for index, leaf in enumerate(own)
            if isinstance(leaf, (Tensor, *NUMBERS)) and not isinstance(leaf, bool)
        }
        starts = [leaf if isinstance(leaf, Tensor) else as_tensor(leaf) for leaf in leaves.values()]
        self._index, *olds = _marked(fold.BEGIN, [as_tensor(count), *starts])
        self._carried = {
            key: _Carried(key[0].key, leaf, old, old.clone())
            for (key, leaf), old in zip(leaves.items(), olds, strict=True)
        }
        for (place, _), each in self._carried.items():
            if place.holder is None and not place.owner and place.key in self._fresh:
                each.given = each.first
            elif not isinstance(each.first, Tensor):
                each.given = as_number(each.given)
        self._before = {key: list(entries) for key, (entries, _) in first.appended.items()}
        for place in self._forms:
            self._put(place, {key: each.given for key, each in self._carried.items()}, variables)
        # The Loop takes one step too many, so that it takes one at the least.
        step = torch.minimum(self._index + 1, as_tensor(count - 1)).item()
        torch._check(step >= 1)
        self._flow.loops.append((step, count))
        return step

    def _put(self, place: Place, leaves: Mapping[Any, Any], variables: dict[str, Any]) -> None:
        own, form = self._forms[place]
        value = pytree.tree_unflatten([leaves.get((place, i), v) for i, v in enumerate(own)], form)
        if place.holder is not None or not place.owner:
            place.put(value, variables)
        elif place.owner in self._first.written:
            self._first.written[place.owner][0].copy_(value)
        else:
            why = "A step of the loop reads the entries of earlier steps."
            self._first.appended[place.owner][0][:] = parts.Lost(why, "carry a sum instead."), value

    def _finish(self, later: Changes, variables: dict[str, Any]) -> None:
        assert self._steps is not None
        self._require_no_shared_writes(later)
        values = self._values_after(later)
        is_real = self._index + 1 < as_tensor(self._steps.count)
        news, finals = [], dict[Any, Any]()
        for key, each in self._carried.items():
            value = values[key]
            new = as_tensor(value) if isinstance(value, NUMBERS) else value
            if is_same(value, each.first) or (value is each.given and not self._is_written(each)):
                finals[key] = each.first
            if not _is_like(new, each.old):
                finals[key], new = self._unsteady(each), each.old
            news.append(torch.where(is_real.to(new.device), new, each.old))
        collected = [_step_rows(added) for _, added in later.appended.values()]
        _, *results = _marked(fold.END, [self._index, *news], collected, self._steps.count)
        for (key, each), result in zip(self._carried.items(), results, strict=False):
            if key not in finals:
                finals[key] = result if isinstance(each.first, Tensor) else as_number(result)
        for place in self._forms:
            self._put(place, finals, variables)
        self._extend_lists(later, results[len(news) :])

    def _extend_lists(self, later: Changes, collected: Sequence[Tensor]) -> None:
        for key, (entries, _) in self._first.appended.items():
            entries[:] = self._before[key]
        for (key, (entries, added)), rows in zip(later.appended.items(), collected, strict=True):
            earlier = self._first.appended.get(key, (None, []))[1]
            start = len(entries) - len(earlier or added)
            if len(earlier) == len(added) and _is_like(rows[0, 0], earlier[0]):
                rows = torch.cat([torch.stack(earlier)[None], rows])
            else:
                start += len(earlier)
            entries[start:] = [parts.Block(rows[:-1].flatten(0, 1))]

    def _require_no_shared_writes(self, later: Changes) -> None:
        """A Loop hands on copies, so a write through one name would not show under another."""
        kept = [e for c in (self._first, later) for _, added in c.appended.values() for e in added]
        written = {*self._first.written, *later.written}
        is_shared = any(id(whole_of(e)) in written for e in kept if isinstance(e, Tensor))
        read = [c for c in self._carried.values() if c.given is not c.first]
        for each in (c for c in read if isinstance(c.first, Tensor) and self._is_written(c)):
            others = [*kept, *(other.first for other in read if other is not each)]
            tensors = (other for other in others if isinstance(other, Tensor))
            is_shared |= any(whole_of(other) is whole_of(each.first) for other in tensors)
        if is_shared:
            raise UnsupportedError(
                "A step writes into a tensor that a list or another variable holds too.",
                "assign a new tensor, as in h = h + x.",
            )

    def _is_written(self, each: _Carried) -> bool:
        return isinstance(each.given, Tensor) and each.given._version > 0

    def _values_after(self, later: Changes) -> dict[Any, Any]:
        """By place and leaf. What a later step changes, the first must have changed too."""
        found = {key: each.given for key, each in self._carried.items()}
        given = {id(each.given) for each in self._carried.values()}
        values = dict(later.values)
        values |= {
            Place(key, "the list's last entry"): a[-1] for key, (_, a) in later.appended.items()
        }
        values |= {
            Place(key, "a tensor"): t for key, (_, t) in later.written.items() if key not in given
        }
        for place, value in values.items():
            leaves, form = pytree.tree_flatten(value)
            if place not in self._forms:
                is_new = place.holder is None and not place.owner and place.key in self._fresh
                if is_new or place.owner in later.appended or id(value) in self._first.written:
                    continue
                raise UnsupportedError(
                    f"Later steps of the loop change {place.key}, and the first does not.",
                    "give it a value before the loop, and change it in every step.",
                )
            firsts, own_form = self._forms[place]
            if form != own_form:
                raise UnsupportedError(f"{place.key} grows from step to step.", _STEADY)
            for index, (leaf, first) in enumerate(zip(leaves, firsts, strict=True)):
                if (place, index) in found:
                    found[place, index] = leaf
                elif not is_same(leaf, first):
                    lost = parts.Lost(f"{place.key} changes from step to step.", _STEADY)
                    firsts[index] = lost if place.key in self._fresh else lost.refuse()
        return found

    def _unsteady(self, each: _Carried) -> parts.Lost:
        lost = parts.Lost(f"{each.name} changes its type or shape from step to step.", _STEADY)
        is_read = each.given is not each.first and (
            not isinstance(each.given, Tensor) or node_of(each.given).users
        )
        return lost.refuse() if is_read else lost


def _is_like(value: Any, other: Any) -> bool:
    are_tensors = isinstance(value, Tensor) and isinstance(other, Tensor)
    return are_tensors and value.dtype == other.dtype and have_one_shape(value, other)


def _step_rows(added: Sequence[Any]) -> Tensor:
    if not all(_is_like(e, added[0]) and not has_free_unbacked_symbols(e.shape) for e in added):
        raise UnsupportedError(
            "The loop appends what is not a tensor of one shape at every step.",
            "append tensors of one shape, each kind to a list of its own.",
        )
    return torch.stack(list(added))


def _marked(
    marker: str, tensors: Sequence[Tensor], collected: Sequence[Tensor] = (), count: Any = 0
) -> list[Tensor]:
    operands = [*tensors, *collected]
    results = torch.onnx.ops.symbolic_multi_out(
        f"{fold.DOMAIN}::{marker}",
        operands,
        dtypes=[tensor.dtype for tensor in operands],
        shapes=[*(t.shape for t in tensors), *((count, *t.shape) for t in collected)],
        version=1,
    )
    return [result.to(like.device) for result, like in zip(results, operands, strict=True)]
