"""Opens a bundle as an engine."""

from __future__ import annotations

import json
import os
from pathlib import Path

from bridge.bundle import folders, integrity, machine
from bridge.bundle.manifest import GRAPH_FILE, MANIFEST_FILE, PAGE_FILE, REPORT_FILE, Manifest
from bridge.bundle.state import read_state
from bridge.errors import BridgeError, BundleError, RunError, UsageError, summary
from bridge.options import BACKENDS, Options, device_index, require_choice, whole_number
from bridge.report import Report
from bridge.runtime import Backend, Engine, OnnxRuntimeBackend, TensorRTBackend, cuda

BundlePath = str | os.PathLike[str]


def load(
    path: BundlePath,
    backend: str = "tensorrt",
    *,
    device: int = 0,
    max_cuda_graphs: int = Options.max_cuda_graphs,
) -> Engine:
    """Open the folder that `export_and_build(output_dir=...)` wrote.

    A plan is executable code: load only bundles that you trust.
    """
    require_choice("backend", backend, BACKENDS)
    device = device_index(device)
    max_cuda_graphs = whole_number("max_cuda_graphs", max_cuda_graphs, 0)
    # A bundle that is replaced while we read it shows us files of both versions.
    while True:
        before = _version(path)
        try:
            folder = locate(path)
            manifest, report = checked(folder, with_graph=backend == "onnxruntime")
            if backend == "tensorrt":
                machine.require_libraries(folder, manifest)
            engine = open_engine(
                folder, manifest, report, backend, device=device, max_cuda_graphs=max_cuda_graphs
            )
        except (BridgeError, OSError):
            if _version(path) == before:
                raise
        else:
            if _version(path) == before:
                return engine
            engine.close()


def locate(path: BundlePath) -> Path:
    """The folder that holds the files of the bundle at `path`."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A bundle is named by its folder's path, not by a {type(path).__name__}.")
    return folders.current(Path(path).expanduser().absolute())


def checked(
    folder: Path, *, with_graph: bool = False, with_plans: bool = True
) -> tuple[Manifest, Report]:
    """Raises BundleError unless the bundle is whole. `with_graph` if the caller will open that."""
    manifest = Manifest.read(folder)
    needed = {
        name: checksum
        for name, checksum in manifest.files.items()
        if name != PAGE_FILE and (with_plans or not manifest.is_plan(name))
    }
    integrity.check_files(folder, needed)
    if with_graph:
        integrity.check_external_data(folder / GRAPH_FILE, needed)
    return manifest, Report.from_json(json.loads((folder / REPORT_FILE).read_bytes()))


def open_engine(
    folder: Path,
    manifest: Manifest,
    report: Report,
    backend: str = "tensorrt",
    *,
    device: int = 0,
    max_cuda_graphs: int = Options.max_cuda_graphs,
    caches_kernels: bool = True,
) -> Engine:
    """As `load`, for files that were just written or checked. Needs the graph and plans alone.

    A bundle that is still being made will hold its kernels itself, and needs none in the cache.
    """
    runner: Backend
    if backend == "onnxruntime":
        runner = OnnxRuntimeBackend(
            folder / GRAPH_FILE, manifest.signature, has_bfloat16=manifest.has_bfloat16
        )
    else:
        machine.make_ready(folder, manifest, device)
        try:
            runner = TensorRTBackend(
                folder,
                manifest.plans,
                manifest.signature,
                manifest.profiles,
                device=device,
                max_graphs=max_cuda_graphs,
                checked_files=manifest.files,
                buckets=manifest.buckets,
                caches_kernels=caches_kernels,
            )
        except BundleError as error:
            raise machine.refusal(folder, manifest, device, error) from error
        except OSError as error:
            raise BundleError(f"{folder} cannot be read. {summary(error)}") from error
    state = read_state(folder, manifest.signature)
    return Engine(manifest.signature, manifest.profiles, runner, report, folder, state)


def obstacle(path: BundlePath, device: int = 0) -> BridgeError | None:
    """Why the bundle's plans cannot run on this machine; None if they load on its GPU."""
    try:
        load(path, device=device).close()
    except BridgeError as error:
        return error
    if not cuda.device_count():
        return RunError("This machine has no NVIDIA GPU.", machine.ON_THE_CPU)
    return None


def _version(path: BundlePath) -> tuple[int, int] | None:
    try:
        status = (locate(path) / MANIFEST_FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
