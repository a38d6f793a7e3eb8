"""Padded tensors, and the steps on them that the rules share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.sizes import Size, sizes
from graph_fixes.target import Dim, Target


class Unbounded(Exception):
    """A node has no padded form. The message says why."""


class ScatteredError(Exception):
    """A rule needs the real entries of a `Merged` axis to come first. The walk then moves them."""


class Length:
    """One axis: its first `count` entries of `room` are real. Both are int64 vectors of one.

    `room` follows from the shapes of the inputs, so TensorRT can plan for it.
    """

    def __init__(self, count: gs.Tensor, room: gs.Tensor) -> None:
        self._count, self.room = count, room

    @property
    def count(self) -> gs.Tensor:
        return self._count

    @property
    def whole(self) -> Length:
        """As long, with the real entries first."""
        return self

    @property
    def parts(self) -> tuple[Length, ...]:
        return (self,)

    @property
    def is_padded(self) -> bool:
        return self._count is not self.room

    @property
    def dim(self) -> Dim:
        """The number or name of a length that is not padded."""
        known = None if self.is_padded else sizes(self.room)
        return known[0].dim if known else None

    def equals(self, other: Length) -> bool:
        return self is other or query.same_dim(self.dim, other.dim)


class Merged(Length):
    """Several axes read as one, as in `x.view(-1, width)`, with each one's padding left in place.

    Rules that treat its entries alike never ask for its count, and so no entry has to move.
    """

    def __init__(self, parts: Sequence[Length], whole: Length, room: gs.Tensor) -> None:
        super().__init__(whole.count, room)
        self._parts, self._whole = tuple(parts), whole

    @property
    def count(self) -> gs.Tensor:
        raise ScatteredError

    @property
    def whole(self) -> Length:
        return self._whole

    @property
    def parts(self) -> tuple[Length, ...]:
        return self._parts


def require_in_order(*lengths: Length) -> None:
    """For a rule to which an entry's position matters."""
    if any(isinstance(length, Merged) for length in lengths):
        raise ScatteredError


@dataclass(frozen=True)
class Padded:
    """The padding holds any values at all, NaN too. A rule that reads it fills it first."""

    tensor: gs.Tensor
    # The padded axes alone.
    axes: Mapping[int, Length] = field(default_factory=dict)
    # An axis whose padding is known to be zero, as after a softmax.
    zeroed: int | None = None

    @classmethod
    def of(cls, tensor: gs.Tensor, lengths: Mapping[int, Length] | Sequence[Length]) -> Padded:
        pairs = lengths.items() if isinstance(lengths, Mapping) else enumerate(lengths)
        return cls(tensor, {axis: length for axis, length in pairs if length.is_padded})

    @property
    def rank(self) -> int:
        if self.tensor.shape is None:
            raise Unbounded("the number of axes of its input is not known")
        return len(self.tensor.shape)


