"""The graph's floating-point types. Networks are strongly typed, so the engine follows them."""

from bridge.precision.convert import (
    PRECISIONS,
    converted,
    data_nodes,
    has_bfloat16,
    kept_nodes,
    precision_of,
)
from bridge.precision.hazards import Kept, hazards

__all__ = [
    "PRECISIONS",
    "Kept",
    "converted",
    "data_nodes",
    "has_bfloat16",
    "hazards",
    "kept_nodes",
    "precision_of",
]
