"""From the final ONNX file to a TensorRT plan, in a child process."""

from bridge.build.job import BuildJob

__all__ = ["BuildJob"]
