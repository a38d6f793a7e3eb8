"""All the sizes that the profiles hold, and questions about conditions on them."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bridge import shapes
from bridge.shapes import Profile, Sizes
from graph_fixes import formulas, spans
from graph_fixes.formulas import Tree, make

_DRAWS = 2048


def holds(condition: Tree, sizes: Sizes) -> bool:
    return bool(formulas.value_of(condition, sizes))


def conjuncts(condition: Tree) -> list[Tree]:
    is_conjunction = isinstance(condition, tuple) and condition[0] == "and"
    return list(condition[1:]) if is_conjunction else [condition]


def _tests(condition: Tree) -> list[Tree]:
    if isinstance(condition, tuple) and condition[0] in ("and", "or"):
        return list(dict.fromkeys(test for part in condition[1:] for test in _tests(part)))
    return [condition]


class Space:
    """Its questions raise `spans.TooManySizesError` where the answer would take too long."""

    def __init__(self, profiles: Sequence[Profile], ties: Mapping[str, str] | None = None) -> None:
        self.profiles = list(profiles)
        self.ties = dict(ties or {})
        self.ranges = shapes.overall_ranges(profiles)
        self._tied = {name: formulas.parse(dim) for name, dim in self.ties.items()}
        self._found: dict[Tree, bool] = {}

    def find(self, *conditions: Tree, near: Sizes | None = None) -> Sizes | None:
        """Sizes at which all conditions hold, close to `near` or else small."""
        condition = formulas.substituted(make("and", *conditions), self._tied)
        for profile in sorted(self.profiles, key=lambda profile: -profile.volume):
            if (sizes := spans.find(condition, profile.box, near)) is not None:
                return sizes | {name: shapes.evaluate(d, sizes) for name, d in self.ties.items()}
        return None

    def reaches(self, *conditions: Tree) -> bool:
        condition = make("and", *conditions)
        if condition not in self._found:
            self._found[condition] = self.find(condition) is not None
        return self._found[condition]

    def implies(self, given: Tree, condition: Tree) -> bool:
        return not self.reaches(given, make("not", condition))

    def outcomes(self, conditions: Sequence[Tree]) -> int:
        """In at least how many ways the conditions can turn out together."""
        random = np.random.default_rng(0)
        sizes = {
            n: random.integers(low, high + 1, _DRAWS) for n, (low, high) in self.ranges.items()
        }
        tests = (formulas.substituted(condition, self._tied) for condition in conditions)
        columns = [
            np.broadcast_to(formulas.value_of(test, sizes), _DRAWS).tolist() for test in tests
        ]
        return len(set(zip(*columns, strict=True)))

    def pruned(self, condition: Tree) -> Tree:
        """The same condition in few words: as ranges of sizes, as far as those say it."""
        if (sizes := self.find(condition)) is None:
            return False
        parts = []
        for name in formulas.names_in(condition):
            low, _, high = self._extent(condition, name, sizes[name])
            parts += [("eq", name, low)] if low == high else [("ge", name, low), ("le", name, high)]
        parts += [test for test in _tests(condition) if self.implies(condition, test)]
        if self.implies(make("and", *parts), condition):
            condition = make("and", *parts)
        kept = conjuncts(condition)
        for part in reversed(conjuncts(condition)):
            place = kept.index(part)
            rest = make("and", *kept[:place], *kept[place + 1 :])
            if self.implies(rest, part):
                del kept[place]
            elif isinstance(part, tuple) and part[0] == "or":
                kept[place] = make("or", *(way for way in part[1:] if self.reaches(rest, way)))
        return make("and", *kept)

    def narrowed(self, condition: Tree) -> list[Profile]:
        """Each profile cut down to where the condition holds, with its opt moved there."""
        profiles: list[Profile] = []
        for profile in self.profiles:
            part = Space([profile], self.ties)
            if (opt := part.find(condition, near=profile.opt)) is None:
                continue
            ranges = {name: part._extent(condition, name, opt[name]) for name in profile.ranges}
            ranges |= {name: Profile(ranges).range_of(dim) for name, dim in self.ties.items()}
            if Profile(ranges) not in profiles:
                profiles.append(Profile(ranges))
        return profiles

    def advice(self, condition: Tree, sizes: Sizes) -> str:
        return f"A profile within {self.around(condition, sizes)} avoids this."

    def around(self, condition: Tree, sizes: Sizes) -> Profile:
        """Ranges around `sizes`, throughout which the condition holds."""
        box = {name: (size, size) for name, size in sizes.items()}
        for name, (low, high) in self.ranges.items():
            others = {other: span for other, span in box.items() if other != name}
            inside = (make("and", ("ge", n, a), ("le", n, b)) for n, (a, b) in others.items())
            fails = make("and", make("not", condition), *inside)
            ends = []
            for way in (range(sizes[name], low - 1, -1), range(sizes[name], high + 1)):

                def is_broken(size: int, name: str = name, fails: Tree = fails) -> bool:
                    least, most = sorted((size, sizes[name]))
                    return self.reaches(fails, ("ge", name, least), ("le", name, most))

                ends.append(way[max(bisect.bisect(way, False, key=is_broken) - 1, 0)])
            box[name] = ends[0], ends[1]
        return Profile({name: (low, sizes[name], high) for name, (low, high) in box.items()})

    def _extent(self, condition: Tree, name: str, inside: int) -> shapes.Range:
        def first(sizes: range, comparison: str) -> int:
            def is_reached(size: int) -> bool:
                return self.reaches(condition, make(comparison, name, size))

            return sizes[0 if is_reached(sizes[0]) else bisect.bisect(sizes, False, key=is_reached)]

        low, high = self.ranges[name]
        return first(range(low, inside + 1), "le"), inside, first(range(high, inside - 1, -1), "ge")


def any_of(conditions: Iterable[Tree]) -> Tree:
    return make("or", *conditions)
