"""How fast an engine is, how much memory it takes, and which lines its time goes to."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from bridge import bundle, shapes
from bridge.diagnose import feeds, layers
from bridge.diagnose.calls import at_sizes, choose_calls
from bridge.diagnose.contender import graph_feed
from bridge.diagnose.contenders import Bundle
from bridge.diagnose.graph import TENSORRT
from bridge.errors import RunError, UsageError
from bridge.options import Options
from bridge.report import table
from bridge.runtime import Engine, cuda
from graph_fixes import Origin
from graph_fixes.origin import is_user_file

# Enough for kernels to be compiled and a CUDA graph to be captured.
_WARM_UP = 5
_FEWEST_RUNS = 10
_LOOPS = ("GRU", "LSTM", "Loop", "RNN", "Scan")
_NO_NODE = Origin(text="layers that the runtime added, such as copies")


@dataclass(frozen=True)
class Latency:
    runs: int
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    calls_per_second: float


@dataclass(frozen=True)
class LineTime:
    """A layer that is fused from several lines is shared equally among them."""

    origin: Origin
    ms: float
    share: float
    ops: list[str]


@dataclass(frozen=True)
class Benchmark:
    model: str
    device: str
    sizes: shapes.Sizes
    # A synchronised call; on TensorRT, with the inputs and outputs on the GPU.
    latency: Latency
    # On TensorRT: a call with NumPy arrays, copies included.
    host_latency: Latency | None
    # Items are counted along the first axis of the first input.
    items_per_second: float
    memory_bytes: dict[str, int]
    slowest: list[LineTime]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        timed = {"on the GPU": self.latency, "from NumPy": self.host_latency}
        rows = [
            (name, *(f"{ms:.3f}" for ms in (t.p50_ms, t.p90_ms, t.p99_ms, t.mean_ms)), str(t.runs))
            for name, t in (timed if self.host_latency else {"from NumPy": self.latency}).items()
            if t is not None
        ]
        slow = [
            (f"{t.share:.0%}", f"{t.ms:.3f}", str(t.origin), t.origin.text or ", ".join(t.ops))
            for t in self.slowest
        ]
        memory = (f"{name} {size / 2**20:.1f} MiB" for name, size in self.memory_bytes.items())
        rates = (
            f"{self.latency.calls_per_second:,.0f} calls/s, {self.items_per_second:,.0f} items/s"
        )
        return "\n".join(
            [
                f"{self.model} on {self.device}, at {shapes.describe(self.sizes)}",
                "",
                *table([("latency, ms", "p50", "p90", "p99", "mean", "runs"), *rows]),
                "",
                f"Throughput: {rates}",
                f"Memory:     {', '.join(memory).replace('_', ' ')}",
                "",
                *table([("share", "ms", "slowest lines", ""), *slow]),
            ]
        )


def bench(
    path: str | os.PathLike[str],
    backend: str = TENSORRT,
    *,
    sizes: Mapping[str, Any] | None = None,
    inputs: Any = None,
    seconds: float = 2.0,
    top: int = 10,
    device: int = 0,
) -> Benchmark:
    """Time a bundle at `sizes`, by default the first profile's opt; or on the first of `inputs`."""
    contender = Bundle(Path(path).expanduser(), backend, Options())
    if backend == TENSORRT and not cuda.device_count():
        raise RunError(
            "This machine has no NVIDIA GPU, so the TensorRT engine cannot be timed here.",
            'backend="onnxruntime" times its graph on the CPU.',
        )
    if not 0 <= seconds < float("inf") or top < 0:
        raise UsageError("The time and the number of lines must be zero or more.")
    if inputs is None:
        opt = feeds.profile_for(contender.inputs, sizes or {}, contender.profiles[0].opt).opt
        opt = contender.signature.with_ties(opt)
        # Before arrays of that size are made.
        contender.signature.choose_profile(opt, contender.profiles)
        example = (contender.examples() or [feeds.random_feed(contender.inputs, opt)])[-1]
        feed = at_sizes(contender, example, opt)
    else:
        feed = contender.fitted(choose_calls([contender], inputs, None, [])[0])
    arrays = list(feed.values())
    with bundle.load(contender.folder, backend, device=device) as engine:
        found = engine.signature.sizes([array.shape for array in arrays])
        host = latency = _latency(lambda: engine.run(arrays), seconds)
        own = graph_feed(feed, contender.inputs)
        if backend == TENSORRT:
            profile = engine.signature.choose_profile(found, engine.profiles)
            call = layers.ResidentCall(engine, profile, list(own.values()))
            latency, times, memory = _latency(call, seconds), call.layer_times(), call.memory
            plans = (contender.folder / plan.file for plan in contender.manifest.plans)
            memory = {"plans": sum(plan.stat().st_size for plan in plans), **memory}
        else:
            times, memory = layers.on_onnxruntime(contender.graph(feed)), layers.host_memory()
        items = arrays[0].shape[0] if arrays and arrays[0].ndim else 1
        return Benchmark(
            engine.report.model,
            _device_name(engine),
            found,
            latency,
            host if backend == TENSORRT else None,
            items * latency.calls_per_second,
            memory,
            by_line(times, contender.folder / bundle.GRAPH_FILE)[:top],
        )


def by_line(times: Sequence[layers.Layer], graph: Path) -> list[LineTime]:
    nodes = {n.name: n for n in ir.traversal.RecursiveGraphIterator(ir.load(graph).graph)}
    # TensorRT does not say which node the layers of a loop come from.
    loops = [name for name, node in nodes.items() if name and node.op_type in _LOOPS]
    spent: dict[Origin, float] = collections.defaultdict(float)
    modules: dict[Origin, set[str]] = collections.defaultdict(set)
    ops: dict[Origin, set[str]] = collections.defaultdict(set)
    for layer in times:
        own = set()
        for name in [name for name in layer.nodes if name in nodes] or loops:
            origin = Origin.from_metadata(nodes[name].metadata_props) or Origin(module=name)
            # Where there is no line of the user's, the module is all that tells two nodes apart.
            is_users = origin.file and is_user_file(origin.file)
            own.add(line := replace(origin, module="") if is_users else origin)
            modules[line].add(origin.module)
            ops[line].add(nodes[name].op_type)
        for line in own or [_NO_NODE]:
            spent[line] += layer.ms / max(len(own), 1)
    total = sum(spent.values()) or 1.0
    lines = []
    for line, ms in sorted(spent.items(), key=lambda entry: -entry[1]):
        origin = replace(line, module=min(modules[line])) if len(modules[line]) == 1 else line
        lines.append(LineTime(origin, ms, ms / total, sorted(ops[line])))
    return lines


def _latency(call: Callable[[], object], seconds: float) -> Latency:
    for _ in range(_WARM_UP):
        call()
    marks = [time.perf_counter()]
    while len(marks) <= _FEWEST_RUNS or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    ms = np.diff(marks) * 1000
    p50, p90, p99 = np.percentile(ms, (50, 90, 99)).tolist()
    return Latency(len(ms), float(ms.mean()), p50, p90, p99, float(1000 / ms.mean()))


def _device_name(engine: Engine) -> str:
    gpu = engine.on_gpu.gpu if engine.backend.name == TENSORRT else None
    return gpu.name if gpu else "onnxruntime (CPU)"
