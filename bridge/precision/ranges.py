"""Every tensor's largest value on the user's inputs, and the nodes that float16 cannot hold."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge import cache
from bridge.errors import RunError
from bridge.precision.convert import data_nodes
from bridge.precision.hazards import Kept
from bridge.runtime import OnnxRuntimeBackend, arrays
from bridge.signature import Output, Signature
from graph_fixes import Model, floats, query
from graph_fixes.build import Builder
from graph_fixes.pages import release_pages

# Other inputs reach somewhat larger values than those that were measured.
_HEADROOM = 4
_HIGHEST = floats.FLOAT16_LARGEST / _HEADROOM
_LOWEST = floats.FLOAT16_SMALLEST * _HEADROOM


def out_of_range(model: Model, signature: Signature, calls: Sequence[Sequence[np.ndarray]]) -> Kept:
    """The nodes that make or read a tensor whose values lie outside float16's range."""
    peaks = measure_peaks(model, signature, calls)
    carries_data = data_nodes(model)
    kept: Kept = {}
    for tensor in model.graph.tensors().values():
        values = query.constant(tensor)
        # A weight that is merely tiny adds nothing; and masks are left to `hazards`.
        peak = _weight_peak(values) if values is not None else peaks.get(tensor.name, 0.0)
        is_tiny = 0 < peak < _LOWEST and all(node.name in carries_data for node in tensor.inputs)
        if not (_HIGHEST < peak < np.inf or (values is None and is_tiny)):
            continue
        for node in (*tensor.inputs, *tensor.outputs):
            is_mask = node.op == "Attention" and query.operand(node, 3) is tensor
            if not is_mask and node.op not in query.READS_NO_VALUES:
                reach = "reach" if peak > 1 else "stay below"
                kept.setdefault(node.name, f"values {reach} {peak:.3g}")
    return kept


def measure_peaks(
    model: Model, signature: Signature, calls: Sequence[Sequence[np.ndarray]]
) -> dict[str, float]:
    """By tensor name. Empty where onnxruntime cannot run the graph, which verification reports."""
    probe = graph_fixes.clone(model)
    floats.widen(probe)
    edit = Builder(probe, None)
    largest: dict[str, gs.Tensor] = {}

    def measure(tensors: Iterable[gs.Tensor]) -> None:
        for tensor in (tensor for tensor in tensors if tensor.dtype == floats.FLOAT32):
            peak = edit.op("ReduceMax", edit.op("Abs", tensor), keepdims=0)
            largest[tensor.name] = edit.unsqueeze(peak, 0)

    # Each right after its node, so that onnxruntime need not keep every tensor to the end.
    measure(probe.graph.inputs)
    for node in probe.graph.nodes:
        edit.nodes.append(node)
        measure(node.outputs)
    if not largest:
        return {}
    result = edit.op("Concat", *largest.values(), axis=0)
    result.dtype = floats.FLOAT32
    probe.graph.nodes = edit.nodes
    probe.graph.outputs = [result]
    outputs = (Output(result.name, "float32", "float32", None),)
    peaks = np.zeros(len(largest), np.float32)
    with cache.Workspace() as folder, contextlib.suppress(RunError):
        graph_fixes.save(probe, folder / "model.onnx")
        release_pages(probe)
        backend = OnnxRuntimeBackend(
            folder / "model.onnx", replace(signature, outputs=outputs, limits=())
        )
        for inputs in calls:
            [found] = backend.run(None, list(map(arrays.to_graph, inputs, signature.inputs)))
            peaks = np.fmax(peaks, np.where(np.isfinite(found), found, 0))
    return dict(zip(largest, peaks.tolist(), strict=True))


def _weight_peak(values: np.ndarray) -> float:
    if values.dtype not in query.FLOAT_TYPES or values.size == 0:
        return 0.0
    return max(float(values.max()), -float(values.min()))
