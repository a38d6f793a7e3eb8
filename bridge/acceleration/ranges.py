"""The ranges to build for: past what was seen, within the model's limits and a budget of work."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from bridge.acceleration.axes import BATCH, Size
from bridge.acceleration.trial import Axis, Trial
from bridge.shapes import Range

Ranges = dict[str, Range]

# Operations of the largest call, which the conversion checks on the CPU, by backend.
BUDGETS = {"tensorrt": 5e11, "onnxruntime": 5e10}
# Of one row. Past the first a length stops growing, and past the second every size stays as seen.
_LONG_ROW, _HEAVY_ROW = 2e11, 5e11
# Of a call, since the checks hold several copies of its outputs. One long row may take more.
_ELEMENTS, _ROW_ELEMENTS = 2**27, 2**28
_FEW_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 8, 32, 64
_LONGEST, _USUAL_LIMIT, _SHORT = 8192, 512, 64
# Enough to reach a table of positions, which comes first in a model.
_WORK_TO_FAIL = 1e9
_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_seq_length", "n_ctx")


def profiles_for(sizes: Sequence[Size], trial: Trial, budget: float) -> list[Ranges]:
    """One profile; or one for long rows and one for many, where both at once cost too much."""
    batch = next((size for size in sizes if size.name == BATCH), None)
    others = [size for size in sizes if size is not batch]
    rows = 1 if batch and trial.at(batch.at(1)).work else batch.example if batch else 1
    lean = batch.at(rows) if batch else {}

    def cost(point: Mapping[str, int]) -> tuple[float, float]:
        """The work and the elements of one row."""
        outcome = trial.at(lean | {a: point[size.name] for size in others for a in size.axes})
        return (outcome.work or math.inf) / rows, max(outcome.elements, 1) / rows

    is_heavy = _HEAVY_ROW < cost({size.name: size.example for size in others})[0] < math.inf
    long: Ranges = {
        size.name: (min(size.seen), size.usual, max(size.seen))
        if is_heavy
        else (_lowest(size, trial, lean), size.usual, _highest(size, others, trial, lean))
        for size in others
    }
    if batch is None:
        return [long]
    least, most_seen = min(rows, *batch.seen), max(batch.seen)
    if is_heavy:
        return [{BATCH: (min(batch.seen), batch.usual, most_seen), **long}]

    def with_batch(ranges: Ranges, at_least: int) -> Ranges:
        work, elements = cost({name: span[2] for name, span in ranges.items()})
        affordable = 2 ** int(math.log2(max(min(budget / work, _ELEMENTS / elements), 1)))
        high = max(min(affordable, max(_MOST_ROWS, 2 * most_seen)), at_least, least)
        return {BATCH: (least, min(max(batch.usual, least), high), high), **ranges}

    few = with_batch(long, 2)
    if few[BATCH][2] >= max(_ENOUGH_ROWS, most_seen):
        return [few]
    short = {size.name: (*long[size.name][:2], _usual_high(size, long)) for size in others}
    many = with_batch(short, max(most_seen, min(2 * most_seen, _FEW_ROWS)))
    if short == long:
        return [many]
    return [few] if many[BATCH][2] <= few[BATCH][2] else [few, many]


def _usual_high(size: Size, long: Ranges) -> int:
    high = max(size.seen) if size.is_spatial else max(2 * max(size.seen), _SHORT)
    return min(high, long[size.name][2])


def _lowest(size: Size, trial: Trial, lean: Mapping[Axis, int]) -> int:
    low = min(size.seen)
    if not size.is_spatial and trial.at({**lean, **size.at(1)}).work:
        return min(low, 1)
    for _ in range(2 if size.is_spatial else 4):
        if low < 2 or not trial.at({**lean, **size.at(low // 2)}).work:
            break
        low //= 2
    return low


def _highest(size: Size, sizes: Sequence[Size], trial: Trial, lean: Mapping[Axis, int]) -> int:
    def work(value: int) -> float | None:
        return trial.at({**lean, **size.at(value)}).work

    high = max(size.seen)
    if size.is_spatial:
        # The same for both sides, since the next picture may stand upright.
        sides = [max(other.seen) for other in sizes if other.is_spatial]
        even = max(2 * min(sides), max(sides) * 3 // 2)
        # Four times the pixels of a large picture would take minutes to check.
        is_large = (work(size.example) or 0) > _LONG_ROW / 4
        tried = (max(sides) * 5 // 4, max(sides)) if is_large else ()
        return next((value for value in (*tried, even, 2 * high) if work(value)), high)
    wanted = _limit(size, trial, lean) or max(4 * high, _USUAL_LIMIT)
    while high < wanted:
        longer = min(max(2 * high, _SHORT), wanted)
        if (needed := work(longer)) is None:
            # The model's limit lies between the two, and mostly at or just past the first.
            for guess in (high + 1, longer - 1, longer - 2):
                if high < guess < longer:
                    high, longer = (guess, longer) if work(guess) else (high, guess)
            while longer - high > 1:
                middle = (high + longer) // 2
                high, longer = (middle, longer) if work(middle) else (high, middle)
            return high
        high = longer
        if needed > _LONG_ROW or trial.at({**lean, **size.at(high)}).elements > _ROW_ELEMENTS:
            break
    return high


def _limit(size: Size, trial: Trial, lean: Mapping[Axis, int]) -> int | None:
    """A length to grow towards, where the configuration or a trial shows that there is a limit."""
    if not all(trial.call.tensors[name].is_floating_point() for name, _ in size.axes):
        configs: list[Any] = [vars(module).get("config") for module in trial.model.modules()]
        stated = (getattr(c, name, None) for c in filter(None, configs[:8]) for name in _LIMITS)
        limits = [limit for limit in stated if isinstance(limit, int) and limit >= max(size.seen)]
        if limits:
            return min(max(limits), _LONGEST)
    beyond = trial.at({**lean, **size.at(_LONGEST + 1)}, _WORK_TO_FAIL)
    has_limit = max(size.seen) < _LONGEST and not beyond.work and not beyond.was_stopped
    return _LONGEST if has_limit else None


def elsewhere(sizes: Sequence[Size], trial: Trial) -> dict[Axis, int]:
    """A point at which the model runs, where as many sizes as can differ from the example's."""
    point: dict[Axis, int] = {}
    for size in sizes:
        values = [n for n in (size.example // 2, 2 * size.example, *size.seen) if n > 1]
        points = (point | size.at(n) for n in values if n != size.example)
        point = next((each for each in points if trial.at(each).work), point)
    return point


def small(size: Size, trial: Trial) -> int:
    """A value at which the model runs, and costs little."""
    values = (_SHORT // 8, _SHORT, size.example // 4)
    return next(
        (n for n in values if 1 < n < size.example and trial.at(size.at(n)).work), size.example
    )
