"""watch, convert, swap, check: an application's models become engines, in place."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from bridge.acceleration.application import Application, now
from bridge.acceleration.checking import ResultCheck
from bridge.acceleration.conversion import Converter, Decision
from bridge.acceleration.freeing import Freed
from bridge.acceleration.handle import Acceleration
from bridge.acceleration.overrides import Overrides
from bridge.acceleration.store import Store
from bridge.acceleration.swap import Swap
from bridge.acceleration.watch import Sites, Watch, sites_of
from bridge.errors import UsageError
from bridge.options import Options, require_choice
from bridge.report.application import ApplicationReport, Part
from bridge.torch_backend import FallbackWarning
from bridge.torch_backend.settings import Settings

__all__ = ["Acceleration", "FallbackWarning", "accelerate"]


def accelerate(
    target: Any,
    run: Callable[[], Any],
    *,
    precision: str | None = None,
    profiles: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    options: Options | None = None,
    free_originals: bool = False,
) -> Acceleration:
    """Put engines in the place of the models under `target`, which is then used as before.

    Args:
        target: A pipeline, a model, or any object or container with models inside.
        run: Uses the target on typical inputs and returns the result. It is called several times.
        precision: As for `export_and_build`.
        profiles: Ranges in place of the inferred ones, by size name: batch, seq, height, width.
        output_dir: Where the engines are kept. The same call then loads them.
        options: As for `export_and_build`.
        free_originals: Move the swapped weights off the GPU. A call that needs them then raises.
    """
    settings = Settings.read(
        {"precision": precision, "options": options},
        on_the_cpu='options=bridge.Options(backend="onnxruntime")',
    )
    require_choice("free_originals", free_originals, (False, True))
    application, store = Application(target, run), Store(output_dir)
    sites = sites_of(application.modules)
    overrides = Overrides(profiles, {site.path for site in sites.values()})
    held = (value for module in application.modules.values() for value in vars(module).values())
    earlier = {value.owner for value in held if isinstance(value, Swap)}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(application.rewind)
        for acceleration in earlier:
            on_failure.callback(acceleration.resume)
            acceleration.suspend()
        converter = Converter(settings, overrides, store)
        on_failure.callback(converter.close)
        decisions, check = _convert(application, sites, converter, settings, store)
        _drop_culprits(decisions, converter, check)

        # Where nothing was converted, the times of the first start stand.
        before = application.seconds() if store.has_news or not store.seconds else None
        swaps = list(converter.swaps.values())
        running = {each.form.site.module for each in decisions if each.refusal}
        freed = Freed(swaps, application.modules, running) if free_originals else None
        fast = Acceleration(swaps, converter.tally, freed)
        on_failure.callback(fast.restore)
        fast.resume()
        if freed:
            check.require_no_freed_weights(swaps)
        seconds = store.seconds if before is None else (before, application.seconds())
        fast.report = _report(
            application,
            decisions,
            settings,
            seconds,
            check,
            was_loaded=not store.has_news,
        )
        store.finish(seconds, fast.report.html())
        _warn_of_surprises(fast, overrides)
        on_failure.pop_all()
    application.rewind()
    for acceleration in earlier:
        acceleration.restore()
    converter.tally.start()
    return fast


def _convert(
    application: Application, sites: Sites, converter: Converter, settings: Settings, store: Store
) -> tuple[list[Decision], ResultCheck]:
    """Each round goes inside the modules that the last one refused."""
    # A first run fills caches and loads kernels, which would distort the shares of the time.
    first = application.result() if store.is_empty else None
    decisions: dict[object, Decision] = {}
    check = None
    while True:
        watch = Watch(sites, {key for key, decision in decisions.items() if decision.opens})
        with watch.watching():
            start = now()
            result = application.result()
            seconds = now() - start - watch.overhead
        check = check or ResultCheck(
            application, result if first is None else first, settings.options
        )
        if not watch.forms:
            raise UsageError(
                f"run() passes no tensor to any module of the {application.name}.",
                "Pass the object that holds the models, and a function that uses it.",
            )
        check.require_repeated(result)
        converter.parts = len(watch.forms)
        new = [(key, form) for key, form in watch.forms.items() if key not in decisions]
        for key, form in sorted(new, key=lambda pair: -pair[1].seconds):
            decisions[key] = converter.decide(form, form.seconds / seconds)
            form.kept.clear()
        if not any(
            decisions[key].opens and not form.obstacle and form.site.has_parts for key, form in new
        ):
            return list(decisions.values()), check


def _drop_culprits(decisions: Sequence[Decision], converter: Converter, check: ResultCheck) -> None:
    """Those that change the application's result, and those that it never gets to use."""
    swaps = list(converter.swaps.values())
    culprits = check.culprits(swaps) if swaps else {}
    for decision in (each for each in decisions if each.variants):
        [swap] = (each for each in swaps if each.site is decision.form.site)
        if swap in culprits:
            why = f"With its engine, run() gives something else. {culprits[swap]}"
            converter.withdraw(decision, why)
        elif swap.last_fallback and not swap.has_served:
            why = f"Its engine takes no call of run(). {swap.last_fallback}"
            converter.withdraw(decision, why)
        elif swap.last_fallback:
            decision.notes.append(f"Some calls of run() go to PyTorch. {swap.last_fallback}")
    converter.release_unused()


def _report(
    application: Application,
    decisions: Sequence[Decision],
    settings: Settings,
    seconds: Any,
    check: ResultCheck,
    *,
    was_loaded: bool,
) -> ApplicationReport:
    parts = [
        Part(
            decision.form.site.title,
            type(decision.form.site.module).__name__,
            decision.form.count,
            decision.share,
            [variant.describe() for variant in decision.variants],
            [decision.refusal]
            if decision.refusal
            else [*decision.notes, *(each.note for each in decision.variants if each.note)],
        )
        for decision in decisions
    ]
    return ApplicationReport(
        application.name,
        settings.options.backend,
        parts,
        seconds_before=seconds[0],
        seconds_after=seconds[1],
        was_checked=check.compares,
        was_checked_by_call=check.is_by_call,
        was_loaded=was_loaded,
    )


def _warn_of_surprises(fast: Acceleration, overrides: Overrides) -> None:
    known = {name for engine in fast.engines.values() for name in engine.profiles[0].ranges}
    if not fast.engines:
        warnings.warn(f"Nothing was swapped.\n{fast.report}", FallbackWarning, stacklevel=3)
    elif unused := sorted(overrides.names - known):
        warnings.warn(f"profiles names {', '.join(unused)}, which no engine has.", stacklevel=3)
