"""Writes a reduced failure as files that need no part of this project."""

from __future__ import annotations

import pprint
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import onnx_ir as ir

import graph_fixes
from bridge import trt
from bridge.builder.parser_copy import respell
from bridge.diagnose import tensor_files
from bridge.diagnose.graph import TENSORRT, Graph, for_the_builder
from bridge.diagnose.tensor_files import PathLike
from bridge.errors import BridgeError, UsageError
from bridge.options import Tolerance

# The script's last line when it has shown the failure.
_SHOWN = "FAILURE REPRODUCED"


@dataclass(frozen=True)
class Files:
    model: Path
    # For a mismatch, unless the reference is the same graph.
    reference: Path
    inputs: Path
    script: Path

    def written(self) -> list[Path]:
        return [path for path in asdict(self).values() if path.exists()]


def files_for(output: PathLike, read: Sequence[Any]) -> Files:
    """Refuses names that would replace anything but an earlier reduction."""
    path = Path(output).expanduser()
    names = ("reference.onnx", "inputs.npz", "reproduce.py")
    if path.suffix.lower() == ".onnx":
        files = Files(path, *(path.with_name(f"{path.stem}_{name}") for name in names))
    else:
        files = Files(path / "model.onnx", *(path / name for name in names))
    tensor_files.require_distinct(list(asdict(files).values()), read)
    is_ours = files.script.is_file() and _SHOWN.encode() in files.script.read_bytes()
    if files.written() and not is_ours:
        raise UsageError(f"{files.written()[0]} exists already; choose another output.")
    return files


def write(files: Files, reference: Graph | None, other: Graph, tolerance: Tolerance) -> bool:
    """Returns whether the script, run by itself, shows the failure."""
    try:
        files.model.parent.mkdir(parents=True, exist_ok=True)
        files.reference.unlink(missing_ok=True)
        case: dict[str, Any] = {"model": _write_graph(other, files.model), "reference": None}
        if reference is not None:
            case["reference"] = _write_graph(reference, files.reference)
            if files.reference.read_bytes() == files.model.read_bytes():
                files.reference.unlink()
                case["reference"]["file"] = files.model.name
        tensor_files.write_inputs(files.inputs, [{**(reference or other).feed, **other.feed}])
        case |= {"inputs": files.inputs.name, **asdict(tolerance)}
        template = resources.files(__package__).joinpath("reproduce_script.py").read_text()
        filled = f"CASE: dict = {pprint.pformat(case, sort_dicts=False, compact=True)}"
        files.script.write_text(template.replace("CASE: dict = {}", filled), encoding="utf-8")
    except OSError as error:
        raise BridgeError(f"{files.model} cannot be written: {error.strerror}.") from error
    command = [sys.executable, str(files.script.absolute())]
    try:
        ran = subprocess.run(command, capture_output=True, timeout=other.options.build_timeout)
    except subprocess.TimeoutExpired:
        return True
    return _SHOWN.encode() in ran.stdout or ran.returncode < 0


def _write_graph(graph: Graph, path: Path) -> dict[str, Any]:
    model = graph.prepared()
    if graph.runtime == TENSORRT:
        model = for_the_builder(graph, model)[0].model
    # Lines of the user's source have no place in a public report.
    model.origins.clear()
    model.header = ir.Model(model.header.graph, ir_version=model.header.ir_version)
    graph_fixes.save(model, path, one_file=True)
    if graph.runtime != TENSORRT:
        return {"file": path.name, "runtime": "onnxruntime"}
    saved = ir.load(path)
    respell(saved)
    ir.save(saved, path)
    spans = graph.spans().items()
    return {
        "file": path.name,
        "runtime": trt.choose(graph.options.library),
        "min_opt_max": {name: [[s[i] for s in axes] for i in range(3)] for name, axes in spans},
    }
