"""Inferred ranges are a guess. Where a model does not convert all over them, they are narrowed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from bridge.acceleration.axes import BATCH, Size
from bridge.acceleration.overrides import overridden
from bridge.acceleration.ranges import Ranges
from bridge.errors import BridgeError, BundleError, ExportError, FixError, PrecisionError
from bridge.export.sides.explore import giving_up_after
from bridge.runtime import Engine

# For pictures that all had one size. SegFormer takes 10; Swin would take 32, and minutes, in vain.
_TRACES_OF_A_GUESS = 12
# A refused side below what was seen, and one above.
_MOST_CUTS = 2


def widest_engine(
    convert: Callable[[list[Size], list[Ranges]], Engine],
    sizes: Sequence[Size],
    profiles: Sequence[Ranges],
    given: set[str],
) -> Engine:
    """`given` names the sizes whose ranges are the user's, which stay."""
    needed = {size.name for size in sizes if len(size.seen) > 1} | given
    attempts, cuts = list(_narrower(sizes, profiles, needed, given)), 0
    while True:
        ranges = attempts.pop(0)
        own = [size for size in sizes if size.name in ranges[0]]
        pictures = {size.name for size in own if size.is_spatial}
        is_guess = bool(pictures) and pictures.isdisjoint(needed)
        try:
            with giving_up_after(_TRACES_OF_A_GUESS if is_guess else None):
                return convert(own, ranges)
        except BundleError:
            raise
        except BridgeError as error:
            if cuts < _MOST_CUTS and (cut := _off_the_side(error, own, ranges, given)):
                attempts, cuts = [cut, *attempts], cuts + 1
            elif not attempts or not _may_be_of_sizes(error, own):
                raise


def _narrower(
    sizes: Sequence[Size], profiles: Sequence[Ranges], needed: set[str], given: set[str]
) -> Iterator[list[Ranges]]:
    """All sizes; those that were seen to vary, and the batch; those alone, as far as seen."""
    seen = {s.name: (min(s.seen), s.usual, max(s.seen)) for s in sizes if s.name not in given}
    steps = [
        list(profiles),
        [{n: span for n, span in p.items() if n in needed or n == BATCH} for p in profiles],
        [{n: span for n, span in p.items() if n in needed or n != BATCH} for p in profiles],
        [{n: seen.get(n, span) for n, span in p.items() if n in needed} for p in profiles],
    ]
    steps = [overridden(step, [{}]) for step in steps]
    yield from (step for index, step in enumerate(steps) if step not in steps[:index])


def _off_the_side(
    error: BridgeError, sizes: Sequence[Size], profiles: list[Ranges], given: set[str]
) -> list[Ranges] | None:
    """The profiles without the side that was refused, if `run` never took it."""
    if not isinstance(error, ExportError) or not (other := error.other_sizes):
        return None
    cut = [dict(profile) for profile in profiles]
    for size in (size for size in sizes if size.name not in given and size.name in other):
        least, _, most = other[size.name]
        if min(size.seen) < least or max(size.seen) > most:
            return None
        for profile in cut:
            low, opt, high = (min(max(end, least), most) for end in profile[size.name])
            profile[size.name] = low, opt, high
    return None if cut == profiles else overridden(cut, [{}])


def _may_be_of_sizes(error: BridgeError, sizes: Sequence[Size]) -> bool:
    if isinstance(error, PrecisionError) or getattr(error, "stage", "") == "precision":
        return False
    words = set(re.findall(r"\w+", " ".join([error.cause, *(p.why for p in error.places)])))
    is_named = bool(words & {"sizes", "size", *(size.name for size in sizes)})
    return is_named or not isinstance(error, ExportError | FixError)
