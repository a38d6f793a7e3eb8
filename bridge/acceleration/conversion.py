"""Decides for each form of call: an engine, from `output_dir` or new, or a reason to have none."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch

import bridge
from bridge.acceleration import example
from bridge.acceleration.application import median_seconds
from bridge.acceleration.contents import Contents
from bridge.acceleration.forward import ForwardJob
from bridge.acceleration.generation import GenerationJob
from bridge.acceleration.guard import Guard
from bridge.acceleration.identity import digest
from bridge.acceleration.overrides import Overrides
from bridge.acceleration.site import Site
from bridge.acceleration.store import Store
from bridge.acceleration.swap import Swap, Tally
from bridge.acceleration.watch import Form
from bridge.errors import BridgeError, BundleError
from bridge.torch_backend.settings import Settings

# Each conversion takes seconds, and a refused model may have thousands of parts.
_MOST_CONVERSIONS = 48
# On a GPU, a module with less of the run's time than this is not worth an engine.
_LEAST_SHARE = 0.002
# On any backend, where a model has fallen into many parts: for a part, and for a single layer.
_MANY_PARTS, _PARTS_SHARE, _LAYERS_SHARE = 16, 0.01, 0.1
_WARM_UP, _TIMED_SECONDS, _MOST_TIMED = 3, 0.2, 30
_OUT_OF_MEMORY = "Converting it ran out of memory. Narrower profiles need less."
# These change how an engine is made or opened, and not what it is.
_IRRELEVANT = ("build_timeout", "cache", "device", "max_cuda_graphs", "verbose")


@dataclass
class Decision:
    form: Form
    variants: list[Any] = field(default_factory=list)
    # Why it stays in PyTorch, and whether its parts may still get engines.
    refusal: str = ""
    opens: bool = False
    notes: list[str] = field(default_factory=list)
    # Its places in the store.
    keys: list[str] = field(default_factory=list)
    share: float = 0.0


class Converter:
    def __init__(self, settings: Settings, overrides: Overrides, store: Store) -> None:
        self.swaps: dict[Site, Swap] = {}
        self.tally = Tally()
        # How many forms of call the run makes outside the modules that have engines.
        self.parts = 0
        self._settings, self._overrides, self._store = settings, overrides, store
        self._guards: dict[Site, Guard] = {}
        self._is_on_gpu = settings.options.backend == "tensorrt"
        self._attempts = 0

    def decide(self, form: Form, share: float) -> Decision:
        return dataclasses.replace(self._decide_form(form, share), share=share)

    def _decide_form(self, form: Form, share: float) -> Decision:
        site = form.site
        contents = Contents(site)
        if obstacle := form.obstacle or contents.obstacle:
            return Decision(form, refusal=obstacle, opens=True)
        if site.is_one_layer and not contents.tensors:
            return Decision(form, refusal="It is one operator, with no weights.")
        with torch.inference_mode(False), torch.no_grad():
            decision = self._decide(form, share)
            if decision.opens and not site.generates and (parts := example.by_value(form)):
                decisions = [self._decide(part, share) for part in parts]
                if served := [each for each in decisions if each.variants]:
                    variants = [variant for each in served for variant in each.variants]
                    keys = [key for each in served for key in each.keys]
                    decision = dataclasses.replace(
                        served[0], form=form, variants=variants, keys=keys
                    )
        if decision.variants:
            if site not in self.swaps:
                self.swaps[site] = Swap(site, self._guards[site], self.tally)
            self.swaps[site].variants += decision.variants
            self.swaps[site].defers_gradients |= form.had_gradients_on
        return decision

    def withdraw(self, decision: Decision, why: str) -> None:
        self.swaps.pop(decision.form.site, None)
        _close(decision.variants)
        decision.refusal = why
        for key in decision.keys:
            self._store.put(key, {"refusal": why})

    def close(self) -> None:
        while self.swaps:
            _close(self.swaps.popitem()[1].variants)
        self.release_unused()

    def release_unused(self) -> None:
        for site in self._guards.keys() - self.swaps.keys():
            self._guards.pop(site).release()

    def _decide(self, form: Form, share: float) -> Decision:
        site, given = form.site, self._overrides.of(form.site)
        try:
            job = (GenerationJob if site.generates else ForwardJob)(form, self._settings, given)
        except BridgeError as error:
            return Decision(form, refusal=_reason(error), opens=True)
        if site not in self._guards:
            self._guards[site] = Guard(site)
        guard = self._guards[site]
        earlier = set(guard.written)
        guard.written |= job.written
        guard.read |= job.read
        key = self._store.key(site.title, self._identity(form, job, guard, given))
        with guard.excusing(has_engines_form=True):
            decision = self._earlier(form, job, key) or self._new(form, job, key, share)
        if not decision.variants:
            # Such calls go on writing, and the engine of another form may have read that.
            guard.written = earlier
        elif job.written:
            decision.notes.append(f"Its calls no longer write {', '.join(sorted(job.written))}.")
        decision.keys = [key]
        return decision

    def _identity(self, form: Form, job: Any, guard: Guard, given: Any) -> str:
        options = self._settings.options
        fields = (f.name for f in dataclasses.fields(options) if f.name not in _IRRELEVANT)
        return digest(
            (bridge.__version__, form.site.method, form.key, job.identity(), given),
            (self._settings.precision, [getattr(options, name) for name in fields]),
            repr(guard.description()).encode(),
        )

    def _earlier(self, form: Form, job: Any, key: str) -> Decision | None:
        """Whatever is wrong with what was stored only costs a conversion."""
        if (found := self._store.find(key)) is None:
            return None
        if "refusal" in found:
            return Decision(form, refusal=str(found["refusal"]), opens=bool(found.get("opens")))
        variants = []
        try:
            variants.append(job.load(self._store.path(key), found))
            is_as_before = found["shapes"] == digest(sorted(form.shapes))
            if is_as_before or all(job.serves(variants[0], call) for call in form.examples):
                if self._settings.options.verify:
                    job.check(variants[0], form.examples[:1])
                return Decision(form, variants, notes=list(found["notes"]))
        except (BridgeError, KeyError, TypeError):
            pass
        _close(variants)
        return None

    def _new(self, form: Form, job: Any, key: str, share: float) -> Decision:
        decision = Decision(form)
        kept: dict[str, Any] = {}
        if share < self._least_share(form.site):
            decision.refusal = "It takes too little of the time."
        elif self._attempts >= _MOST_CONVERSIONS:
            decision.refusal = f"{_MOST_CONVERSIONS} modules that take more time were tried first."
        else:
            self._attempts += 1
            # The record comes first: it marks the folder as ours.
            self._store.put(key, {})
            try:
                variant, kept = job.build(self._store.path(key))
                decision.variants.append(variant)
                if self._settings.options.verify:
                    job.check(variant, form.examples)
                if self._is_on_gpu:
                    self._time(decision, job)
            except BundleError:
                raise
            except BridgeError as error:
                decision.refusal, decision.opens = _reason(error), True
            except (MemoryError, torch.OutOfMemoryError):
                decision.refusal, decision.opens = _OUT_OF_MEMORY, True
        if decision.refusal:
            _close(decision.variants)
            self._store.put(key, {"refusal": decision.refusal, "opens": decision.opens})
        else:
            shapes = digest(sorted(form.shapes))
            self._store.put(key, {**kept, "shapes": shapes, "notes": decision.notes})
        return decision

    def _least_share(self, site: Site) -> float:
        if self.parts > _MANY_PARTS:
            return _PARTS_SHARE if site.has_parts else _LAYERS_SHARE
        return _LEAST_SHARE if self._is_on_gpu else 0

    def _time(self, decision: Decision, job: Any) -> None:
        form, [variant] = decision.form, decision.variants
        original, guard = getattr(form.site.module, form.site.method), self._guards[form.site]
        calls = [call for call in form.examples[:3] if job.serves(variant, call)]

        def in_pytorch() -> None:
            for args, kwargs in map(job.copied, calls):
                original(*args, **kwargs)

        def on_engine() -> None:
            for args, kwargs in map(job.copied, calls):
                guard.objection()
                variant(args, kwargs)

        def seconds(work: Any) -> float:
            median_seconds(work, _TIMED_SECONDS * 10, _WARM_UP)
            return median_seconds(work, _TIMED_SECONDS, _MOST_TIMED) / len(calls)

        if calls:
            before, after = seconds(in_pytorch), seconds(on_engine)
            times = f"A call takes {1e3 * after:.3g} ms, and {1e3 * before:.3g} ms in PyTorch."
            if is_worth_it(before, after):
                decision.notes.append(times)
            else:
                decision.refusal = f"Its engine is no faster. {times}"


def is_worth_it(before: float, after: float) -> bool:
    return after < before


def _close(variants: list[Any]) -> None:
    while variants:
        variants.pop().close()


def _reason(error: BridgeError) -> str:
    """With the first line of the user's that it names."""
    return " ".join(
        [
            error.cause,
            *(f"At {p.origin}: {p.why}".strip(": ") for p in error.places[:1] if p.origin),
        ]
    )
