"""Reads `profiles`, and refuses those that are incomplete or cannot hold together."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from bridge import shapes
from bridge.errors import Place, ProfileError
from bridge.export.dynamic import Axes
from bridge.shapes import Profile, Range, Sizes

# The engine reserves memory for each range's max, and is checked there.
LONGEST_DYNAMIC = 2**30


def example_sizes(axes: Axes, actual: Sequence[Sequence[int]]) -> Sizes:
    """The sizes of the example, which must agree with the names that were declared."""
    sizes = axes.solve(actual)
    if missing := [name for name in shapes.names_in(axes.all_dims()) if name not in sizes]:
        raise ProfileError(
            f"The inputs' shapes do not tell {' from '.join(missing)}.",
            "Each size must stand alone on some axis, or in a sum with sizes that do.",
        )
    for (tensor, dims), shape in zip(axes.dims.items(), actual, strict=True):
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            if (wanted := shapes.evaluate(dim, sizes)) != size:
                why = (
                    f"{dim} is {wanted} elsewhere in it"
                    if isinstance(dim, str)
                    else f"the model takes {dim}"
                )
                raise ProfileError(
                    f"Axis {axis} of {tensor} is {size} in the example, but {why}.",
                    "Axes that share a name must be equally long. "
                    "Give the others names of their own.",
                )
    return sizes


def read_profiles(given: Any, axes: Axes, example: Sizes | None) -> list[Profile]:
    if given is None or isinstance(given, Mapping):
        given = [given or {}]
    if not isinstance(given, list | tuple) or not all(
        isinstance(entry, Mapping) for entry in given
    ):
        raise ProfileError(
            'profiles must be a dict such as {"batch": (1, 8, 32)}, or a list of them.'
        )
    profiles: list[Profile] = []
    entries: Sequence[Mapping[Any, Any]] = given or [{}]
    for index, entry in enumerate(entries):
        title = f"Profile {index}" if len(given) > 1 else "The profile"
        profile = read_profile(entry, axes, example, title)
        _require_buildable(profile, axes, title)
        if profile not in profiles:
            profiles.append(profile)
    return profiles


def require_equal(
    profile: Profile, dim: str, span: Range, why: str, place: Place | None = None
) -> None:
    """Refuse a profile that gives `dim` one range while its parts give it another."""
    if (implied := profile.range_of(dim)) != span:
        raise ProfileError(
            f"The profile contradicts itself: {why}, so its range is {implied}, not {span}.",
            "Write that expression in dynamic_shapes, and give ranges for its parts alone.",
            [place] if place else [],
        )


def read_profile(
    entry: Mapping[Any, Any], axes: Axes, example: Sizes | None, title: str = "The profile"
) -> Profile:
    names = shapes.names_in(axes.all_dims())
    spans = {
        shapes.canonical(str(getattr(key, "__name__", key))): _span(key, value, title)
        for key, value in entry.items()
    }
    if unknown := [name for name in shapes.names_in(spans) if name not in names]:
        known = f"the dynamic sizes are {', '.join(names)}" if names else "no size is dynamic"
        raise ProfileError(
            f"{title} names {', '.join(unknown)}, but {known}.",
            "Sizes get their names in dynamic_shapes.",
        )
    ranges = {name: _bounded(name, spans.get(name), axes, example, title) for name in names}
    profile = Profile(ranges)
    for total in spans.keys() - ranges.keys():
        require_equal(profile, total, spans[total], f"{total} follows from its parts")
    for dim in axes.all_dims():
        low, _, high = profile.range_of(dim)
        if low < 0 or high > shapes.LARGEST_SIZE:
            raise _out_of_range(title, dim, low, high)
    return profile


def _out_of_range(title: str, dim: shapes.Dim, low: int, high: int) -> ProfileError:
    return ProfileError(
        f"{title} makes {dim} run from {low} to {high}; a size lies in 0 to {LONGEST_DYNAMIC}.",
        "Give the largest size that calls will really have.",
    )


def _require_buildable(profile: Profile, axes: Axes, title: str) -> None:
    for dim in axes.all_dims():
        low, _, high = profile.range_of(dim)
        if low < high > LONGEST_DYNAMIC:
            raise _out_of_range(title, dim, low, high)
    for tensor, dims in axes.dims.items():
        most = [profile.range_of(dim)[2] for dim in dims]
        if math.prod(most) > shapes.LARGEST_SIZE:
            raise ProfileError(
                f"{title} lets {tensor} grow to {most}, "
                f"but a tensor holds at most {shapes.LARGEST_SIZE} elements.",
                "Lower the max of its sizes, or give several profiles, each long in one size.",
            )


def _span(name: Any, value: Any, title: str) -> Range:
    span = list(value) if isinstance(value, tuple | list) else [value] * 3
    if len(span) != 3 or not all(
        isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in span
    ):
        raise ProfileError(
            f"{title} gives {value!r} for {name}.",
            "Write (min, opt, max), or one integer to pin the size.",
        )
    low, opt, high = map(int, span)
    if not 0 <= low <= opt <= high:
        raise ProfileError(
            f"{title} gives {value!r} for {name}, which is out of order.",
            "It must be 0 <= min <= opt <= max.",
        )
    return low, opt, high


def _bounded(name: str, span: Range | None, axes: Axes, example: Sizes | None, title: str) -> Range:
    low, high = axes.bounds.get(name, (None, None))
    if span is None and high is None:
        opt = example[name] if example else 8
        raise ProfileError(
            f"{title} gives no range for the dynamic size {name}.",
            f'Add (min, opt, max), as in profiles={{"{name}": (1, {opt}, {4 * opt})}}, '
            "or bound its Dim or mark.",
        )
    if span is None:
        assert high is not None
        low = min(low or 1, high)
        return low, min(max(example[name] if example else low, low), high), high
    if span[0] < (low or 0) or (high is not None and span[2] > high):
        raise ProfileError(
            f"{title} gives {span} for {name}, "
            f"which contradicts the bounds it was declared with: min {low}, max {high}.",
            "Widen the bounds, or narrow the profile.",
        )
    return span
