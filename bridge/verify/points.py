"""The sizes at which a model is checked."""

from __future__ import annotations

import math
from collections.abc import Iterator

from bridge import shapes
from bridge.export import Exported
from bridge.export.sides.space import Space, any_of
from bridge.shapes import Profile, Sizes
from graph_fixes import formulas
from graph_fixes.formulas import make


def example_point(exported: Exported) -> Sizes:
    pairs = zip(exported.signature.inputs, exported.example, strict=True)
    return shapes.solve(
        [axis for spec, array in pairs for axis in zip(spec.shape, array.shape, strict=True)]
    )


def points(exported: Exported) -> list[Sizes]:
    """The example; each profile's opt, min, max and odd sizes between; a point on every side.

    A point at which the model is known to raise gives way to the nearest at which it runs.
    """
    signature = exported.signature
    runs = make("not", any_of(formulas.parse(r.condition) for r in signature.rejections))
    found: list[Sizes] = []

    def add(sizes: Sizes | None) -> None:
        if sizes is not None and sizes not in found:
            found.append(sizes)

    example = example_point(exported)
    if shapes.tightest(exported.profiles, example) is not None and formulas.value_of(runs, example):
        add(example)
    for profile in exported.profiles:
        for sizes in (*profile.points()[:3], _odd_point(profile)):
            add(Space([profile], signature.ties).find(runs, near=sizes))
    space = Space(exported.profiles, signature.ties)
    for side in exported.sides:
        if not any(map(side.holds, found)):
            add(space.find(formulas.parse(side.condition), near=exported.profiles[0].opt))
    return found


def _odd_point(profile: Profile) -> Sizes:
    """Between the other points, and a prime for each size whose range has one.

    The user's own numbers tend to be round, and so hide what goes wrong with a remainder.
    """
    sizes: Sizes = {}
    for name, between in profile.points()[3].items():
        low, _, high = profile.ranges[name]
        taken = profile.ranges[name]
        primes = (n for n in _outwards(between, low, high) if n not in taken and _is_odd_prime(n))
        sizes[name] = next(primes, between)
    return sizes


def _outwards(start: int, low: int, high: int) -> Iterator[int]:
    for step in range(high - low + 1):
        yield from (size for size in (start - step, start + step) if low <= size <= high)


def _is_odd_prime(number: int) -> bool:
    return number > 2 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
