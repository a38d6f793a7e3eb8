"""Picks the few rooms that save the most time on the requests that a profile suggests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from bridge.builder.buckets.cost import Cost
from bridge.shapes import Range, Sizes

# A bucket takes seconds to compile and a tenth of one to load. It must save this share of the time.
_LEAST_GAIN = 0.003
# Microseconds over the quickest bucket that are worth no other.
_UNNOTICED = 15
# How often a request has a range's min, its opt, its max, any size, or one within a few times opt.
_SHARES = (0.15, 0.15, 0.05, 0.2, 0.45)
_REQUESTS = 4096
_MOST_CANDIDATES = 2048


def rooms_for(ranges: Mapping[str, Range], fixed: Sizes, cost: Cost, most: int) -> list[Sizes]:
    """For the sizes in `ranges`, with the others as `fixed`. The first holds every request."""
    random = np.random.default_rng(0)
    tops = [high for _, _, high in ranges.values()]
    if not ranges:
        return [{}]
    requests = np.stack([_requests(span, random) for span in ranges.values()], axis=1)
    rooms = _candidates([_round_numbers(span) for span in ranges.values()], random)

    def time(points: np.ndarray) -> np.ndarray:
        columns = {name: np.asarray(size) for name, size in fixed.items()}
        return cost.at(columns | dict(zip(ranges, points.T, strict=True)))

    def badness(points: np.ndarray) -> np.ndarray:
        """The root counts a gain halfway between its microseconds and its share of the time."""
        return np.sqrt(np.maximum(time(points), time(rooms).min() + _UNNOTICED))

    holds = (requests[None] <= rooms[:, None]).all(axis=2)
    offered = np.where(holds, badness(rooms)[:, None], np.inf).astype(np.float32)
    chosen, times = [tops], np.full(_REQUESTS, badness(np.array([tops]))[0], np.float32)
    # The profile names these: its opt, and that with the first size, mostly a batch, at its min.
    opt = [span[1] for span in ranges.values()]
    for named in (opt, [next(iter(ranges.values()))[0], *opt[1:]]):
        own = np.where((requests <= named).all(axis=1), badness(np.array([named]))[0], np.inf)
        if len(chosen) < most and (own.astype(np.float32) < times).any():
            chosen.append(named)
            times = np.minimum(times, own.astype(np.float32))
    while len(chosen) < most:
        gains = np.maximum(times - offered, 0).mean(axis=1)
        if 2 * gains.max() < _LEAST_GAIN * times.mean():
            break
        chosen.append(rooms[gains.argmax()].tolist())
        times = np.minimum(times, offered[gains.argmax()])
    return [dict(zip(ranges, room, strict=True)) for room in chosen]


def _requests(span: Range, random: np.random.Generator) -> np.ndarray:
    low, opt, high = span
    even = random.integers(low, high + 1, _REQUESTS)
    near = np.rint(opt * np.exp(random.normal(size=_REQUESTS))).astype(np.int64)
    near = np.where((low <= near) & (near <= high), near, even)
    return np.choose(random.choice(len(_SHARES), _REQUESTS, p=_SHARES), [*span, even, near])


def _round_numbers(span: Range) -> list[int]:
    """Powers of two and their halves; and from 32 on, where they stay aligned, their quarters."""
    low, opt, high = span
    powers = [2**bit for bit in range(high.bit_length())]
    steps = [power + power * quarter // 4 for power in powers for quarter in (0, 2)]
    steps += [power + power * quarter // 4 for power in powers[5:] for quarter in (1, 3)]
    return sorted({opt, high, *(step for step in steps if low <= step <= high)})


def _candidates(steps: Sequence[Sequence[int]], random: np.random.Generator) -> np.ndarray:
    if math.prod(map(len, steps)) <= _MOST_CANDIDATES:
        return np.array(list(itertools.product(*steps)))
    return np.stack([random.choice(own, _MOST_CANDIDATES) for own in steps], axis=1)
