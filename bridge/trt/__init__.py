"""TensorRT 10, TensorRT 11 and TensorRT-RTX behind one interface."""

from bridge.trt.adapter import RTX, KernelCache, Library, choose, install_advice, library

__all__ = ["RTX", "KernelCache", "Library", "choose", "install_advice", "library"]
