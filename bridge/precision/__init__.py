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
from bridge.precision.ranges import out_of_range
from bridge.precision.search import by_error
from bridge.precision.timing import latency

HALF = ("fp16", "bf16")

__all__ = [
    "HALF",
    "PRECISIONS",
    "Kept",
    "by_error",
    "converted",
    "data_nodes",
    "has_bfloat16",
    "hazards",
    "kept_nodes",
    "latency",
    "out_of_range",
    "precision_of",
]
