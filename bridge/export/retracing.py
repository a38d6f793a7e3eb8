"""Traces again with more help, wherever a trace stopped or had to fix a size."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bridge.export import failures
from bridge.export.casts import Casts
from bridge.export.flow import Rewrites, Site
from bridge.export.tracing import Aids, Trace
from graph_fixes.origin import is_user_file

# A list that a rewritten function fills may have no fixed length.
_READERS_OF_LISTS = ("len", "sum")
# Fewer branches on sizes make few enough sides.
_MANY_BRANCHES = 3


class Retracer:
    """What it learns serves all traces of one model."""

    def __init__(self, aids: Aids) -> None:
        self._aids, self._casts, self._rewrites = aids, Casts(), Rewrites()
        self._loop_error: Exception | None = None

    def traced(self, trace: Callable[[Aids], Trace]) -> Trace:
        result = self._once(trace)
        while True:
            count, had_loops = len(self._casts.shadows), self._rewrites.rolls_loops
            if not self._learn(result):
                return result
            again = self._once(trace)
            while again.error is not None and self._learn_from_error(again.error):
                again = self._once(trace)
            if again.error is not None and result.error is None:
                if self._rewrites.rolls_loops and not had_loops:
                    self._loop_error = again.error
                    self._rewrites.drop_loops()
                    again = self._once(trace)
                if again.error is not None and self._rewrites.drop_selections():
                    again = self._once(trace)
                if again.error is not None:
                    del self._casts.shadows[count:]  # That code needs real numbers.
                    result.loop_error = self._loop_error
                    return result
            result = again

    def _once(self, trace: Callable[[Aids], Trace]) -> Trace:
        with self._casts.applied(), self._rewrites.applied():
            result = trace(replace(self._aids, rolls_loops=self._rewrites.rolls_loops))
        result.loop_error = self._loop_error
        return result

    def _learn(self, trace: Trace) -> bool:
        news = list(map(self._learn_from_count, trace.counting_sites))
        news += [self._learn_at(s, self._rewrites.add_selection) for s in self._selections(trace)]
        return (trace.error is not None and self._learn_from_error(trace.error)) or any(news)

    def _learn_from_count(self, stack: list[Site]) -> bool:
        if any(stack[-1].scope.get(name) is np for name in stack[-1].code.co_names):
            self._aids = replace(self._aids, follows_numpy=True)
        return self._learn_at(stack, self._rewrites.add_loop)

    def _selections(self, trace: Trace) -> list[list[Site]]:
        if len(trace.branching_sites) < _MANY_BRANCHES:
            return []
        return [site[0] for site in trace.branching_sites if self._rewrites.selects_at(*site)]

    def _learn_from_error(self, error: Exception) -> bool:
        stack = [Site.of(*frame) for frame in traceback.walk_tb(error.__traceback__)]
        while stack and not _may_rewrite(stack[-1].code.co_filename):
            stack.pop()
        if stack and failures.leaves_for_numpy(error):
            was_new = not self._aids.follows_numpy
            self._aids = replace(self._aids, follows_numpy=True)
            return self._learn_at(stack, lambda _: was_new)
        is_asking = bool(stack) and failures.needs_value(error)
        return is_asking and self._learn_at(stack, self._rewrites.add_test)

    def _learn_at(self, stack: list[Site], rewrite: Callable[[list[Site]], bool]) -> bool:
        count, last = len(self._casts.shadows), stack[-1]
        is_rewritten = rewrite(stack)
        self._casts.shadow([*last.code.co_names, *_READERS_OF_LISTS * is_rewritten], last.scope)
        return is_rewritten or len(self._casts.shadows) > count


def _may_rewrite(file: str) -> bool:
    """Of torch's own code, the distributions, which check their arguments' values."""
    return is_user_file(file) or "/torch/distributions/" in file
