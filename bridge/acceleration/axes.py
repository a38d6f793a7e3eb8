"""Which axes of a call may vary, which of them move together, and what they are called."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from bridge.acceleration.trial import Axis, Trial
from bridge.acceleration.watch import Form

BATCH = "batch"
SIZE_NAME = re.compile(r"(batch|seq|height|width|depth)(_\d+)?")


@dataclass(frozen=True)
class Size:
    name: str
    axes: tuple[Axis, ...]
    # Its value in the example, and how often each value was seen.
    example: int
    seen: collections.Counter[int]

    @property
    def is_spatial(self) -> bool:
        return self.name.startswith(("height", "width", "depth"))

    @property
    def usual(self) -> int:
        """The median."""
        values = sorted(self.seen.elements())
        return values[len(values) // 2]

    def at(self, value: int) -> dict[Axis, int]:
        return dict.fromkeys(self.axes, value)


def sizes_of(form: Form, trial: Trial) -> list[Size]:
    tensors = trial.call.tensors
    # Axes that were equally long in every call may be one size.
    alike: dict[tuple[int, ...], list[Axis]] = {}
    for name in (name for name in tensors if name in form.names):
        for axis in range(tensors[name].dim()):
            history = tuple(shapes[form.names.index(name)][axis] for shapes in form.shapes)
            alike.setdefault(history, []).append((name, axis))
    ranks = {name: tensor.dim() for name, tensor in tensors.items()}
    found = []
    for history, axes in alike.items():
        seen: collections.Counter[int] = collections.Counter()
        for value, count in zip(history, form.shapes.values(), strict=True):
            seen[value] += count
        example = tensors[axes[0][0]].shape[axes[0][1]]
        found += [
            Size("", own, example, seen) for own in _moving(axes, example, seen, ranks, trial)
        ]
    order = {name: index for index, name in enumerate(tensors)}
    found.sort(key=lambda size: (order[size.axes[0][0]], size.axes[0][1]))
    return _named(found, ranks)


def _moving(
    axes: list[Axis],
    example: int,
    seen: collections.Counter[int],
    ranks: dict[str, int],
    trial: Trial,
) -> Iterator[tuple[Axis, ...]]:
    """The groups of these axes that the model lets change, each without the others."""
    if set(seen) == {1}:
        # Past the first axis, a length of one is there to be broadcast.
        axes = [axis for axis in axes if axis[1] == 0]
    # Smaller first, which is cheaper and lies within every limit of the model's.
    values = [value for value in (example // 2, 2 * example) if value > 1]
    left = list(axes)
    for group in _groups(axes, ranks):
        if set(group) <= set(left) and any(trial.at(dict.fromkeys(group, n)).work for n in values):
            left = [axis for axis in left if axis not in group]
            yield group
    if left and len(seen) > 1:
        yield tuple(left)


def _groups(axes: Sequence[Axis], ranks: dict[str, int]) -> list[tuple[Axis, ...]]:
    """The likeliest first. Too large a group only narrows what the engine takes."""

    def by(place: Callable[[Axis], int]) -> list[tuple[Axis, ...]]:
        return [
            tuple(a for a in axes if place(a) == own) for own in dict.fromkeys(map(place, axes))
        ]

    from_front = by(lambda axis: axis[1])
    # A picture and its mask have their height and width at the end.
    from_end = by(lambda axis: axis[1] - ranks[axis[0]] if axis[1] else 0)
    has_picture = any(ranks[name] > 3 for name, _ in axes)
    placed = [*from_end, *from_front] if has_picture else [*from_front, *from_end]
    all_but_one = [tuple(a for a in axes if a not in group) for group in placed]
    groups = [*placed, *all_but_one, tuple(axes), *((axis,) for axis in axes)]
    return [group for group in dict.fromkeys(groups) if group]


def _named(sizes: Sequence[Size], ranks: dict[str, int]) -> list[Size]:
    counts: collections.Counter[str] = collections.Counter()
    found = []
    for size in sizes:
        tensor, axis = max(size.axes, key=lambda own: ranks[own[0]])
        is_picture = axis > 1 and ranks[tensor] > 3 and _varies_at_end(sizes, tensor, ranks)
        if all(own == 0 for _, own in size.axes):
            name = BATCH
        elif is_picture and all(ranks[own] > 2 for own, _ in size.axes):
            name = {1: "width", 2: "height"}.get(ranks[tensor] - axis, "depth")
        else:
            name = "seq"
        counts[name] += 1
        found.append(replace(size, name=name if counts[name] == 1 else f"{name}_{counts[name]}"))
    return found


def _varies_at_end(sizes: Sequence[Size], tensor: str, ranks: dict[str, int]) -> bool:
    """As a picture does, and the keys of attention do not."""
    return any((tensor, ranks[tensor] - 1) in size.axes for size in sizes)
