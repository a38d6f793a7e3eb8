"""The things that can be compared: ONNX files, bundles, engines, saved outputs, and runners."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from polygraphy.backend.base import BaseRunner
from polygraphy.backend.onnxrt import OnnxrtRunner

from bridge import bundle, precision, shapes
from bridge.diagnose import feeds, tensor_files
from bridge.diagnose.contender import Contender, graph_feed
from bridge.diagnose.graph import ONNXRUNTIME, RUNTIMES, TENSORRT, Graph, GraphRunner, require_gpu
from bridge.diagnose.runners import EngineRunner
from bridge.diagnose.tensor_files import Feed
from bridge.errors import UsageError
from bridge.export import existing_file, from_onnx
from bridge.options import BACKENDS, Options, require_choice
from bridge.runtime import Engine
from bridge.runtime.onnxruntime_backend import open_session
from bridge.shapes import Profile, Range
from bridge.signature import Input, Signature
from graph_fixes import Model, floats, query, reading


class OnnxFile(Contender):
    runtime: str
    inputs: Sequence[Input]

    def __init__(self, source: Path | onnx.ModelProto, runtime: str, options: Options) -> None:
        title = str(source) if isinstance(source, Path) else source.graph.name
        super().__init__(title if runtime == ONNXRUNTIME else f"{title}@{runtime}")
        self.source, self.runtime, self.options = source, runtime, options
        self.model = from_onnx.load(source)
        self.precision = precision.precision_of(self.model)
        dims = from_onnx.input_dims(self.model)
        self.inputs = tuple(
            Input(t.name, t.dtype.name, t.dtype.name, (*dims[t.name],))
            for t in self.model.graph.inputs
        )

    def files(self) -> list[Path]:
        return reading.files_of(self.source) if isinstance(self.source, Path) else []

    def runner(self, calls: Sequence[Feed]) -> BaseRunner:
        is_plain = query.BFLOAT16 not in floats.float_types(self.model)
        if self.runtime == ONNXRUNTIME and isinstance(self.source, Path) and is_plain:
            # The very file, so that a fault in how we read it would show.
            return OnnxrtRunner(open_session(self.source), self.name)
        return GraphRunner(self.graph(*calls), self.name)

    def graph(self, feed: Feed, *others: Feed) -> Graph:
        """TensorRT gets the profile that was given, widened to hold the calls."""
        calls = [self.fitted(call) for call in (feed, *others)]
        seen = [feeds.sizes_of(self.inputs, call) for call in calls]
        ranges = {}
        for name, size in seen[0].items():
            low, opt, high = self.profiles[0].ranges[name] if self.profiles else (size,) * 3
            values = [low, high, *(sizes[name] for sizes in seen)]
            ranges[name] = min(values), opt, max(values)
        own = graph_ranges(self.model, self.inputs, Profile(ranges))
        return Graph(self.model, self.runtime, calls[0], own, self.options)


class Bundle(Contender):
    runtime: str
    inputs: Sequence[Input]
    signature: Signature

    def __init__(self, source: Engine | Path, runtime: str, options: Options) -> None:
        path = source.path if isinstance(source, Engine) else source
        if path is None:
            raise UsageError("This engine has no bundle; wrap it in bridge.diagnose.EngineRunner.")
        title = source.report.model if isinstance(source, Engine) else source
        super().__init__(f"{title}@{runtime}")
        require_choice("A bundle's runtime", runtime, BACKENDS)
        self.source, self.runtime, self.options = source, runtime, options
        self.folder = bundle.locate(path)
        self.manifest, report = bundle.checked(self.folder, with_graph=True)
        self.signature, self.profiles = self.manifest.signature, self.manifest.profiles
        self.inputs, self.precision = self.signature.inputs, report.precision
        self.tolerance = self.manifest.tolerance

    def examples(self) -> list[Feed]:
        count, names = len(self.manifest.cases), [spec.name for spec in self.inputs]
        cases = (bundle.read_case(self.folder, self.manifest, i)[0] for i in range(count))
        return [dict(zip(names, case, strict=True)) for case in cases]

    def files(self) -> list[Path]:
        return [self.folder]

    def runner(self, calls: Sequence[Feed]) -> BaseRunner:
        if self.runtime == TENSORRT:
            require_gpu()
        is_open = isinstance(self.source, Engine) and self.source.backend.name == self.runtime
        return EngineRunner(self.source if is_open else self.folder, self.runtime, self.name)

    def graph(self, feed: Feed) -> Graph:
        """Its pieces are built as the bundle's plan was."""
        feed, manifest = self.fitted(feed), self.manifest
        sizes = self.signature.sizes([array.shape for array in feed.values()])
        profile = self.profiles[self.signature.choose_profile(sizes, self.profiles)]
        model = from_onnx.load(self.folder / bundle.GRAPH_FILE)
        skipped = (*self.options.skip_passes, *manifest.skip_passes)
        options = replace(self.options, library=manifest.plans[0].library, skip_passes=skipped)
        ranges = graph_ranges(model, self.inputs, profile)
        return Graph(model, self.runtime, graph_feed(feed, self.inputs), ranges, options)


