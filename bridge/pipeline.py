"""export, fix, precision, build, verify, bundle: the whole conversion, in order."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import graph_fixes
from bridge import bundle, cache, trt
from bridge import precision as precisions
from bridge.build import BuildJob
from bridge.errors import UsageError
from bridge.export import Request, export
from bridge.fix import chosen_passes, fix
from bridge.options import Options, require_choice
from bridge.progress import Stages
from bridge.report import Report
from bridge.runtime import Engine, cuda
from bridge.verify import Verifier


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
    options = options or Options()
    destination = None if output_dir is None else Path(output_dir).expanduser()
    library = _check_arguments(precision, destination, options)
    passes = chosen_passes(options)
    stages = Stages(verbose=options.verbose)
    workspace = cache.Workspace()
    folder = workspace.path

    with stages("export", "exporting to ONNX"):
        exported = export(model, Request(args, kwargs, dynamic_shapes, profiles, library.opset))
    report = Report(
        exported.name, exported.reference_name, notes=exported.notes, seconds=stages.seconds
    )
    verifier = Verifier(exported, make_inputs, options.tolerance, report)
    device = options.device if options.device is not None else exported.device or 0

    with stages("fix", "repairing the graph"):
        fixed = fix(exported, passes, options)
        report.passes = fixed.records

    with stages("precision", "converting the precision"):
        final = graph_fixes.clone(fixed.model)
        if precision is not None:
            precisions.apply(final, precision)
        report.precision = precisions.precision_of(final)
        was_converted = report.precision != precisions.precision_of(fixed.model)
        graph_fixes.save(final, folder / bundle.GRAPH_FILE)

    every_profile = dict(enumerate(exported.profiles))
    with BuildJob(
        folder / bundle.GRAPH_FILE, folder / "model.plan", fixed.signature, every_profile, options
    ) as job:
        if options.verify:
            with stages("verify", "checking the graph on onnxruntime"):
                verifier.check_graph(fixed.model, fixed.signature, fixed.target, passes)
                if was_converted and not cuda.device_count():
                    verifier.check_precision(final, fixed.signature)
        with stages("build", "building the TensorRT engine"):
            plan = job.result()

    manifest = bundle.Manifest(
        fixed.signature, tuple(exported.profiles), (plan,), precisions.has_bfloat16(final)
    )
    bundle.finish(folder, manifest, report)
    with stages("verify", "checking the engine"):
        engine = bundle.load(folder, device=device, max_cuda_graphs=options.max_cuda_graphs)
        if options.verify:
            verifier.check_engine(engine, final, was_converted=was_converted)

    bundle.finish(folder, manifest, report)
    if destination is not None:
        bundle.publish(folder, destination)
    if options.backend != engine.backend.name:
        engine.close()
        engine = bundle.load(destination or folder, options.backend)
    engine.report = report
    if destination is None:
        # The bundle lives as long as its engine.
        weakref.finalize(engine, workspace.__exit__)
    else:
        engine.path = destination.absolute()
        workspace.remove()
    return engine


def _check_arguments(
    precision: str | None, destination: Path | None, options: Options
) -> trt.Library:
    """Refuse what would otherwise fail after the work is done."""
    if not isinstance(options, Options):
        raise UsageError("options must be a bridge.Options, such as Options(verbose=True).")
    require_choice("precision", precision, precisions.PRECISIONS)
    if destination is not None:
        bundle.check_destination(destination)
    library = trt.library(trt.choose(options.library))
    if options.target_gpu:
        library.compute_capability(options.target_gpu)
    return library
