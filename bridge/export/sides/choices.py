"""One formula for a size that each side computes in its own way."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from bridge.export.sides.space import Space, any_of, conjuncts, holds
from graph_fixes import formulas, spans
from graph_fixes.formulas import Tree, make


class Choices:
    def __init__(self, space: Space, regions: Sequence[Tree]) -> None:
        """The regions do not overlap. What a formula gives outside them all does not matter."""
        self._space, self._regions = space, regions
        small = {name: max(low, 1) for name, (low, _) in space.ranges.items()}
        self._smallest = [space.find(region, near=small) or small for region in regions]
        self._tests = list(dict.fromkeys(part for r in regions for part in conjuncts(r)))
        self._joined = functools.cache(self._join)
        # Whether anything has had to ask which side is taken.
        self.are_made = False
        self.is_among = functools.cache(self._is_among)

    def size(self, own: Mapping[int, Tree]) -> Tree:
        """On a side that has none, it is what the first side's comes to at its smallest sizes."""
        first = min(own)
        idle = formulas.value_of(own[first], self._smallest[first]).item()
        return self._joined(tuple(own.get(side, idle) for side in range(len(self._regions))))

    def always(self, condition: Tree) -> bool:
        return all(self._holds_on(side, condition) for side in range(len(self._regions)))

    def _holds_on(self, side: int, condition: Tree) -> bool:
        try:
            return holds(condition, self._smallest[side]) and self._space.implies(
                self._regions[side], condition
            )
        except spans.TooManySizesError:
            return False

    def _join(self, values: tuple[Tree, ...]) -> Tree:
        candidates = sorted(dict.fromkeys(values), key=lambda value: isinstance(value, int))
        if len(candidates) == 1:
            return values[0]
        sides = {
            candidate: {
                s for s, v in enumerate(values) if self._holds_on(s, make("eq", v, candidate))
            }
            for candidate in candidates
        }
        left, groups = set(range(len(values))), []
        while left:
            best = max(candidates, key=lambda candidate: len(sides[candidate] & left))
            groups.append((best, frozenset(sides[best] & left)))
            left -= sides[best]
        result = groups[0][0]
        for value, group in groups[1:]:
            result = make("if", self.is_among(group), value, result)
        return result

    def _is_among(self, sides: Collection[int]) -> Tree:
        """The condition that one of these sides is taken; if it can be, the model's own."""
        if len(sides) == len(self._regions):
            return True
        self.are_made = True
        for test in (*self._tests, *(make("not", test) for test in self._tests)):
            wanted = [test if s in sides else make("not", test) for s in range(len(self._regions))]
            if all(map(holds, wanted, self._smallest)) and all(
                self._holds_on(*pair) for pair in enumerate(wanted)
            ):
                return test
        others = [region for side, region in enumerate(self._regions) if side not in sides]
        if len(others) < len(sides):
            return make("not", any_of(others))
        return any_of(self._regions[side] for side in sorted(sides))
