"""Measures which nodes a half precision harms, and which precision is fastest."""

from bridge.tuning.ranges import out_of_range
from bridge.tuning.search import by_error
from bridge.tuning.timing import latency

__all__ = ["by_error", "latency", "out_of_range"]