class Padder(Builder):
    """Writes the padded graph beside the original, which stays whole until the walk has ended."""

    # Whether `sort_nan` is still to run, so that NaN will sort after infinity.
    sorts_nan_last = True

    def __init__(self, model: Model, target: Target) -> None:
        super().__init__(model, None)
        self.target = target
        # By the name of the original tensor.
        self.values: dict[str, Padded] = {}
        # The names of original tensors whose values no shape tells.
        self.from_data = {tensor.name for tensor in model.graph.inputs}
        # Lengths that were read from a value, so that two readers of one value share them.
        self.read_lengths: dict[Hashable, Length] = {}
        self._masks: dict[Length, gs.Tensor] = {}

    def value(self, tensor: gs.Tensor) -> Padded:
        return self.values.get(tensor.name) or Padded(tensor)

    def plain(self, size: int | gs.Tensor) -> Length:
        vector = self.vector(size)
        return Length(vector, vector)

    def tightened(self, length: Length) -> Length:
        """The same count, in as little room as is known to hold it."""
        return length

    def computed_length(self, size: Size) -> Length | None:
        """Of a size that the graph computes from padded lengths, where that is known ahead."""
        return None

    def regrouped(self, own: Sequence[Length], wanted: Sequence[Length]) -> list[Length] | None:
        """The lengths after a reshape to `wanted` in which no entry moves, if there is one."""
        return None

    def declared_length(self, own: Length, dim: Dim) -> Length:
        """For an axis that the graph gives size `dim`. No padding, if a number or an input's."""
        holder = next((t for t in self.model.graph.inputs if dim and dim in (t.shape or ())), None)
        if isinstance(dim, int):
            return self.plain(dim)
        return own if holder is None else self.plain(self.size(holder, holder.shape.index(dim)))

    def describe(self, old: gs.Tensor, value: Padded) -> None:
        """Tells an original tensor what its padded form has shown of its shape."""

    def as_output(self, value: Padded, name: str) -> gs.Tensor:
        tensor = value.tensor
        for axis, length in value.axes.items():
            tensor = self.slice(tensor, axis, 0, length.count)
            self.model.rename(self.nodes[-1], query.TRIM)
        return tensor

    def length(self, value: Padded, axis: int) -> Length:
        axis %= value.rank
        return value.axes.get(axis) or self.plain(self.size(value.tensor, axis))

    def lengths(self, value: Padded) -> list[Length]:
        return [self.length(value, axis) for axis in range(value.rank)]

    def derived(self, formula: Callable[..., gs.Tensor], *lengths: Length) -> Length:
        """`formula` must not fall as its arguments rise."""
        room = formula(*(length.room for length in lengths))
        is_padded = any(length.is_padded for length in lengths)
        return Length(formula(*(length.count for length in lengths)) if is_padded else room, room)

    def real(self, value: Padded, axes: Sequence[int] | None = None) -> gs.Tensor | None:
        """A mask that is false in the padding of `axes`; None where they have none."""
        masks = [
            self.unsqueeze(self._is_real(length), *range(1, value.rank - axis))
            for axis, length in value.axes.items()
            if axes is None or axis in axes
        ]
        return functools.reduce(lambda a, b: self.op("And", a, b), masks) if masks else None

    def _is_real(self, length: Length) -> gs.Tensor:
        def joined(outer: gs.Tensor, inner: gs.Tensor) -> gs.Tensor:
            return self.reshape(self.op("And", self.unsqueeze(outer, 1), inner), -1)

        if length not in self._masks:
            masks = (self.op("Less", self.arange(part.room), part.count) for part in length.parts)
            self._masks[length] = functools.reduce(joined, masks)
        return self._masks[length]

    def filled(self, value: Padded, filler: float, axes: Sequence[int] | None = None) -> gs.Tensor:
        axes = [axis for axis in value.axes if axes is None or axis in axes]
        real = self.real(value, [axis for axis in axes if filler != 0 or axis != value.zeroed])
        if real is not None and value.tensor.dtype == np.bool_ and not filler:
            return self.op("And", real, value.tensor)
        return value.tensor if real is None else self.op("Where", real, value.tensor, filler)

    def take(self, value: Padded, axis: int, indices: gs.Tensor, length: Length) -> Padded:
        """Gather along `axis`, which then has `length`. An index outside takes the nearest."""
        own, tensor = self.length(value, axis), value.tensor
        if not own.is_padded and not (self.target.bounds(tensor.shape[axis]) or (0,))[0]:
            tensor = self.with_spare(tensor, axis)  # Nothing can be gathered from an empty axis.
        indices = self.clamp(indices, 0, self.op("Sub", own.count, 1))
        result = self.op("Gather", tensor, indices, axis=axis)
        return Padded.of(result, {**value.axes, axis: length})

    def fit(self, value: Padded, axis: int, length: Length) -> Padded:
        """The same entries in the room of `length`. A single entry is repeated."""
        if self.length(value, axis).equals(length):
            return value
        require_in_order(length)
        return self.take(value, axis, self.arange(length.room), length)

    def broadcast(self, first: Length, second: Length) -> Length:
        if first.equals(second) or second.dim == 1:
            return first
        if first.dim == 1 or isinstance(second.dim, int):
            return second
        if isinstance(first.dim, int):
            return first
        count = self.op("Where", self.op("Equal", first.count, 1), second.count, first.count)
        if not first.is_padded and not second.is_padded:
            return self.plain(count)
        return Length(count, self.op("Max", first.room, second.room))

    def join(
        self, values: Sequence[Padded], labels: Sequence[Sequence[Hashable]]
    ) -> tuple[list[Padded], dict[Any, Length]]:
        """Give the axes that share a label one length, where one of them is padded."""
        joined, found = list(values), {}
        pairs = zip(values, labels, strict=True)
        for label in dict.fromkeys(own[axis] for value, own in pairs for axis in value.axes):
            holders = [
                (index, axis)
                for index, value in enumerate(values)
                for axis in range(value.rank)
                if labels[index][axis] == label
                and (axis in value.axes or value.tensor.shape[axis] != 1)
            ]
            lengths = (self.length(values[index], axis) for index, axis in holders)
            found[label] = functools.reduce(self.broadcast, lengths)
            for index, axis in holders:
                joined[index] = self.fit(joined[index], axis, found[label])
        return joined, found

    def indices(self, value: Padded, size: gs.Tensor | None) -> gs.Tensor:
        """Safe to gather with. Negative ones count from `size`, where the source is padded."""
        indices = self.cast(self.filled(value, 0), np.int64)
        return indices if size is None else self.wrapped(indices, size)

    def again(self, node: gs.Node, *first: gs.Tensor) -> list[gs.Tensor]:
        """`node` with its first inputs replaced. The others must not be padded."""
        rest = node.inputs[len(first) :]
        if any(self.value(tensor).axes for tensor in rest):
            raise Unbounded("only its first input may have such a size")
        return self.copy(node, [*first, *rest])


# The padded outputs of an original node.
PaddedRule = Callable[[gs.Node, Padder], Padded | Sequence[Padded]]


def fixed_integers(tensor: gs.Tensor | None) -> list[int]:
    if (numbers := query.integers(tensor)) is None:
        raise Unbounded("its axes or steps are computed at run time")
    return numbers
