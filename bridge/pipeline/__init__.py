"""export, fix, precision, build, verify, bundle: the whole conversion, in order."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge import bundle, cache, trt
from bridge import precision as precisions
from bridge.builder.buckets.choice import require_known_sizes
from bridge.errors import UsageError
from bridge.export import Request, export
from bridge.export.collector import collector_paused
from bridge.fix import chosen_passes, fix
from bridge.fix.dispensable import without_failing_passes
from bridge.options import Options, require_choice
from bridge.pipeline import choice
from bridge.pipeline.attempt import Attempts, Candidate, OwnPlans
from bridge.pipeline.evidence import Evidence
from bridge.pipeline.reuse import Entry
from bridge.report import Report, Side
from bridge.report.progress import Stages
from bridge.runtime import Engine
from bridge.runtime.plan import MissingKernelError
from bridge.verify import Verifier

_THIS_GPU_ALONE = "The plan is for this kind of GPU alone: one for all kinds lacked a kernel here."


def export_and_build(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    profiles: Any = None,
    make_inputs: Callable[..., Any] | None = None,
    precision: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    options: Options | None = None,
) -> Engine:
    """Convert a model to a TensorRT engine that is checked against it, or raise a BridgeError.

    Args:
        model: An nn.Module, fx GraphModule or ExportedProgram, or the path of a .pt2 or .onnx file.
        args: The positional arguments of one example call.
        kwargs: Its keyword arguments.
        dynamic_shapes: Parallel to `args`, or a dict by argument name: `{axis: size}` for a tensor.
        profiles: Size name to `(min, opt, max)` or to one integer; or a list of such dicts.
        make_inputs: `f(**sizes) -> args` for verification, in place of the cut or tiled example.
        precision: None (as the model is), "fp32", "fp16", "bf16" or "auto".
        output_dir: Where to write the bundle, for `bridge.load`.
        options: The rarer settings.
    """
    options = Options() if options is None else options
    request = Request(args, kwargs, dynamic_shapes, profiles, options=options)
    return convert(model, request, make_inputs, precision, output_dir)


def convert(
    model: Any,
    request: Request,
    make_inputs: Callable[..., Any] | None,
    precision: str | None,
    output_dir: str | os.PathLike[str] | None = None,
    own_plans: OwnPlans | None = None,
) -> Engine:
    """`own_plans` hears of each graph ahead of its build, and not of one from the cache."""
    if not isinstance(output_dir, str | os.PathLike | None):
        raise UsageError(f"output_dir is {output_dir!r}; give a folder's path.")
    destination = None if output_dir is None else Path(output_dir).expanduser()
    options = request.options
    request = replace(request, opset=_check_arguments(precision, destination, options).opset)
    stages = Stages(verbose=options.verbose)
    with stages("cache", "looking for an earlier result"):
        entry = Entry(model, request, (make_inputs, precision, own_plans is None), options)
        restored = entry.restore()
    if restored is not None:
        restored[1].report.warn_if_unverified(depth=2)
        return _deliver(*restored, destination, options, model)
    # The collector catches up once the builder is at work, where that costs no time.
    with collector_paused() as resume:
        workspace, engine = _convert(
            model, request, make_inputs, precision, stages, resume, own_plans
        )
    with stages("cache", "keeping the result"):
        entry.save(workspace.path)
    engine.report.warn_if_unverified(depth=2)
    return _deliver(workspace, engine, destination, options, model)


def _convert(
    model: Any,
    request: Request,
    make_inputs: Callable[..., Any] | None,
    precision: str | None,
    stages: Stages,
    on_building: Callable[[], None],
    own_plans: OwnPlans | None,
) -> tuple[cache.Workspace, Engine]:
    """A finished bundle in a working folder, and its engine."""
    options = request.options
    chosen_passes(options)  # A wrong name is refused before the export.
    with stages("export", "exporting to ONNX"):
        exported = export(model, request)
    require_known_sizes(options, exported.profiles)
    if options.device is None:
        options = replace(options, device=exported.device)

    verifier = Verifier(exported, make_inputs, options.tolerance, options.check_sizes)

    def checked(options: Options, notes: list[str]) -> Candidate:
        passes = chosen_passes(options)
        report = Report(exported.name, exported.reference_name, notes=[*exported.notes, *notes])
        report.seconds = stages.seconds
        report.sides = [Side(side.condition, list(side.origins)) for side in exported.sides]
        report.unserved = [each.condition for each in exported.signature.rejections]
        report.notes += trt.cautions(options)
        with Evidence(exported, options) as evidence:
            with stages("fix", "repairing the graph"):
                fixed = fix(exported, passes, options)
            evidence.fixed, report.passes = fixed.model, fixed.records
            report.notes += fixed.notes

            # Precision, build and verify; more than once where a precision needs a search.
            attempts = Attempts(
                exported, fixed, passes, verifier, report, options, stages, evidence, on_building
            )
            return choice.best(replace(attempts, own_plans=own_plans), precision)

    try:
        best = without_failing_passes(checked, options)
    except MissingKernelError:
        if options.target_gpu:
            raise
        exported.notes.append(_THIS_GPU_ALONE)
        best = without_failing_passes(checked, replace(options, target_gpu="current"))
    with stages("bundle", "writing the bundle"):
        best.engine.on_gpu.save_kernels(best.workspace.path)
        bundle.finish(best.workspace.path, best.manifest, best.engine.report, verifier.cases)
    return best.workspace, best.engine


def _deliver(
    workspace: cache.Workspace,
    engine: Engine,
    destination: Path | None,
    options: Options,
    model: Any,
) -> Engine:
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(workspace)
        if destination is not None:
            bundle.publish(folder, destination)
            folder = engine.path = destination.absolute()
        if options.backend != engine.backend.name:
            engine.close()
            engine = bundle.open_engine(
                folder, bundle.Manifest.read(folder), engine.report, options.backend
            )
        if destination is None:
            # The bundle lives as long as its engine.
            weakref.finalize(engine, cleanup.pop_all().close)
    engine.config = getattr(model, "config", None)
    return engine


def _check_arguments(
    precision: str | None, destination: Path | None, options: Options
) -> trt.Library:
    """Refuse what would otherwise fail after the work is done."""
    if not isinstance(options, Options):
        raise UsageError("options must be a bridge.Options, such as Options(verbose=True).")
    require_choice("precision", precision, precisions.PRECISIONS)
    if precision == "auto" and not options.verify:
        raise UsageError('precision="auto" chooses by the checks, so it needs verify=True.')
    if destination is not None:
        bundle.check_destination(destination)
    return trt.for_building(options)
