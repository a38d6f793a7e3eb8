"""Calling an engine. Nothing here imports torch unless the caller passes torch tensors."""

from bridge.runtime.engine import Backend, Engine
from bridge.runtime.onnxruntime_backend import OnnxRuntimeBackend
from bridge.runtime.plan import PlanFile
from bridge.runtime.tensorrt_backend import TensorRTBackend

__all__ = ["Backend", "Engine", "OnnxRuntimeBackend", "PlanFile", "TensorRTBackend"]
