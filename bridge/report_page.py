"""The report as a web page."""

from __future__ import annotations

import html

from bridge.report import Report


def render(report: Report) -> str:
    head = '<!doctype html><meta charset="utf-8"><title>onnx-bridge</title>'
    return f"{head}<pre>{html.escape(str(report))}</pre>"
