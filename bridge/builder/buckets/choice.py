"""Which sizes are padded, and the ranges that each bucket serves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

import graph_fixes
from bridge import shapes
from bridge.builder.buckets.cost import Cost
from bridge.builder.buckets.steps import rooms_for
from bridge.builder.buckets.weights import own_bytes
from bridge.errors import ProfileError, summary
from bridge.options import Options
from bridge.report import Bucket
from bridge.runtime.bucket_files import Buckets
from bridge.shapes import Profile
from bridge.signature import Signature
from graph_fixes import Model, Target, query
from graph_fixes.padded.buckets import NotPaddedError, pad_to_bucket

Box = dict[str, tuple[int, int]]
Steps = Mapping[str, Sequence[int]]

# The most that are chosen, and that a user may list.
MOST_CHOSEN, MOST_LISTED = 32, 256
# A size that cannot be padded gets a bucket for each of its values, if it has no more than this.
_FEW_VALUES = 8
# Weights that every bucket holds itself may take this much in all, or as much as the model's.
_REPEATED_BYTES = 64 << 20


@dataclass(frozen=True)
class Choice:
    # The quickest first.
    boxes: list[Box] = field(default_factory=list)
    # By size name, for those that are not padded.
    exact: Mapping[str, Bucket] = field(default_factory=dict)

    def records(
        self, built: Buckets | None, profiles: Sequence[Profile], failure: str = ""
    ) -> list[Bucket]:
        """For the report."""
        if not self.boxes:
            return list(self.exact.values())
        records = []
        for name in varying(profiles):
            steps = sorted({plan.room[name] for plan in built.plans}) if built else []
            why = "" if steps else failure or "no bucket could be built"
            records.append(self.exact.get(name) or Bucket(name, steps, why))
        return records


def require_known_sizes(options: Options, profiles: Sequence[Profile]) -> None:
    listed = options.buckets if isinstance(options.buckets, Mapping) else {}
    if unknown := [name for name in listed if name not in profiles[0].ranges]:
        known = ", ".join(profiles[0].ranges) or "none"
        raise ProfileError(f"buckets names {unknown[0]!r}; the dynamic sizes are: {known}.")
    if (count := math.prod(len(steps) or 1 for steps in listed.values())) > MOST_LISTED:
        raise ProfileError(
            f"buckets lists {count} combinations of steps; the most is {MOST_LISTED}."
        )


def choose(
    model: Model,
    signature: Signature,
    profiles: Sequence[Profile],
    target: Target,
    options: Options,
) -> Choice:
    ranged = [profile for profile in profiles if profile.volume > 1 and all(profile.opt.values())]
    if options.buckets is False or not ranged:
        return Choice()
    listed = options.buckets if isinstance(options.buckets, Mapping) else {}
    if why := _why_none(model, target, listed):
        return Choice([], {name: replace(why, size=name) for name in varying(ranged)})
    cost, most = Cost(model), max(min(MOST_CHOSEN, affordable(model)) // len(ranged), 1)
    boxes, exact = [], dict[str, Bucket]()
    for profile in ranged:
        own = _exact_sizes(model, signature, profile, target, listed)
        boxes += _boxes(profile, signature, own, listed, cost, most)
        exact |= own
    boxes = list({tuple(box.items()): box for box in boxes}.values())
    boxes.sort(key=lambda box: _order(box, cost))
    return Choice(boxes, exact)


def affordable(model: Model) -> int:
    """How many buckets there may be, by the weights that they cannot share."""
    weights, held = own_bytes(model)
    return max(weights, _REPEATED_BYTES) // max(held, 1)


def varying(profiles: Sequence[Profile]) -> list[str]:
    found = (name for each in profiles for name, span in each.ranges.items() if span[0] < span[2])
    return list(dict.fromkeys(found))


def _order(box: Box, cost: Cost) -> tuple[float, int]:
    rooms = {name: np.asarray(high) for name, (_, high) in box.items()}
    return cost.at(rooms).item(), math.prod(high for _, high in box.values())


def _why_none(model: Model, target: Target, listed: Steps) -> Bucket | None:
    if node := next(filter(query.has_subgraphs, model.graph.nodes), None):
        return Bucket("", [], f"{node.op} has no padded form", model.origins.get(node.name))
    if not target.quirks.compiles_on_load and not listed:
        return Bucket("", [], f"{target.quirks.title} builds slowly, so list the steps to have any")
    return None


def _exact_sizes(
    model: Model, signature: Signature, profile: Profile, target: Target, listed: Steps
) -> dict[str, Bucket]:
    """Found by padding: all sizes together, and where that fails, one more at a time."""
    tied = {*signature.ties, *shapes.names_in(signature.ties.values())}
    exact = {name: Bucket(name, [], "it is tied to another size") for name in tied}
    exact |= {name: Bucket(name, [], "no step is listed") for name in listed if not listed[name]}

    def obstacle(padded: Sequence[str]) -> NotPaddedError | None:
        box = {
            name: (max(low, 1), high) if name in padded else (opt, opt)
            for name, (low, opt, high) in profile.ranges.items()
        }
        try:
            pad_to_bucket(graph_fixes.clone(model), replace(target, ranges=box))
        except NotPaddedError as error:
            return error
        except Exception as error:  # The engine is right without buckets, so this ends nothing.
            return NotPaddedError(f"padding failed with {summary(error)}")
        return None

    names = [name for name in varying([profile]) if name not in exact]
    if names and obstacle(names):
        padded: list[str] = []
        for name in names:
            if error := obstacle([*padded, name]):
                exact[name] = Bucket(name, [], error.why, error.origin)
            else:
                padded.append(name)
    return {name: exact[name] for name in varying([profile]) if name in exact}


def _boxes(
    profile: Profile,
    signature: Signature,
    exact: Mapping[str, Bucket],
    listed: Steps,
    cost: Cost,
    most: int,
) -> list[Box]:
    """Every combination of the given steps and exact values, with rooms chosen for the rest."""
    ranges = {name: (max(low, 1), opt, high) for name, (low, opt, high) in profile.ranges.items()}
    given: dict[str, list[tuple[int, int]]] = {}
    for name, (low, opt, high) in ranges.items():
        steps = [step for step in listed.get(name, ()) if low <= step <= high]
        count = math.prod(map(len, given.values()))
        is_few = high - low < _FEW_VALUES and count * (high - low + 1) <= most
        if name in signature.ties:
            continue
        if name in exact or low == high:
            given[name] = [(n, n) for n in (range(low, high + 1) if is_few else steps or [opt])]
        elif name in listed:
            given[name] = [(low, step) for step in sorted({*steps, high})]
    free = {name: span for name, span in ranges.items() if name not in {*given, *signature.ties}}
    fixed = {name: ranges[name][1] for name in ranges if name not in free}
    rooms = rooms_for(free, fixed, cost, max(most // math.prod(map(len, given.values())), 1))
    boxes = []
    for spans, room in itertools.product(itertools.product(*given.values()), rooms):
        box = dict(zip(given, spans, strict=True))
        box |= {name: (ranges[name][0], high) for name, high in room.items()}
        tied = signature.with_ties({name: high for name, (_, high) in box.items()})
        boxes.append({name: box.get(name) or (tied[name], tied[name]) for name in ranges})
    return boxes


def covers(boxes: Sequence[Mapping[str, tuple[int, int]]], profiles: Sequence[Profile]) -> bool:
    """Whether one bucket holds the whole of each range, as it does where every size is padded."""
    return all(
        any(
            all(box[n][0] <= max(r[0], 1) and box[n][1] >= r[2] for n, r in ranges) for box in boxes
        )
        for ranges in (profile.ranges.items() for profile in profiles if profile.volume > 1)
    )
