"""A segment at run time: it finds or builds its engine, or splits around what does not convert."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from bridge import shapes
from bridge.errors import (
    BundleError,
    ExportError,
    FixError,
    PrecisionError,
    VerificationError,
)
from bridge.shapes import Profile, Sizes
from bridge.torch_backend.boundary import Boundary, is_float_argument
from bridge.torch_backend.declared import Declared
from bridge.torch_backend.fallback import announce, kind_of
from bridge.torch_backend.segment import Segment, origin_of, rehearse
from bridge.torch_backend.settings import Settings
from bridge.torch_backend.sizes import LONGEST_CARRIER, SizeSpace
from bridge.torch_backend.values import Info, TensorInfo
from bridge.torch_backend.variant import ConversionFailed, Variant

# A parameter that has been rewritten more often than this is passed in, and no longer baked in.
_MOST_REWRITES = 2
# Where no range of sizes converts, engines for one size each stand in, up to this many.
_MOST_EXACT_ENGINES = 4
# torch.export is not thread-safe.
_converting = threading.RLock()


@dataclass(frozen=True)
class Context:
    """What the stages of one graph share."""

    settings: Settings
    infos: Mapping[Node, Info]
    weights: Collection[Node]
    space: SizeSpace
    declared: Declared


class Stage:
    def __init__(self, nodes: Sequence[Node], context: Context, *, in_torch: bool = False) -> None:
        self._segment = Segment(nodes)
        self._context = context
        self._in_torch = in_torch
        self._parts: list[Stage] = []
        self._variants: list[Variant] = []
        # The sizes of the calls that needed a new engine.
        self._calls: list[Sizes] = []
        # Input position -> how often it has changed under an engine that had it baked in.
        self._changes: collections.Counter[int] = collections.Counter()

    def run(self, results: dict[Node, Any], sizes: Sizes) -> None:
        """Reads the segment's inputs from `results`, and adds its outputs."""
        if self._parts:
            for part in self._parts:
                part.run(results, sizes)
            return
        values = [results[node] for node in self._segment.inputs]
        if self._in_torch:
            outputs = self._segment.module.forward(*values)
        elif variant := self._variant_for(values, sizes):
            outputs = variant(values, variant.boundary.sizes(values, sizes))
        else:
            with _converting, torch.inference_mode(False), torch.no_grad():
                if not (self._parts or self._in_torch or self._variant_for(values, sizes)):
                    self._prepare(values, sizes)
            return self.run(results, sizes)
        results.update(zip(self._segment.outputs, outputs, strict=True))

    def _variant_for(self, values: Sequence[Any], sizes: Sizes) -> Variant | None:
        for variant in self._variants:
            if variant.holds(variant.boundary.sizes(values, sizes)) and not variant.changed(values):
                return variant
        return None

    def _prepare(self, values: Sequence[Any], sizes: Sizes) -> None:
        rehearsal = rehearse(self._segment, values)
        if rehearsal.random:
            error = ExportError(
                "It draws random numbers, which an engine cannot draw as PyTorch does.",
                "If that is dropout, call model.eval().",
            )
            self._keep_in_torch(rehearsal.random, error)
            return
        own = [v for v in self._variants if not v.is_for_other_parameters(values)]
        self._changes.update({index for variant in own for index in variant.changed(values)})
        if (boundary := self._boundary(values, sizes, rehearsal.written)) is None:
            self._in_torch = True
            return
        all_sizes = boundary.sizes(values, sizes)
        try:
            new = self._convert(boundary, values, all_sizes, own)
        except ConversionFailed as failure:
            self._split(failure, values, sizes)
            return
        self._variants = [new] + [
            old
            for old in self._variants
            if not old.has_lost_its_weights()
            and not (old in own and _replaces(new, old, values, all_sizes))
        ]

    def _boundary(
        self, values: Sequence[Any], sizes: Sizes, written: Sequence[int]
    ) -> Boundary | None:
        """None where an engine would have nothing to do, or could not be handed its inputs."""
        segment, infos = self._segment, self._context.infos
        if any(infos[node] is None for node in [*segment.inputs, *segment.outputs]):
            return None
        tensors = {i: value for i, value in enumerate(values) if isinstance(value, torch.Tensor)}
        storages = collections.Counter(t.untyped_storage().data_ptr() for t in tensors.values())
        if any(storages[tensors[i].untyped_storage().data_ptr()] > 1 for i in written):
            return None
        baked = [i for i, t in tensors.items() if i not in written and self._can_bake(i, t)]
        self._calls.append(sizes)
        shaped = [info for node in segment.inputs if isinstance(info := infos[node], TensorInfo)]
        space = self._context.space.tied(shaped, self._calls)
        boundary = Boundary(segment, infos, space, baked, written)
        return boundary if boundary.passed and (boundary.computed or written) else None

    def _can_bake(self, index: int, tensor: torch.Tensor) -> bool:
        node = self._segment.inputs[index]
        info = self._context.infos[node]
        assert isinstance(info, TensorInfo)
        is_weight = node in self._context.weights or is_float_argument(node)
        allowed = _MOST_REWRITES if isinstance(tensor, torch.nn.Parameter) else 0
        is_static = all(size.is_Integer for size in info.shape)
        return is_weight and is_static and self._changes[index] <= allowed

    def _convert(
        self, boundary: Boundary, values: Sequence[Any], sizes: Sizes, earlier: Sequence[Variant]
    ) -> Variant:
        context = self._context
        exact = Profile({name: (sizes[name],) * 3 for name in boundary.names})
        profiles = self._profiles(boundary, sizes, earlier)
        try:
            return Variant(boundary, values, sizes, profiles, context.settings, context.declared)
        except ConversionFailed as failure:
            is_operator = isinstance(failure.error, ExportError | FixError) and failure.error.places
            is_hopeless = profiles == [exact] or len(earlier) >= _MOST_EXACT_ENGINES
            if is_hopeless or (is_operator and not context.settings.strict):
                raise
        # The range was a guess, and the model may not work all over it.
        return Variant(boundary, values, sizes, [exact], context.settings, context.declared)

    def _profiles(
        self, boundary: Boundary, sizes: Sizes, earlier: Sequence[Variant]
    ) -> list[Profile]:
        space = boundary.space
        unfit = [name for name in boundary.carried if not 0 < sizes[name] <= LONGEST_CARRIER]
        free = [name for name in boundary.names if name not in unfit]
        before = [
            profile
            for variant in earlier
            for profile in variant.profiles
            if profile.ranges.keys() >= set(free) and profile.volume > 1
        ]
        before = [Profile({name: profile.ranges[name] for name in free}) for profile in before]
        guessed = space.guess(sizes, free, before)
        profiles = [space.fitted(own, sizes) for own in self._context.declared.profiles(guessed)]
        if shapes.tightest(profiles, sizes) is None:
            profiles.append(guessed)
        pinned = {name: (sizes[name],) * 3 for name in unfit}
        return [Profile({**profile.ranges, **pinned}) for profile in profiles]

    def _split(self, failure: ConversionFailed, values: Sequence[Any], sizes: Sizes) -> None:
        error, operations = failure.error, self._segment.operations()
        if isinstance(error, BundleError):
            raise error
        is_mismatch = isinstance(error, VerificationError)
        if isinstance(error, PrecisionError) or getattr(error, "stage", "") == "precision":
            # In pieces each might pass, while their errors add up as before.
            announce(self._segment.nodes, error, self._context.settings)
            self._in_torch = True
            return
        lines = {(place.origin.file, place.origin.line) for place in error.places if place.origin}
        suspects = [
            nodes
            for nodes in operations
            if (origin := origin_of(nodes[0])) and (origin.file, origin.line) in lines
        ]
        if failure.unfinished and isinstance(error, ExportError):
            self._keep_in_torch(failure.unfinished, error)
        elif len(operations) == 1:
            self._keep_in_torch(operations[0][:1], error)
        elif self._context.settings.strict and suspects:
            raise error
        elif culprits := self._failing_alone(suspects, values, sizes):
            self._keep_in_torch(culprits, error)
        elif suspects and not is_mismatch:
            self._keep_in_torch([nodes[0] for nodes in suspects], error)
        else:
            # Halving finds the operator in the end.
            halves = operations[: len(operations) // 2], operations[len(operations) // 2 :]
            self._parts = [Stage(list(itertools.chain(*half)), self._context) for half in halves]

    def _failing_alone(
        self, suspects: Sequence[list[Node]], values: Sequence[Any], sizes: Sizes
    ) -> list[Node]:
        """A line holds several operators, of which few are at fault."""
        settings = dataclasses.replace(self._context.settings, output_dir=None)
        context = dataclasses.replace(self._context, settings=settings)
        probes = [Stage(n, context) for n in {kind_of(n[0]): n for n in suspects}.values()]
        needed = [node for probe in probes for node in probe._segment.inputs]
        results = rehearse(self._segment, values, needed).results
        return [
            probe._segment.nodes[0]
            for probe in probes
            if probe._fails([results[node] for node in probe._segment.inputs], sizes)
        ]

    def _fails(self, values: Sequence[Any], sizes: Sizes) -> bool:
        try:
            if boundary := self._boundary(values, sizes, rehearse(self._segment, values).written):
                self._convert(boundary, values, boundary.sizes(values, sizes), [])
        except ConversionFailed:
            return True
        return False

    def _keep_in_torch(self, culprits: Sequence[Node], error: Any) -> None:
        """With them goes the same operator, on the same line, in every other layer."""
        kinds = {kind_of(node): node for node in culprits}
        places = error.places
        for _, nodes in itertools.groupby(kinds.values(), origin_of):
            error.places = places
            announce(list(nodes), error, self._context.settings)
        runs = itertools.groupby(
            self._segment.operations(), lambda nodes: any(kind_of(n) in kinds for n in nodes)
        )
        self._parts = [
            Stage(list(itertools.chain(*run)), self._context, in_torch=stays) for stays, run in runs
        ]
        self._variants = []


def _replaces(new: Variant, old: Variant, values: Sequence[Any], sizes: Sizes) -> bool:
    corners = (sizes | point for profile in old.profiles for point in profile.points())
    is_covered = all(any(p.holds(corner) for p in new.profiles) for corner in corners)
    return is_covered or bool(old.changed(values))
