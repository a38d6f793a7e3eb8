"""TensorRT 10, TensorRT 11 and TensorRT-RTX behind one interface, and the choice among them."""

from bridge.trt.adapter import KernelCache, Library, library, package_of
from bridge.trt.fitness import cautions, choose, for_building, require_fit

__all__ = [
    "KernelCache",
    "Library",
    "cautions",
    "choose",
    "for_building",
    "library",
    "package_of",
    "require_fit",
]
