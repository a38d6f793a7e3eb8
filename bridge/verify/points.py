"""The sizes at which a model is checked."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence

from bridge import shapes
from bridge.errors import ProfileError
from bridge.export import Exported
from bridge.export.sides.space import Space, any_of
from bridge.shapes import Profile, Sizes
from graph_fixes import formulas
from graph_fixes.formulas import make

# A check holds its inputs, PyTorch's copy of them, and at least as much again in results.
_LEAST_COPIES = 3
# For each place on the longest axis.
_BYTES_TO_TILE = 16


def example_point(exported: Exported) -> Sizes:
    pairs = zip(exported.signature.inputs, exported.example, strict=True)
    return shapes.solve(
        [axis for spec, array in pairs for axis in zip(spec.shape, array.shape, strict=True)]
    )


def points(exported: Exported, listed: Sequence[Mapping[str, int]] = ()) -> list[Sizes]:
    """The example; each profile's opt, min, max and odd sizes between; a point on every side.

    A point at which the model is known to raise gives way to the nearest at which it runs.
    Sizes that are `listed` take the place of the profiles' own.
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
    for sizes in map(dict, listed):
        is_whole = sizes.keys() == example.keys() and all(type(n) is int for n in sizes.values())
        if not is_whole or shapes.tightest(exported.profiles, sizes) is None:
            raise ProfileError(
                f"check_sizes lists {sizes}, which no profile holds.",
                f"Give a number in its range for each of: {', '.join(example)}.",
            )
        add(sizes)
    for profile in () if listed else exported.profiles:
        for sizes in (*profile.points()[:3], _odd_point(profile)):
            add(Space([profile], signature.ties).find(runs, near=sizes))
    space = Space(exported.profiles, signature.ties)
    for side in exported.sides:
        if not any(map(side.holds, found)):
            add(space.find(formulas.parse(side.condition), near=exported.profiles[0].opt))
    for sizes in found:
        _require_memory(exported, sizes)
    return found


def _require_memory(exported: Exported, sizes: Sizes) -> None:
    """Refuses what would only end once the machine's memory is used up."""
    specs = zip(exported.signature.inputs, exported.example, strict=True)
    dims = [([shapes.evaluate(d, sizes) for d in spec.shape], array) for spec, array in specs]
    own = sum(math.prod(shape) * array.itemsize for shape, array in dims)
    needed = _LEAST_COPIES * own + _BYTES_TO_TILE * max(sizes.values(), default=0)
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ProfileError(
            f"Checking the model at {shapes.describe(sizes)} takes more than {needed >> 30} GiB, "
            f"and this machine has {memory >> 30}.",
            "Give the largest sizes that calls will really have, or Options(verify=False).",
        )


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
