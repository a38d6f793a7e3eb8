"""Runs the ONNX graph on the CPU, for verification and for machines with no GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge import cache
from bridge.errors import RunError, summary
from bridge.runtime import arrays
from bridge.signature import Signature

_FATAL_ONLY = 4


class OnnxRuntimeBackend:
    name = "onnxruntime"
    device = None

    def __init__(
        self, path: Path, signature: Signature, *, has_bfloat16: bool = False, verbose: bool = False
    ) -> None:
        self._signature = signature
        self._output_names = signature.graph_outputs
        self._workspace: cache.Workspace | None = None
        if has_bfloat16:
            path = self._float32_copy(path)
        self._session: Any = open_session(path, verbose=verbose)
        # In a float32 copy the inputs and outputs are float32 too.
        self._widened = {i.name for i in self._session.get_inputs() if i.type == "tensor(float)"}

    def route(
        self, profile: int, sizes: Mapping[str, int], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        return None

    def run(self, prepared: None, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = {
            spec.name: array.astype(np.float32, copy=False) if spec.name in self._widened else array
            for spec, array in zip(self._signature.inputs, inputs, strict=True)
        }
        try:
            outputs = self._session.run(self._output_names, feeds)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise RunError(f"onnxruntime could not run the graph. {summary(error)}") from error
        for index, spec in enumerate(self._signature.outputs):
            outputs[index] = outputs[index].astype(arrays.numpy_dtype(spec.graph_dtype), copy=False)
        return outputs

    def close(self) -> None:
        self._session = self._workspace = None

    def _float32_copy(self, path: Path) -> Path:
        """onnxruntime has next to no bfloat16 kernels for the CPU."""
        import graph_fixes
        from graph_fixes.floats import widen

        self._workspace = cache.Workspace()
        model = graph_fixes.load(path, trust_shapes=True)
        widen(model)
        graph_fixes.save(model, self._workspace.path / path.name)
        return self._workspace.path / path.name


def open_session(path: Path, *, verbose: bool = False) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not verbose:
        options.log_severity_level = _FATAL_ONLY
    # The graph must run as it is written: onnxruntime's own rewrites could hide a fault or add one.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order, so that a weight is cast when it is read, and not all of them first.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Spinning threads would take the cores from PyTorch and the builder, which run in between.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise RunError(f"onnxruntime could not load the graph. {summary(error)}") from error
