"""Opens a bundle as an engine."""

from __future__ import annotations

import json
import os
from pathlib import Path

from bridge.bundle.manifest import GRAPH_FILE, REPORT_FILE, Manifest
from bridge.errors import BundleError, summary
from bridge.options import BACKENDS, Options, require_choice
from bridge.report import Report
from bridge.runtime import Backend, Engine, OnnxRuntimeBackend, TensorRTBackend


def load(
    path: str | os.PathLike[str],
    backend: str = "tensorrt",
    *,
    device: int = 0,
    max_cuda_graphs: int = Options.max_cuda_graphs,
) -> Engine:
    """Open the folder that `export_and_build(output_dir=...)` wrote.

    A plan is executable code: load only bundles that you trust.
    """
    require_choice("backend", backend, BACKENDS)
    folder = Path(path).expanduser().absolute()
    manifest = Manifest.read(folder)
    runner: Backend
    try:
        report = Report.from_json(json.loads((folder / REPORT_FILE).read_bytes()))
        if backend == "onnxruntime":
            runner = OnnxRuntimeBackend(
                folder / GRAPH_FILE, manifest.signature, has_bfloat16=manifest.has_bfloat16
            )
        else:
            runner = TensorRTBackend(
                folder,
                manifest.plans,
                manifest.signature,
                manifest.profiles,
                device=device,
                max_graphs=max_cuda_graphs,
            )
    except (OSError, json.JSONDecodeError, KeyError) as error:
        raise BundleError(
            f"{folder} is damaged. {summary(error)}", "Copy or build the bundle again."
        ) from error
    return Engine(manifest.signature, manifest.profiles, runner, report, folder)
