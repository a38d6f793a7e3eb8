"""What was done to a model and shown about it: as data, as text, and as a page."""

from bridge.report.records import FAILED, NOT_RUN, PASSED, Bucket, Check, KeptNode, PassRecord, Side
from bridge.report.summary import Report, table

__all__ = [
    "FAILED",
    "NOT_RUN",
    "PASSED",
    "Bucket",
    "Check",
    "KeptNode",
    "PassRecord",
    "Report",
    "Side",
    "table",
]
