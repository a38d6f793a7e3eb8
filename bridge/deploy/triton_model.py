"""Serves the onnx-bridge bundle beside this file, as a model of Triton's Python backend."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

import bridge
from bridge.runtime.arrays import numpy_dtype
from bridge.signature import Input

RUNTIME = "tensorrt"

Tensors = list[np.ndarray]


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        self.is_batched = json.loads(args["model_config"]).get("max_batch_size", 0) > 0
        device = int(args.get("model_instance_device_id", 0))
        self.engine = bridge.load(Path(__file__).with_name("bundle"), RUNTIME, device=device)
        if RUNTIME == "tensorrt" and self.engine.on_gpu.gpu is None:
            raise pb_utils.TritonModelException(
                "There is no GPU. `onnx-bridge triton --runtime onnxruntime` serves on a CPU."
            )

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        calls = [
            [_receive(request, spec) for spec in self.engine.signature.own_inputs]
            for request in requests
        ]
        # Requests can share a call if they differ in nothing but their number of rows.
        groups = collections.defaultdict(list)
        for index, inputs in enumerate(calls):
            key = tuple(array.shape[1:] for array in inputs) if self.is_batched else index
            groups[key].append(index)
        responses: dict[int, Any] = {}
        for indices in groups.values():
            responses.update(zip(indices, self._answer([calls[i] for i in indices]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def finalize(self) -> None:
        self.engine.close()

    def _answer(self, calls: Sequence[Tensors]) -> list[Any]:
        try:
            return [self._response(outputs) for outputs in self._run_together(calls)]
        except bridge.BridgeError as error:
            if len(calls) == 1:
                is_callers = isinstance(error, bridge.CallError)
                code = (
                    pb_utils.TritonError.INVALID_ARG
                    if is_callers
                    else pb_utils.TritonError.INTERNAL
                )
                return [pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))]
        # Together they fit no profile, or one of them is bad and must not fail the others.
        half = len(calls) // 2
        return self._answer(calls[:half]) + self._answer(calls[half:])

    def _run_together(self, calls: Sequence[Tensors]) -> list[Tensors]:
        if len(calls) == 1:
            return [self.engine.step(calls[0])]
        outputs = self.engine.step([np.concatenate(parts) for parts in zip(*calls, strict=True)])
        ends = np.cumsum([len(inputs[0]) for inputs in calls])[:-1]
        pieces = [np.split(output, ends) for output in outputs]
        return [list(own) for own in zip(*pieces, strict=True)]

    def _response(self, outputs: Tensors) -> Any:
        named = zip(self.engine.signature.outputs, outputs, strict=True)
        return pb_utils.InferenceResponse(
            output_tensors=[pb_utils.Tensor(spec.name, _sendable(array)) for spec, array in named]
        )


def _receive(request: Any, spec: Input) -> np.ndarray:
    """Triton has no scalars and no complex numbers, and its Python backend no bfloat16."""
    array = pb_utils.get_input_tensor_by_name(request, spec.name).as_numpy()
    if spec.dtype.startswith("complex"):
        return array.view(spec.dtype)[..., 0]
    array = array.astype(numpy_dtype(spec.dtype), copy=False)
    return array if spec.shape else array.reshape(())


def _sendable(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    # This also gives a scalar one axis.
    return np.ascontiguousarray(array, np.float32 if array.dtype.name == "bfloat16" else None)
