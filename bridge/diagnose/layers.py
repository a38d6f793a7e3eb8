"""The time that each layer takes, from TensorRT's profiler or onnxruntime's."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

import graph_fixes
from bridge import cache
from bridge.diagnose.graph import Graph
from bridge.runtime import Engine, cuda
from bridge.runtime.bound import BoundCall
from bridge.runtime.plan import Context

_PROFILED_RUNS = 10
# How TensorRT lists the nodes that a layer was fused from.
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\[]|$)")


@dataclass(frozen=True)
class Layer:
    name: str
    ms: float
    nodes: list[str]


class ResidentCall:
    """An engine on inputs and outputs that stay on the GPU, as a torch caller's do."""

    def __init__(self, engine: Engine, profile: int, inputs: Sequence[np.ndarray]) -> None:
        work = engine.on_gpu.prepare(profile, [array.shape for array in inputs])
        self._plan = plan = work.plan
        with plan.gpu as gpu:
            self._stream = stream = cuda.Stream(gpu)
            scratch = cuda.Buffer(gpu, plan.scratch_size)
            self._context = Context(plan, work.profile, scratch, stream.handle, specialise=True)
            sizes = [*work.input_bytes, *work.output_bytes(self._context.set_shapes(work.shapes))]
            buffers = [cuda.Buffer(gpu, size) for size in sizes]
            for buffer, array in zip(buffers, map(np.ascontiguousarray, inputs), strict=False):
                cuda.check(driver.cuMemcpyHtoD(buffer.pointer, array.ctypes.data, array.nbytes))
            cuda.check(driver.cuCtxSynchronize())
            self._call = BoundCall(self._context, [b.address for b in buffers], stream, buffers)
        self.memory = {"scratch": plan.scratch_size, "inputs_and_outputs": sum(sizes)}

    def __call__(self) -> None:
        with self._plan.gpu:
            self._call.enqueue(self._stream.handle)
            cuda.check(driver.cuStreamSynchronize(self._stream.handle))

    def layer_times(self) -> list[Layer]:
        """Outside a CUDA graph, so that they add up to more than a call takes."""
        api, native = self._plan.library.api, self._context.native
        spent: dict[str, float] = collections.defaultdict(float)
        base: Any = api.IProfiler

        class Profiler(base):
            def report_layer_time(self, name: str, ms: float) -> None:
                spent[name] += ms / _PROFILED_RUNS

        with self._plan.gpu:
            native.profiler = self._profiler = Profiler()
            for run in range(1 + _PROFILED_RUNS):
                self._context.enqueue(self._stream.handle)
                cuda.check(driver.cuStreamSynchronize(self._stream.handle))
                if not run:
                    spent.clear()
            inspector = self._plan.engine.create_engine_inspector()
            inspector.execution_context = native
            described = inspector.get_engine_information(api.LayerInformationFormat.JSON)
        metadata = {
            entry["Name"]: entry.get("Metadata", "") for entry in json.loads(described)["Layers"]
        }
        return [
            Layer(n, ms, _ONNX_NODE.findall(metadata.get(n, "")) or [n]) for n, ms in spent.items()
        ]


def on_onnxruntime(graph: Graph) -> list[Layer]:
    import onnxruntime

    model = graph.prepared()
    feed = {t.name: graph.feed[t.name].astype(t.dtype) for t in model.graph.inputs}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling = True
    with cache.Workspace() as folder:
        options.profile_file_prefix = str(folder / "profile")
        graph_fixes.save(model, folder / "model.onnx")
        session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )
        for _ in range(_PROFILED_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    spent: dict[str, float] = collections.defaultdict(float)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            spent[event["name"].removesuffix("_kernel_time")] += (
                event["dur"] / 1000 / _PROFILED_RUNS
            )
    return [Layer(name, ms, [name]) for name, ms in spent.items()]


def host_memory() -> dict[str, int]:
    import resource

    return {"process_peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
