"""What stands in a swapped method's place: an engine where one fits, and else the original."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bridge.acceleration import gradients
from bridge.acceleration.guard import Guard
from bridge.acceleration.patches import Patch
from bridge.acceleration.site import Site
from bridge.acceleration.variant import OutOfRange, Variant, first_answer
from bridge.acceleration.watch import is_autocast_on
from bridge.errors import CallError, RunError
from bridge.export.call import ExampleCall
from bridge.torch_backend import FallbackWarning

FREED = "Call restore(), or accelerate again with free_originals=False."
_GRADIENTS = "Gradients are needed. Where they are not, call it under torch.no_grad()."
_NEW_FORM = "Calls in a form that run() makes get an engine."


class Tally:
    """Counts the calls of all the swaps of one application, and gives each warning once."""

    def __init__(self) -> None:
        self.calls = {"engine": 0, "pytorch": 0}
        self._is_quiet = True
        self._warned: set[object] = set()
        # What sent calls of `run` itself to PyTorch, which the report has told.
        self._known: set[object] = set()
        self._lock = threading.Lock()

    def start(self) -> None:
        """The calls until now were the conversion's own."""
        self.calls, self._is_quiet = dict.fromkeys(self.calls, 0), False

    def count(self, where: str) -> None:
        with self._lock:
            self.calls[where] += 1

    def warn(self, site: Site, kind: str, why: str, advice: str) -> None:
        with self._lock:
            if self._is_quiet:
                self._known.add((site, why))
            if (site, why) in self._known or (site, kind) in self._warned:
                return
            self._warned.add((site, kind))
        message = f"{site.title} runs in PyTorch. {why} {advice}".strip()
        warnings.warn(message, FallbackWarning, stacklevel=5)


class Swap(Patch):
    def __init__(self, site: Site, guard: Guard, tally: Tally) -> None:
        super().__init__(site.module, site.method)
        self.site, self.guard, self.tally = site, guard, tally
        self.variants: list[Any] = []
        # The application ran with gradients on, so that is no sign that it needs them.
        self.defers_gradients = False
        self.is_freed = False
        self.has_served, self.last_fallback = False, ""
        # Whatever installed it.
        self.owner: Any = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started = self._started(args, kwargs)
        if objection := self.guard.objection():
            return self._fall_back(args, kwargs, objection, objection)
        if is_autocast_on():
            return self._fall_back(args, kwargs, "autocast", "It is called under torch.autocast.")
        refusals: list[RunError] = []
        for variant in self.variants:
            try:
                if variant in started:
                    result = variant.nested(started[variant], args, kwargs)
                elif torch.is_grad_enabled() and isinstance(variant, Variant):
                    result = self._with_gradients(variant, args, kwargs)
                else:
                    result = variant(args, kwargs)
            except RunError as error:
                refusals.append(error)
            else:
                self.tally.count("engine")
                self.has_served = True
                return result
        best = next((error for error in refusals if isinstance(error, OutOfRange)), refusals[0])
        kind = _GRADIENTS if best.cause == _GRADIENTS else type(best).__name__
        advice = _NEW_FORM if kind == CallError.__name__ else best.advice
        refusals.clear()  # Their tracebacks hold the arguments.
        return self._fall_back(args, kwargs, kind, best.cause, advice)

    def _started(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Variant, list[Any]]:
        """An engine's outputs, so that the GPU works while the guard reads a large model."""
        if self.guard.has_objected or torch.is_grad_enabled() or is_autocast_on():
            return {}
        harmless = (v for v in self.variants if isinstance(v, Variant) and not v.takes_indices)
        return first_answer(harmless, args, kwargs)

    def _fall_back(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], kind: str, why: str, advice: str = ""
    ) -> Any:
        if self.is_freed:
            raise RunError(
                f"{self.site.title} needs PyTorch, but its weights were freed. {why}",
                f"{advice} {FREED}".strip(),
            )
        self.tally.count("pytorch")
        self.tally.warn(self.site, kind, why, advice)
        self.last_fallback = why
        with self.guard.excusing(has_engines_form=kind in (OutOfRange.__name__, _GRADIENTS)):
            return self.original(*args, **kwargs)

    def _with_gradients(
        self, variant: Variant, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        inputs = variant.inputs(args, kwargs)
        wanting = [tensor for tensor in inputs if getattr(tensor, "requires_grad", False)]
        weights = list(
            {id(t): t for t in self.guard.contents.tensors.values() if t.requires_grad}.values()
        )
        if not wanting and not weights:
            return variant.nested(variant.run(inputs), args, kwargs)
        is_asked_for = any(tensor.is_leaf for tensor in wanting)
        if is_asked_for or not self.defers_gradients:
            raise CallError(_GRADIENTS)
        with torch.no_grad():
            outputs = variant.run(inputs)
        plain = {n: value for n, value in kwargs.items() if n not in variant.fit.unused_generators}
        call = ExampleCall(self.site.model, args, plain)
        # Its own containers, which the caller may change before backward().
        call = ExampleCall(self.site.model, *call.with_tensors(list(call.tensors.values())))

        def recompute(tensors: Sequence[torch.Tensor]) -> list[Any]:
            own_args, own_kwargs = call.with_tensors(tensors)
            why = "backward() computes its result again."
            return variant.leaves(self._fall_back(own_args, own_kwargs, _GRADIENTS, why))

        tied = gradients.differentiable(outputs, list(call.tensors.values()), weights, recompute)
        return variant.nested(tied, args, kwargs)
