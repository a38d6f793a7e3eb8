"""On the machine that will serve a bundle: proving its plans there, or making new ones."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from bridge import bundle, cache, shapes, trt
from bridge.bundle import machine
from bridge.bundle.read import BundlePath
from bridge.bundle.write import copy_files, verifications, writing
from bridge.deploy.checks import check_cases
from bridge.errors import BundleError, RunError, VerificationError
from bridge.options import BACKENDS, Options, require_choice
from bridge.report import FAILED, NOT_RUN, Check, Report
from bridge.runtime import cuda
from bridge.verify.graph_runner import lacks_kernel

_NO_CASES = "the bundle holds no reference cases"


def verify_bundle(
    path: BundlePath, backend: str = "tensorrt", *, device: int = 0, record: bool = False
) -> Report:
    """Check a bundle's files, and its engine against the reference cases that it carries.

    Returns a report of this machine's checks, or raises VerificationError. With no GPU the graph
    is checked and the engine is recorded as not run, so ask `report.passed("engine")`.
    The bundle is only read, unless `record` asks to note the result in it.
    """
    require_choice("backend", backend, BACKENDS)
    folder = bundle.locate(path)
    manifest, report = bundle.checked(folder, with_graph=True)
    if not manifest.cases:
        raise BundleError(
            f"{folder} cannot be verified: {_NO_CASES}.",
            "Build it again with verification on, from inputs that the model accepts.",
        )
    if backend == "tensorrt":
        machine.require_libraries(folder, manifest)
    found = _check(folder, manifest, report, backend, device)
    if record:
        with cache.Workspace() as copy, writing(copy):
            copy_files(folder, manifest.files, copy)
            _publish(copy, manifest, report, found, _as_path(path))
    return found


def rebuild_bundle(
    path: BundlePath, output_dir: BundlePath | None = None, *, options: Options | None = None
) -> Report:
    """Make plans from a bundle's graph with this machine's TensorRT, and check them.

    The bundle is replaced, or written to `output_dir`, only if no check fails. Its old plans may
    be damaged or missing. Returns a report of this machine's checks.
    """
    from bridge.builder.plans import building
    from graph_fixes import PASSES

    options = options or Options()
    device = options.device or 0
    folder, destination = bundle.locate(path), _as_path(output_dir or path)
    manifest, report = bundle.checked(folder, with_graph=True, with_plans=False)
    if destination.resolve() != _as_path(path).resolve():
        bundle.check_destination(destination)
    plugins = options.plugins or tuple(folder / name for name in manifest.plugins)
    options = replace(options, plugins=plugins)
    library = trt.for_building(options)
    start = time.perf_counter()
    with writing(cache.root()), cache.Workspace() as copy:
        copy_files(
            folder, [name for name in manifest.files if not _is_made_anew(name, manifest)], copy
        )
        graph = copy / bundle.GRAPH_FILE
        options = replace(options, skip_passes=(*manifest.skip_passes, *options.skip_passes))
        # The graph was mended for the release that built it, and this one may have other faults.
        first = [step for step in PASSES if step.fault]
        signature, profiles = manifest.signature, manifest.profiles
        with building(graph, copy, signature, profiles, options, first) as finished:
            plans = finished()
        seconds = time.perf_counter() - start
        # What was shown about the old plans says nothing about these.
        manifest = replace(
            manifest,
            plans=plans,
            plugins=bundle.keep_plugins(plugins, copy),
            target_gpu=bundle.gpu_target(library.name, options.target_gpu, device),
            tolerance=options.tolerance or manifest.tolerance,
            verified=tuple(entry for entry in manifest.verified if entry.stage != "engine"),
        )
        report.checks = [check for check in report.checks if check.stage != "engine"]
        report.gpu = None
        report.notes = list(dict.fromkeys([*report.notes, *trt.cautions(options)]))
        found = _check(copy, manifest, report, "tensorrt", device, keep_kernels=True)
        found.seconds = {"build": seconds, **found.seconds}
        _publish(copy, manifest, report, found, destination)
    return found


def _is_made_anew(name: str, manifest: bundle.Manifest) -> bool:
    return manifest.is_plan(name) or name in manifest.plugins


def _check(
    folder: Path,
    manifest: bundle.Manifest,
    report: Report,
    backend: str,
    device: int,
    *,
    keep_kernels: bool = False,
) -> Report:
    start = time.perf_counter()
    found = replace(report, gpu=None, checks=[], notes=[], seconds={})
    has_gpu = backend == "tensorrt" and cuda.device_count() > 0
    stage, runs_on = ("engine", "tensorrt") if has_gpu else ("graph", "onnxruntime")
    try:
        with bundle.open_engine(folder, manifest, report, runs_on, device=device) as engine:
            found.checks = check_cases(folder, manifest, stage, engine.run)
            if has_gpu and keep_kernels:
                engine.backend.save_kernels(folder)
    except RunError as error:
        if not lacks_kernel(error):
            raise
        found.checks = [Check(stage, {}, NOT_RUN, note=error.cause)]
    if has_gpu:
        found.gpu = cuda.device(device).name
    if not manifest.cases:
        found.checks = [Check("engine", {}, NOT_RUN, note=_NO_CASES)]
    elif backend == "tensorrt" and not has_gpu:
        why = "this machine has no GPU"
        found.checks += [Check("engine", case.sizes, NOT_RUN, note=why) for case in manifest.cases]
    found.seconds = {"verify": time.perf_counter() - start}
    _raise_failure(found)
    return found


def _raise_failure(report: Report) -> None:
    failed = next((check for check in report.checks if check.status == FAILED), None)
    if failed is None:
        return
    what = f"On {report.gpu} the engine" if failed.stage == "engine" else "On onnxruntime the graph"
    error = VerificationError(
        f"{what} differs from {report.reference} at {shapes.describe(failed.sizes)}. {failed.note}",
        "Do not serve it here. `onnx-bridge compare BUNDLE --per-layer` finds where the engine "
        "leaves its graph; a wider precision or another TensorRT release may mend it.",
    )
    error.stage = "engine" if failed.stage == "engine" else "export"
    raise error


def _publish(
    copy: Path, manifest: bundle.Manifest, report: Report, found: Report, destination: Path
) -> None:
    """The manifest lists every machine's checks. The report shows the latest of the engine."""
    if found.passed("engine") or not any(check.stage == "engine" for check in report.checks):
        earlier = [check for check in report.checks if check.stage != "engine"]
        latest = [check for check in found.checks if check.stage == "engine"]
        report = replace(report, gpu=found.gpu, checks=[*earlier, *latest])
    verified = tuple(dict.fromkeys([*manifest.verified, *verifications(manifest, found)]))
    bundle.seal(copy, replace(manifest, verified=verified), report)
    bundle.publish(copy, destination, keep_others=True)


def _as_path(path: BundlePath) -> Path:
    return Path(path).expanduser()
