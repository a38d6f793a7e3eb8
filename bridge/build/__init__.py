"""From the final ONNX file to TensorRT plans, in child processes."""

from bridge.build.job import BuildJob
from bridge.build.plans import building

__all__ = ["BuildJob", "building"]
