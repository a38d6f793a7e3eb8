"""Passes that spell what TensorRT has no form for with operators that it has."""