class Saved(Contender):
    def __init__(self, name: str, path: Path, outputs: list[Feed]) -> None:
        super().__init__(name)
        self.path, self.outputs = path, outputs

    def files(self) -> list[Path]:
        return [self.path]

    def run(self, calls: Sequence[Feed]) -> list[Feed]:
        if calls and len(calls) != len(self.outputs):
            raise UsageError(
                f"{self.name} holds {len(self.outputs)} calls, but the inputs are {len(calls)}."
            )
        return self.outputs


def open_contenders(models: Sequence[Any], options: Options) -> list[Contender]:
    """A file of Polygraphy's outputs gives one for each of its runners."""
    contenders = [contender for model in models for contender in _open(model, options)]
    for index, contender in enumerate(contenders):
        contender.twin = next((other for other in contenders if other.signature), None)
        if contender.name in (earlier.name for earlier in contenders[:index]):
            contender.name = f"{contender.name} ({index + 1})"
    return contenders


def with_counterpart(contenders: Sequence[Contender], options: Options) -> list[Contender]:
    """A lone bundle or ONNX file stands for its graph on onnxruntime and on TensorRT."""
    if len(contenders) > 1:
        return list(contenders)
    if not isinstance(lone := contenders[0], OnnxFile | Bundle):
        raise UsageError(f"{lone.name} needs something to be compared with.")
    if lone.runtime == TENSORRT:
        return [type(lone)(lone.source, ONNXRUNTIME, options), lone]  # type: ignore[arg-type]
    return [lone, type(lone)(lone.source, TENSORRT, options)]  # type: ignore[arg-type]


def split_runtime(name: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The two parts of a name such as model.onnx@tensorrt."""
    path, _, runtime = os.fspath(name).rpartition("@")
    if path and runtime in RUNTIMES and not Path(name).exists():
        return Path(path).expanduser(), runtime
    return Path(name).expanduser(), None


def graph_ranges(model: Model, inputs: Sequence[Input], profile: Profile) -> dict[str, Range]:
    """The profile, by the graph's own spelling of each size."""
    return {
        own: profile.range_of(dim)
        for tensor, spec in zip(model.graph.inputs, inputs, strict=True)
        for own, dim in zip(tensor.shape, spec.shape, strict=False)
        if isinstance(own, str) and set(shapes.names_in([dim])) <= set(profile.ranges)
    }


def _open(model: Any, options: Options) -> list[Contender]:
    if isinstance(model, Contender):
        return [model]
    if isinstance(model, Engine):
        return [Bundle(model, model.backend.name, options)]
    if isinstance(model, onnx.ModelProto):
        return [OnnxFile(model, ONNXRUNTIME, options)]
    if isinstance(model, BaseRunner) and not hasattr(model, "example"):
        return [Contender(model.name, model)]
    if isinstance(model, str | os.PathLike):
        path, runtime = split_runtime(model)
        is_folder_of_outputs = path.is_dir() and any(path.glob("[0-9]*.json"))
        if path.suffix.lower() in (".npz", ".json") or is_folder_of_outputs:
            runs = tensor_files.read_outputs(path)
            return [
                Saved(f"{path}:{n}" if len(runs) > 1 else str(path), path, runs[n]) for n in runs
            ]
        if path.is_dir():
            return [Bundle(path, runtime or TENSORRT, options)]
        model = existing_file(path)
        if path.suffix.lower() != ".pt2":
            return [OnnxFile(path, runtime or ONNXRUNTIME, options)]
    from bridge.diagnose.torch_contender import TorchModel

    return [TorchModel(model, options)]
