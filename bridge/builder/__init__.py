"""From the final ONNX file to TensorRT plans, in child processes. `plans` is the way in."""
