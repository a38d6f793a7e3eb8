"""On the machine that will serve a bundle: proving its plans there, or making new ones."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bridge import bundle, cache, shapes, trt
from bridge.bundle import machine
from bridge.bundle.read import BundlePath
from bridge.bundle.write import copy_files, verifications, writing
from bridge.deploy.checks import check_buckets, check_cases
from bridge.errors import BundleError, RunError, VerificationError
from bridge.options import BACKENDS, Options, require_choice
from bridge.report import FAILED, NOT_RUN, Check, Report
from bridge.report.records import ON_THE_GPU
from bridge.runtime import cuda
from bridge.verify.graph_runner import lacks_kernel
from bridge.verify.padded_runs import without_buckets

_NO_CASES = "the bundle holds no reference cases"


def verify_bundle(
    path: BundlePath, backend: str = "tensorrt", *, device: int = 0, record: bool = False
) -> Report:
    """Check a bundle's files, and its engine against the reference cases that it carries.

    Returns a report of this machine's checks, or raises VerificationError. With no GPU the graph
    is checked and the engine is recorded as not run, so ask `report.passed("engine")`.
    The bundle is only read, unless `record` asks to keep the result and the kernels in it.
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

    def parts_in(whole: Path) -> list[Report]:
        return [
            verify_bundle(whole / part, backend, device=device, record=record)
            for part in manifest.parts
        ]

    if not record:
        return _joined(_check(folder, manifest, report, backend, device), parts_in(folder))
    with cache.Workspace() as copy, writing(copy):
        copy_files(folder, manifest.files, copy)
        found = _check(copy, manifest, report, backend, device, keep_kernels=True)
        parts = parts_in(copy)
        _publish(copy, manifest, report, found, _as_path(path))
    return _joined(found, parts)


def rebuild_bundle(
    path: BundlePath, output_dir: BundlePath | None = None, *, options: Options | None = None
) -> Report:
    """Make plans from a bundle's graph with this machine's TensorRT, and check them.

    The bundle is replaced, or written to `output_dir`, only if no check fails. Its old plans may
    be damaged or missing. Returns a report of this machine's checks.
    """
    from bridge.deploy.plans import make_plans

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
        parts = [rebuild_bundle(folder / p, copy / p, options=options) for p in manifest.parts]
        options = replace(options, skip_passes=(*manifest.skip_passes, *options.skip_passes))
        manifest = make_plans(copy, manifest, report, options)
        seconds = time.perf_counter() - start
        # What was shown about the old plans says nothing about these.
        manifest = replace(
            manifest,
            plugins=bundle.keep_plugins(plugins, copy),
            target_gpu=bundle.gpu_target(library.name, options.target_gpu, device),
            tolerance=options.tolerance or manifest.tolerance,
            verified=tuple(entry for entry in manifest.verified if entry.stage not in ON_THE_GPU),
        )
        report.checks = [check for check in report.checks if check.stage not in ON_THE_GPU]
        report.gpu = None
        report.notes = list(dict.fromkeys([*report.notes, *trt.cautions(options)]))
        found = _check(copy, manifest, report, "tensorrt", device, keep_kernels=True)
        found.seconds = {"build": seconds, **found.seconds}
        _publish(copy, manifest, report, found, destination)
    return _joined(found, parts)


def _is_made_anew(name: str, manifest: bundle.Manifest) -> bool:
    return manifest.is_plan(name) or name in manifest.plugins or manifest.is_in_part(name)


def _joined(own: Report, parts: Sequence[Report]) -> Report:
    return replace(own, checks=[check for each in (own, *parts) for check in each.checks])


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
        with bundle.open_engine(
            folder, manifest, report, runs_on, device=device, caches_kernels=not keep_kernels
        ) as engine:
            run = without_buckets(engine) if has_gpu and manifest.buckets else engine.run
            found.checks = check_cases(folder, manifest, stage, run)
            found.checks += check_buckets(folder, manifest, engine) if has_gpu else []
            if has_gpu and keep_kernels:
                engine.on_gpu.save_kernels(folder)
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
    what = (
        f"On {report.gpu} the engine" if failed.stage in ON_THE_GPU else "On onnxruntime the graph"
    )
    error = VerificationError(
        f"{what} differs from {report.reference} at {shapes.describe(failed.sizes)}. {failed.note}",
        "Do not serve it here. `onnx-bridge compare BUNDLE --per-layer` finds where the engine "
        "leaves its graph; a wider precision or another TensorRT release may mend it.",
    )
    error.stage = "engine" if failed.stage in ON_THE_GPU else "export"
    raise error


def _publish(
    copy: Path, manifest: bundle.Manifest, report: Report, found: Report, destination: Path
) -> None:
    """The manifest lists every machine's checks. The report shows the latest of the engine."""
    if found.passed("engine") or not any(check.stage == "engine" for check in report.checks):
        earlier = [check for check in report.checks if check.stage not in ON_THE_GPU]
        latest = [check for check in found.checks if check.stage in ON_THE_GPU]
        report = replace(report, gpu=found.gpu, checks=[*earlier, *latest])
    verified = tuple(dict.fromkeys([*manifest.verified, *verifications(manifest, found)]))
    bundle.seal(copy, replace(manifest, verified=verified), report)
    bundle.publish(copy, destination, keep_others=True)


def _as_path(path: BundlePath) -> Path:
    return Path(path).expanduser()
