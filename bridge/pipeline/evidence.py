"""Keeps the graph and inputs of a failed conversion, and tells the user how to reduce them."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import graph_fixes
from bridge import cache
from bridge.cache import ownership
from bridge.diagnose import tensor_files
from bridge.errors import BridgeError, BuildError, FixError, VerificationError
from bridge.export import Exported
from bridge.fix import chosen_passes, repair
from bridge.options import Options
from bridge.runtime import arrays
from bridge.verify.inputs import resized
from graph_fixes import Model
from graph_fixes.passes.engine import ENGINE_PASSES

# The newest failure is always kept; older ones go beyond either limit.
_MOST_KEPT = 5
_MOST_BYTES = 2 << 30


class Evidence:
    """Wraps the stages after the export, which set `fixed` and `final` as they get there."""

    def __init__(self, exported: Exported, options: Options) -> None:
        self.fixed: Model | None = None
        self.final: Model | None = None
        self._exported = exported
        self._options = options

    def __enter__(self) -> Evidence:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, FixError | BuildError | VerificationError):
            # A full disk, or a graph too broken to save, must not hide the error itself.
            with contextlib.suppress(Exception):
                if graphs := self._graphs(error):
                    command = shlex.join(self._keep(graphs, getattr(error, "inputs", None)))
                    advice = f"To narrow this down to a few nodes, for a bug report:\n  {command}"
                    error.advice = "\n".join(filter(None, [error.advice, advice]))

    def _graphs(self, error: BridgeError) -> dict[str, Model]:
        """The arguments of `reduce`, each with its graph."""
        exported, stage = self._exported.model, getattr(error, "stage", "")
        if stage == "export":
            # PyTorch alone is right here, and has no graph to cut.
            return {}
        fixed = (
            self.fixed
            or repair(self._exported, chosen_passes(self._options), self._options)[0].model
        )
        if stage.removeprefix("pass ") in (step.name for step in ENGINE_PASSES):
            return {"model.onnx": self.final or fixed}
        if stage.startswith("pass"):
            return {"before.onnx": exported, "model.onnx": fixed}
        if stage == "precision" and self.final is not None:
            return {"before.onnx": fixed, "model.onnx@emulated": self.final}
        return {"model.onnx": self.final or fixed}

    def _keep(self, graphs: dict[str, Model], inputs: Sequence[np.ndarray] | None) -> list[str]:
        exported, options = self._exported, self._options
        signature, profiles = exported.signature, exported.profiles
        if inputs is None:
            widest = max(profiles, key=lambda profile: profile.volume)
            inputs, profile = resized(signature, exported.example, widest.opt), widest
        else:
            sizes = signature.sizes([array.shape for array in inputs])
            profile = profiles[signature.choose_profile(sizes, profiles)]
        parent = cache.root() / "failures"
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
        try:
            for name, model in graphs.items():
                graph_fixes.save(model, folder / name.partition("@")[0])
            pairs = zip(signature.inputs, inputs, strict=True)
            feed = {spec.name: arrays.to_graph(array, spec) for spec, array in pairs}
            tensor_files.write_inputs(folder / "inputs.npz", [feed])
            ownership.mark(folder, os.listdir(folder))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        _forget_older(folder)
        words = ["onnx-bridge", "reduce", *(str(folder / name) for name in graphs)]
        words += ["--load-inputs", str(folder / "inputs.npz")] if feed else []
        for name, span in profile.ranges.items():
            words += ["--size", "{}={}:{}:{}".format(name, *span)]
        for name in options.skip_passes:
            words += ["--skip-pass", name]
        settings = {"--library": options.library, "--target-gpu": options.target_gpu}
        if options.tolerance:
            settings |= {
                "--rtol": str(options.tolerance.rtol),
                "--atol": str(options.tolerance.atol),
            }
        words += [word for flag, value in settings.items() if value for word in (flag, value)]
        return [*words, "-o", "reduced"]


def _forget_older(newest: Path) -> None:
    marked = {folder: ownership.marked_entries(folder) for folder in newest.parent.iterdir()}
    ours = {folder: entries for folder, entries in marked.items() if entries}
    older = sorted(set(ours) - {newest}, key=lambda folder: -folder.stat().st_mtime)
    size = 0
    for index, folder in enumerate([newest, *older]):
        size += sum(file.stat().st_size for file in folder.glob("*") if file.name in ours[folder])
        if index and (index >= _MOST_KEPT or size > _MOST_BYTES):
            ownership.remove(folder, ours[folder])
