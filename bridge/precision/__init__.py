"""The floating-point types of the graph. Networks are strongly typed, so the engine follows them."""

from bridge.precision.convert import PRECISIONS, apply, has_bfloat16, precision_of

__all__ = ["PRECISIONS", "apply", "has_bfloat16", "precision_of"]
