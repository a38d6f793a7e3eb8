"""Records both sides of a branch in one trace, and joins what they leave."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from bridge.export.code import is_model_code
from bridge.export.flow import parts
from bridge.export.flow.conditions import Condition, opposite, truth
from bridge.export.flow.joining import Join, is_same
from bridge.export.flow.region import Changes, Region
from bridge.export.flow.tracer import CURRENT, FAILED, Flow
from bridge.export.holders import ABSENT
from bridge.export.unseen import lines
from bridge.export.unseen.swallowed import is_models_own

# The variable that a `return` inside a branch assigns.
RESULT = "the result"


def passes(test: Callable[[], Any], raising_line: int) -> bool:
    """For `if not test: raise`. A test that tracing cannot decide is left to the engine."""
    if isinstance(own := truth(test), bool):
        return own
    flow, file = CURRENT.get(), sys._getframe(1).f_code.co_filename
    assert flow is not None
    raising = [lines.origin_at(file, raising_line)] if is_model_code(file) else []
    flow.check(own.tensor, lines.here(), *raising)
    return True


def choice(test: Callable[[], Any], first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if test() else second()`."""
    fork, variables = Fork(test, [RESULT]), dict[str, Any]()
    for holds, value in ((True, first), (False, second)):
        with fork.side(holds, variables) as is_run:
            variables = {RESULT: value()} if is_run else variables
        variables = variables | fork.after_side(variables)
    return variables[RESULT]


class Fork:
    """`after_side` returns the variables that the function must set."""

    def __init__(self, test: Callable[[], Any], names: Collection[str]) -> None:
        self._condition, self._names = truth(test), names
        self._region: Region | None = None
        self._has_raised = False
        # None for a side that raises.
        self._sides: list[Changes | None] = []

    @contextlib.contextmanager
    def side(self, holds: bool, variables: Mapping[str, Any]) -> Iterator[bool]:
        if isinstance(self._condition, bool):
            yield self._condition == holds
            return
        flow = self._flow
        own = self._condition if holds else opposite(self._condition)
        self._region, self._has_raised = Region(flow, variables, self._names), False
        flow.conditions.append(own.tensor)
        try:
            yield True
        except Exception as error:
            if not is_models_own(error):
                self._region.abandon()
                raise
            frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
            self._raising_at = lines.origin_at(frame.f_code.co_filename, line)
            self._has_raised, self._error = True, error
        finally:
            flow.conditions.pop()

    def after_side(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if self._region is None:
            return {}
        changes = self._region.end(variables)
        self._region.undo()
        self._sides.append(None if self._has_raised else changes)
        own = (place for place in changes.values if place.holder is None)
        result = {str(p.key): p.before for p in own if p.before is not ABSENT}
        if len(self._sides) == 2:
            self._join(result)
        return result

    @property
    def _flow(self) -> Flow:
        flow = CURRENT.get()
        assert flow is not None
        return flow

    def _join(self, variables: dict[str, Any]) -> None:
        condition, (first, second) = self._condition, self._sides
        assert isinstance(condition, Condition)
        if first is None or second is None:
            if (only := first or second) is None:
                raise self._error
            passed = condition if first else opposite(condition)
            self._apply(condition, only, only, variables)
            self._flow.check(passed.tensor, lines.here(), self._raising_at)
            return
        if _differ(first, second) and not condition.is_on_counts:
            bool(condition.asked)  # Raises as it would have with no rewriting.
        self._apply(condition, first, second, variables)
        for leaf in tree_leaves(variables.get(RESULT)):
            if isinstance(leaf, parts.Lost):
                leaf.refuse()

    def _apply(
        self, condition: Condition, first: Changes, second: Changes, variables: dict[str, Any]
    ) -> None:
        join = Join(condition)
        for key, (tensor, _) in (first.written | second.written).items():
            pair = (side.written.get(key, (None, tensor))[1] for side in (first, second))
            tensor.copy_(join.where(*pair))
        for place in first.values | second.values:
            pair = (side.values.get(place, place.before) for side in (first, second))
            place.put(join(place.key, *pair), variables)
        for key, (entries, _) in (first.appended | second.appended).items():
            ones, others = (side.appended.get(key, (None, []))[1] for side in (first, second))
            entries += [join("an entry", *pair) for pair in zip(ones, others, strict=False)]
            entries += [_optional(entry, condition.tensor) for entry in ones[len(others) :]]
            entries += [_optional(entry, ~condition.tensor) for entry in others[len(ones) :]]


def _optional(entry: Any, is_present: Tensor) -> parts.Part:
    if isinstance(entry, parts.Optional):
        return parts.Optional(entry.tensor, entry.is_present & is_present)
    if isinstance(entry, Tensor):
        return parts.Optional(entry, is_present)
    why = f"Only one side of a branch on a count appends this {type(entry).__name__}."
    return parts.Lost(why, "append on both sides, or append tensors and join them with torch.cat.")


def _differ(first: Changes, second: Changes) -> bool:
    """Not where a side only warns, or checks."""
    pairs = (
        [side.values.get(place, place.before) for side in (first, second)]
        for place in first.values | second.values
        if place.key != FAILED
    )
    has_effects = any(side.written or side.appended for side in (first, second))
    return has_effects or any(
        all(value is not ABSENT for value in pair) and not is_same(*pair) for pair in pairs
    )
