"""An engine in a method's place: it takes the method's arguments, and answers in its classes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bridge import bundle, nesting, shapes
from bridge.acceleration.axes import BATCH
from bridge.acceleration.numbers import Number
from bridge.acceleration.rehearsal import Rehearsal
from bridge.acceleration.rows import take
from bridge.errors import CallError, RunError
from bridge.options import Tolerance
from bridge.runtime import Engine
from bridge.verify.metrics import TOLERANCES


class OutOfRange(CallError):
    """The call has the engine's form, at sizes that it was not built for."""


@dataclass(frozen=True)
class Fit:
    """What trials have shown of how an engine fits its method's calls."""

    numbers: tuple[Number, ...] = ()
    # For each output, the axis of its rows. None if a batch may not be split.
    row_axes: tuple[int | None, ...] | None = None
    unused_generators: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Fit:
        numbers = (Number(n["name"], n["dtype"], tuple(n["spellings"])) for n in data["numbers"])
        row_axes = None if data["row_axes"] is None else tuple(data["row_axes"])
        return cls(tuple(numbers), row_axes, tuple(data["unused_generators"]))


class Variant:
    # For the report, of what checking the application has left out.
    note = ""

    def __init__(
        self, engine: Engine, fit: Fit, rehearsal: Rehearsal, device: torch.device
    ) -> None:
        self.engine, self.fit = engine, fit
        self.engines = {"": engine}
        self._signature = signature = engine.signature
        self._device, self._filled = device, rehearsal.filled
        leaves = self.leaves(rehearsal.result)
        # The classes and constants of a result, with no tensor's memory.
        empties = (torch.empty(0) for _ in leaves)
        result = dict(rehearsal.result) if self._filled else rehearsal.result
        self._template = nesting.with_tensors(signature.result, result, empties)
        self._places = [leaf.device if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
        self._moves = any(place != device for place in self._places)
        # They may lie past the tables of a stale engine. A lone integer is a timestep or the like.
        self.takes_indices = any("int" in spec.dtype and spec.shape for spec in signature.inputs)
        self._input_rows = [
            spec.shape.index(BATCH) if BATCH in spec.shape else None for spec in signature.inputs
        ]

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.nested(self.run(self.inputs(args, kwargs)), args, kwargs)

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if unused := self.fit.unused_generators:
            kwargs = {name: value for name, value in kwargs.items() if name not in unused}
        if self.fit.numbers:
            given = self._named(args, kwargs)
            for number in (number for number in self.fit.numbers if number.name in given):
                given[number.name] = number.carried(given[number.name], self._device)
            if len(given) == len(args) + len(kwargs):
                args, kwargs = (), given
        return self._signature.flatten(args, kwargs)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            outputs = self.engine.run(inputs)
        except CallError:
            if not all(isinstance(value, torch.Tensor) for value in inputs):
                raise
            sizes = self._signature.sizes([tensor.shape for tensor in inputs])
            if shapes.tightest(self.engine.profiles, sizes) is not None:
                raise
            outputs = self._in_pieces(inputs, sizes)
        if self._moves:
            pairs = zip(outputs, self._places, strict=True)
            return [value.item() if place is None else value.to(place) for value, place in pairs]
        return outputs

    def nested(self, outputs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = nesting.with_tensors(self._signature.result, self._template, iter(outputs))
        if self._filled is None:
            return result
        own = self._named(args, kwargs)[self._filled]
        own.clear()
        own.update(result)
        return own

    def leaves(self, result: Any) -> list[Any]:
        found: list[Any] = []
        self._signature.result.collect(result, "Its result", found)
        return found

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        """What its engine was held to."""
        stored = bundle.Manifest.read(Path(self.engine.path or "")).tolerance
        return stored or TOLERANCES[self.engine.report.precision]

    def describe(self) -> str:
        ranges = "; ".join(map(str, self.engine.profiles))
        split = "" if self.fit.row_axes is None else "; a larger batch is split"
        return f"{self.engine.report.precision}, {ranges}{split}"

    def close(self) -> None:
        self.engine.close()

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._signature.positional, args, strict=False)), **kwargs}

    def _in_pieces(self, inputs: Sequence[torch.Tensor], sizes: shapes.Sizes) -> list[Any]:
        spans = [
            profile.ranges[BATCH]
            for profile in self.engine.profiles
            if sizes.get(BATCH) and profile.holds({**sizes, BATCH: profile.ranges[BATCH][0]})
        ]
        if not spans or self.fit.row_axes is None:
            raise self._out_of_range(sizes)
        (least, _, most), total = max(spans, key=lambda span: span[2]), sizes[BATCH]
        results = []
        for start in range(0, total, most):
            count = min(most, total - start)
            piece = [
                tensor if axis is None else tensor.narrow(axis, start, count)
                for tensor, axis in zip(inputs, self._input_rows, strict=True)
            ]
            if count < least:
                repeated = [row % count for row in range(least)]
                piece = [take(t, a, repeated) for t, a in zip(piece, self._input_rows, strict=True)]
            results.append(self.engine.run(piece))
        return [
            parts[0] if axis is None else torch.cat(parts, axis).narrow(axis, 0, total)
            for parts, axis in zip(zip(*results, strict=True), self.fit.row_axes, strict=True)
        ]

    def _out_of_range(self, sizes: shapes.Sizes) -> OutOfRange:
        """With the least change to one of the profiles that would hold the call."""
        fixable = {BATCH} if self.fit.row_axes is not None and sizes.get(BATCH) else set()
        wider = min(
            (
                {
                    name: (min(low, sizes[name]), opt, max(high, sizes[name]))
                    for name, (low, opt, high) in profile.ranges.items()
                    if not low <= sizes[name] <= high and name not in fixable
                }
                for profile in self.engine.profiles
            ),
            key=len,
        )
        ranges = "; ".join(map(str, self.engine.profiles))
        return OutOfRange(
            f"It is called at {shapes.describe(sizes)}, but its engine takes {ranges}.",
            f"profiles={wider} would cover that.",
        )


def first_answer(
    variants: Iterable[Variant], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[Variant, list[Any]]:
    """The outputs of the first that takes the call, if any does. The arguments stay as they are."""
    for variant in variants:
        with contextlib.suppress(RunError):
            return {variant: variant.run(variant.inputs(args, kwargs))}
    return {}
