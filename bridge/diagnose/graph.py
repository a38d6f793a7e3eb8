"""A graph with its inputs and its runtime, of which any piece can be run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from polygraphy.backend.onnxrt import OnnxrtRunner

import graph_fixes
from bridge import cache
from bridge.builder.engine_graph import EngineGraph, engine_graph
from bridge.builder.job import BuildJob
from bridge.diagnose import pieces
from bridge.diagnose.runners import FlatRunner
from bridge.diagnose.tensor_files import Feed
from bridge.errors import RunError, summary
from bridge.export import boundary
from bridge.nesting import Tree
from bridge.options import Options
from bridge.report import Report
from bridge.runtime import Engine, PlanFile, TensorRTBackend, cuda
from bridge.runtime.onnxruntime_backend import open_session
from bridge.shapes import Profile, Range
from bridge.signature import Input, Output, Signature
from graph_fixes import Model, Origin, floats, query

# onnxruntime computes half precision in float32; "emulated" rounds every result to its type.
TENSORRT, ONNXRUNTIME, EMULATED = RUNTIMES = "tensorrt", "onnxruntime", "emulated"


@dataclass(frozen=True)
class Graph:
    model: Model
    runtime: str
    feed: Feed
    # By the graph's own name for a dynamic size. One that is not listed is pinned to the feed's.
    ranges: Mapping[str, Range] = field(default_factory=dict)
    options: Options = field(default_factory=Options)

    def piece(self, outputs: Sequence[str], given: Feed | None = None) -> Graph:
        model = pieces.cut(self.model, outputs, given or {}, self.ranges)
        values = {**self.feed, **(given or {})}
        return replace(self, model=model, feed={t.name: values[t.name] for t in model.graph.inputs})

    def pinned(self) -> Graph:
        """With the feed's shapes written into the inputs."""
        model = graph_fixes.clone(self.model)
        for tensor in model.graph.inputs:
            tensor.shape = list(self.feed[tensor.name].shape)
        return replace(self, model=model, ranges={})

    def prepared(self) -> Model:
        """The graph as its runtime is given it."""
        model = graph_fixes.clone(self.model)
        if self.runtime == TENSORRT:
            inputs = [tensor.name for tensor in model.graph.inputs]
            outputs = [f"{t.name}_out" if t.name in inputs else t.name for t in model.graph.outputs]
            boundary.name_boundary(model, inputs, outputs)
            boundary.make_bindable(model)
            # So that TensorRT's errors lead to a node, even where no source line is known.
            for node in model.nodes():
                model.origins.setdefault(node.name, Origin(node=node.name))
        elif self.runtime == EMULATED or query.BFLOAT16 in floats.float_types(model):
            floats.widen(model, rounding=self.runtime == EMULATED)
        return model

    def spans(self) -> dict[str, list[Range]]:
        """The range of every axis of every input."""
        return {
            tensor.name: [
                self.ranges.get(dim, (size, size, size))
                for dim, size in zip(tensor.shape, self.feed[tensor.name].shape, strict=True)
            ]
            for tensor in self.model.graph.inputs
        }

    def run(self) -> Feed:
        with GraphRunner(self) as runner:
            return runner.infer(self.feed, check_inputs=False)

    def build(self) -> None:
        """Raises a BuildError if TensorRT refuses it. Needs no GPU."""
        with cache.Workspace() as folder:
            _build(self, self.prepared(), folder)


class GraphRunner(FlatRunner):
    """On TensorRT the graph is built as a bundle's is, but no pass mends it first."""

    def __init__(self, graph: Graph, name: str | None = None) -> None:
        super().__init__(name, prefix=graph.runtime)
        self._graph = graph

    def activate_impl(self) -> None:
        graph, model = self._graph, self._graph.prepared()
        self._workspace = cache.Workspace()
        folder = self._workspace.path
        self._engine: Engine | None = None
        self.inputs = _inputs(model)
        if graph.runtime != TENSORRT:
            graph_fixes.save(model, folder / "model.onnx")
            self._session = open_session(folder / "model.onnx")
            return
        require_gpu()
        plan, signature, profile = _build(graph, model, folder)
        device = graph.options.device or 0
        backend = TensorRTBackend(folder, [plan], signature, [profile], device=device)
        self._engine = Engine(signature, [profile], backend, Report(""))

    def run(self, inputs: list[Any]) -> Feed:
        feed = {
            spec.name: array.astype(spec.dtype, order="C", copy=False)
            for spec, array in zip(self.inputs, inputs, strict=True)
        }
        if self._engine is not None:
            outputs = self._engine.run(list(feed.values()))
        else:
            try:
                with OnnxrtRunner(self._session) as runner:
                    found = runner.infer(feed, check_inputs=False)
            except Exception as error:  # onnxruntime's errors share no base class.
                raise RunError(f"onnxruntime could not run the graph. {summary(error)}") from error
            outputs = [found[tensor.name] for tensor in self._graph.model.graph.outputs]
        return dict(zip((t.name for t in self._graph.model.graph.outputs), outputs, strict=True))

    def deactivate_impl(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._engine = self._session = None
        self._workspace.remove()


def require_gpu() -> None:
    if not cuda.device_count():
        raise RunError(
            "This machine has no NVIDIA GPU, so TensorRT cannot run here.",
            "Write @onnxruntime after a bundle's name to run its graph on the CPU.",
        )


def _inputs(model: Model) -> tuple[Input, ...]:
    return tuple(Input(t.name, t.dtype.name, t.dtype.name, (*t.shape,)) for t in model.graph.inputs)


def for_the_builder(graph: Graph, model: Model) -> tuple[EngineGraph, Signature]:
    """Each axis gets a size name of its own, since a piece may hold "past + seq" without "past"."""
    ranges: dict[str, Range] = {}
    inputs = []
    for index, (spec, spans) in enumerate(zip(_inputs(model), graph.spans().values(), strict=True)):
        own = {f"input{index}_axis{axis}": span for axis, span in enumerate(spans)}
        ranges.update(own)
        inputs.append(replace(spec, shape=tuple(own)))
    # An operator that nobody knows has results of no known type; the parser refuses it anyway.
    types = {t.name: "float32" if t.dtype is None else t.dtype.name for t in model.graph.outputs}
    outputs = tuple(Output(name, dtype, dtype, None) for name, dtype in types.items())
    signature, profile = (
        Signature((), {}, {}, tuple(inputs), outputs, Tree("tuple")),
        Profile(ranges),
    )
    return engine_graph(model, signature, [profile], graph.options), signature


def _build(graph: Graph, model: Model, folder: Path) -> tuple[PlanFile, Signature, Profile]:
    own, signature = for_the_builder(graph, model)
    path = folder / "model.onnx"
    graph_fixes.save(model, path)
    with BuildJob(own, path, folder / "model.plan", signature, [0], graph.options) as job:
        return job.result(), signature, own.profiles[0]
