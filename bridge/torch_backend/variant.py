"""One engine of a segment: for certain weights, and a certain range of sizes."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from bridge import pipeline, shapes
from bridge.errors import BridgeError
from bridge.runtime import Engine
from bridge.shapes import Profile, Sizes
from bridge.torch_backend.boundary import Boundary, SegmentModel, is_float_argument
from bridge.torch_backend.declared import Declared
from bridge.torch_backend.settings import Settings
from bridge.torch_backend.sizes import evaluate

LIVE_ENGINES: weakref.WeakKeyDictionary[Engine, None] = weakref.WeakKeyDictionary()


class ConversionFailed(Exception):
    def __init__(self, error: BridgeError, unfinished: Sequence[torch.fx.Node]) -> None:
        self.error = error
        # The node that could not be traced, where that is how it failed.
        self.unfinished = list(unfinished)


class Variant:
    def __init__(
        self,
        boundary: Boundary,
        values: Sequence[Any],
        sizes: Sizes,
        profiles: Sequence[Profile],
        settings: Settings,
        declared: Declared,
    ) -> None:
        """Converts the segment, or raises ConversionFailed."""
        self.boundary, self.profiles = boundary, list(profiles)
        self._is_float = [is_float_argument(boundary.segment.inputs[i]) for i in boundary.baked]
        self._weights = [weakref.ref(values[index]) for index in boundary.baked]
        self._stamps = self._stamps_of(values)
        ranges = shapes.overall_ranges(profiles)
        fixed = {name: low for name, (low, high) in ranges.items() if low == high}
        self._carried = [name for name in boundary.carried if name not in fixed]
        all_dims: list[Sequence[shapes.Dim]] = [*boundary.dims, *([n] for n in self._carried)]
        axes = [
            {
                axis: _with_numbers(dim, fixed)
                for axis, dim in enumerate(dims)
                if not fixed.keys() >= set(shapes.names_in([dim]))
            }
            for dims in all_dims
        ]

        def make_inputs(**wanted: int) -> dict[str, Any]:
            point = sizes | wanted
            tied = {size.name: evaluate(tie, point) for size, tie in boundary.space.ties.items()}
            made = declared.made_inputs(point | tied)
            return {
                f"inputs_{position}": boundary.inputs[index].to_memory_order(made[node])
                for position, index in enumerate(boundary.passed)
                if (node := boundary.segment.inputs[index]) in made
            }

        model = SegmentModel(boundary, values, fixed, self._carried)
        example = boundary.arguments(values, sizes, self._carried)
        try:
            self._engine = pipeline.export_and_build(
                model,
                # Copies, which carry none of dynamo's marks.
                tuple(tensor.detach().clone() for tensor in example),
                dynamic_shapes={f"inputs_{position}": own for position, own in enumerate(axes)},
                profiles=[{n: r for n, r in p.ranges.items() if n not in fixed} for p in profiles],
                make_inputs=make_inputs if settings.make_inputs else None,
                precision=settings.precision,
                output_dir=settings.next_folder(),
                # Random operators stay with PyTorch, whose generator the caller seeds.
                options=dataclasses.replace(settings.options, noise=False),
            )
        except BridgeError as error:
            raise ConversionFailed(error, model.unfinished) from None
        LIVE_ENGINES[self._engine] = None

    def __call__(self, values: Sequence[Any], sizes: Sizes) -> list[Any]:
        flat = self._engine(*self.boundary.arguments(values, sizes, self._carried))
        return self.boundary.finish(flat, values, sizes)

    def holds(self, sizes: Sizes) -> bool:
        is_inside = any(profile.holds(sizes) for profile in self.profiles)
        return is_inside and self.boundary.space.keeps_ties(sizes)

    def changed(self, values: Sequence[Any]) -> list[int]:
        """The positions of baked inputs that are no longer what the engine was built with."""
        now = zip(self._weights, self._stamps, self._stamps_of(values), self._is_float, strict=True)
        return [
            index
            for index, (weight, old, new, is_float) in zip(self.boundary.baked, now, strict=True)
            if old != new or not (is_float or weight() is values[index])
        ]

    def is_for_other_parameters(self, values: Sequence[Any]) -> bool:
        """Dynamo gives one graph to all modules of a class."""
        return any(
            isinstance(values[index], torch.nn.Parameter) and weight() is not values[index]
            for index, weight in zip(self.boundary.baked, self._weights, strict=True)
        )

    def has_lost_its_weights(self) -> bool:
        pairs = zip(self._weights, self._is_float, strict=True)
        return any(weight() is None and not is_float for weight, is_float in pairs)

    def _stamps_of(self, values: Sequence[Any]) -> list[Any]:
        tensors = [values[index] for index in self.boundary.baked]
        return [
            t.item() if is_float else (t.data_ptr(), 0 if t.is_inference() else t._version)
            for t, is_float in zip(tensors, self._is_float, strict=True)
        ]


def _with_numbers(dim: shapes.Dim, fixed: Sizes) -> str:
    """`dim` is canonical, so spaces or brackets stand around each name."""
    words = str(dim).replace("(", "( ").replace(")", " )").split()
    return " ".join(str(fixed.get(word, word)) for word in words)
