"""The sizes at which a model is checked."""

from __future__ import annotations

from collections.abc import Iterator

from bridge import shapes
from bridge.export import Exported
from bridge.export.exported import Assumption
from bridge.shapes import Profile, Sizes

_MOST_WITNESSES = 8
_NEIGHBOURS = 16


def example_point(exported: Exported) -> Sizes:
    pairs = zip(exported.signature.inputs, exported.example, strict=True)
    return shapes.solve(
        [axis for spec, array in pairs for axis in zip(spec.shape, array.shape, strict=True)]
    )


def points(exported: Exported) -> list[Sizes]:
    """The example; each profile's opt, min, max and a point between; every branch's far side."""
    found: list[Sizes] = []

    def add(sizes: Sizes) -> None:
        sizes = exported.signature.with_ties(sizes)
        if sizes not in found and shapes.tightest(exported.profiles, sizes) is not None:
            found.append(sizes)

    add(example_point(exported))
    for profile in exported.profiles:
        for sizes in profile.points():
            add(sizes)
    regular = len(found)
    for assumption in exported.assumptions:
        if len(found) < regular + _MOST_WITNESSES and all(map(assumption.holds, found)):
            candidates = (
                sizes for profile in exported.profiles for sizes in _around(profile, assumption)
            )
            if witness := next(
                (sizes for sizes in candidates if not assumption.holds(sizes)), None
            ):
                add(witness)
    return found


def _around(profile: Profile, assumption: Assumption) -> Iterator[Sizes]:
    """Points that differ from opt in one size, where the assumption is most likely to fail."""
    for name, edges in assumption.edges.items():
        low, opt, high = profile.ranges[name]
        near = range(opt - _NEIGHBOURS, opt + _NEIGHBOURS)
        for value in dict.fromkeys([*edges, *profile.opt.values(), low, high, *near]):
            if low <= value <= high:
                yield {**profile.opt, name: value}
