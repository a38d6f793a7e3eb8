"""From the recorded calls of one form to a variant: built or loaded, and checked on those calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import graph_fixes
from bridge import bundle, pipeline
from bridge.acceleration import example, numbers, ranges, rows
from bridge.acceleration.axes import BATCH, Size, sizes_of
from bridge.acceleration.narrowing import widest_engine
from bridge.acceleration.overrides import overridden
from bridge.acceleration.ranges import Ranges
from bridge.acceleration.rehearsal import refuse_notes, rehearse
from bridge.acceleration.trial import Trial
from bridge.acceleration.variant import Fit, OutOfRange, Variant
from bridge.acceleration.watch import Call, Form
from bridge.errors import VerificationError
from bridge.export.call import ExampleCall
from bridge.report import PASSED
from bridge.runtime import Engine, arrays
from bridge.torch_backend.settings import Settings
from bridge.verify.cases import Case, judge, set_typical_magnitudes
from bridge.verify.ties import NearTies


class ForwardJob:
    """Raises a BridgeError where the form can have no engine."""

    def __init__(self, form: Form, settings: Settings, given: Sequence[Ranges]) -> None:
        self._form, self._site = form, form.site
        self._settings, self._given = settings, given
        first = form.examples[0]
        self._carriers = example.widened(form.site, first, example.varying_numbers(form))
        self._example = example.with_numbers(form.site, first, self._carriers)
        self._device = example.device_of(form.site, self._example)
        self._rehearsal = rehearse(form.site, self._example)
        self.written, self.read = self._rehearsal.written, self._rehearsal.read

    def identity(self) -> object:
        """What decides the engine, beyond the form's key."""
        given = example.arguments(self._site, self._example)
        return self._carriers, sorted(numbers.summary(given).items())

    def load(self, folder: Path, decision: Mapping[str, Any]) -> Variant:
        options = self._settings.options
        engine = bundle.load(
            folder,
            options.backend,
            device=self._device.index or 0 if options.device is None else options.device,
            max_cuda_graphs=options.max_cuda_graphs,
        )
        return Variant(engine, Fit.from_json(decision["fit"]), self._rehearsal, self._device)

    def build(self, folder: Path | None) -> tuple[Variant, dict[str, Any]]:
        trial = Trial(self._site, self._example)
        generators = example.unused_generators(self._form, self._example)
        budget = ranges.BUDGETS[self._settings.options.backend]
        sizes = sizes_of(self._form, trial)
        refuse_notes(self._site, trial.call, trial.tensors(ranges.elsewhere(sizes, trial)))
        sizes, row_axes = self._with_rows(sizes, trial, budget)
        profiles = overridden(ranges.profiles_for(sizes, trial, budget), self._given)
        convert = functools.partial(self._converted, trial.call, folder)
        engine = widest_engine(convert, sizes, profiles, {n for own in self._given for n in own})
        is_split = BATCH in engine.profiles[0].ranges and not _has_sizes_from_data(engine, row_axes)
        tried = example.tried_numbers(self._site, self._example, self._carriers)
        fit = Fit(tried, row_axes if is_split else None, generators)
        variant = Variant(engine, fit, self._rehearsal, self._device)
        return variant, {"fit": dataclasses.asdict(fit)}

    def copied(self, call: Call) -> tuple[Any, dict[str, Any]]:
        own = ExampleCall(self._site.model, call.args, call.kwargs)
        return own.with_tensors(list(own.tensors.values()))

    def serves(self, variant: Variant, call: Call) -> bool:
        try:
            variant(*self.copied(call))
        except OutOfRange:
            return False
        return True

    def check(self, variant: Variant, calls: Sequence[Call]) -> None:
        """On the application's own inputs, as the application passes them."""
        engine = variant.engine
        folder = Path(engine.path or "")
        tolerance = variant.tolerance
        cases, results = [], []
        for call in calls:
            inputs = variant.inputs(call.args, call.kwargs)
            try:
                results.append(_arrays(variant.run(inputs)))
            except OutOfRange:
                continue
            args, kwargs = self.copied(call)
            expected = _arrays(variant.leaves(self._site.model(*args, **kwargs)))
            names = (spec.name for spec in engine.signature.outputs)
            sizes = engine.signature.sizes([tensor.shape for tensor in inputs])
            cases.append(Case(sizes, _arrays(inputs), dict(zip(names, expected, strict=True))))
        set_typical_magnitudes(cases)
        graph = functools.partial(graph_fixes.load, folder / bundle.GRAPH_FILE, trust_shapes=True)
        ties = NearTies(graph, engine.signature, engine.profiles)
        for case, result in zip(cases, results, strict=True):
            if (check := judge("engine", case, result, tolerance, ties).check).status != PASSED:
                raise VerificationError(f"The engine differs on a call of run(). {check.note}")

    def _with_rows(
        self, sizes: list[Size], trial: Trial, budget: float
    ) -> tuple[list[Size], tuple[int | None, ...] | None]:
        """The batch is the first axis, or in a time-major model the second."""
        names = [size.name for size in sizes]
        is_second = names[:2] == [BATCH, "seq"] and all(a == 1 for _, a in sizes[1].axes)
        for size in (
            sizes[: 1 + is_second]
            if names[:1] == [BATCH]
            else [s for s in sizes if s.name == BATCH]
        ):
            small = {
                axis: ranges.small(other, trial)
                for other in sizes
                if other is not size
                for axis in other.axes
            }
            if (found := rows.row_axes(size, small, trial, budget)) is not None:
                if size.name != BATCH:
                    first, second = (
                        dataclasses.replace(sizes[0], name="seq"),
                        dataclasses.replace(size, name=BATCH),
                    )
                    sizes = [second, first, *sizes[2:]]
                return sizes, found
        return sizes, None

    def _converted(
        self, call: ExampleCall, folder: Path | None, sizes: list[Size], profiles: list[Ranges]
    ) -> Engine:
        settings, options = self._settings, self._settings.options
        steps = options.buckets
        if options.backend == "onnxruntime" and steps is None:
            steps = False
        elif isinstance(steps, Mapping):
            steps = {name: steps[name] for name in steps if name in profiles[0]}
        return pipeline.export_and_build(
            self._site.model,
            self._example.args,
            self._example.kwargs,
            dynamic_shapes=example.dynamic_shapes(call, sizes),
            profiles=profiles,
            precision=settings.precision,
            output_dir=folder,
            options=dataclasses.replace(options, buckets=steps),
        )


def _has_sizes_from_data(engine: Engine, row_axes: Sequence[int | None] | None) -> bool:
    signature = engine.signature
    is_trimmed = bool(signature.limits) or any(spec.trims for spec in signature.outputs)
    return is_trimmed or len(row_axes or ()) != len(signature.outputs)


def _arrays(values: Sequence[Any]) -> list[Any]:
    return list(map(arrays.to_numpy, values))
