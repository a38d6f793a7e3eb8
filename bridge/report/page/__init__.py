"""The report as one web page that works offline, and as a few lines in a notebook."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bridge import shapes
from bridge.report.page.plot import error_plot
from bridge.report.records import FAILED, NOT_RUN, PASSED, Check, KeptNode
from graph_fixes import Origin

if TYPE_CHECKING:
    from bridge.report.application import ApplicationReport
    from bridge.report.summary import Report

_STAGES = {
    "graph": "ONNX graph on onnxruntime",
    "precision": "Converted precision on onnxruntime",
    "engine": "TensorRT engine",
    "padding": "A bucket's graph on onnxruntime",
    "buckets": "Buckets on TensorRT",
}


def render(report: Report) -> str:
    return _filled("page.html", report)


def render_short(report: Report) -> str:
    return _filled("short.html", report)


def render_application(report: ApplicationReport, *, is_whole: bool) -> str:
    return _environment().get_template("application.html").render(report=report, is_whole=is_whole)


def _filled(template: str, report: Report) -> str:
    stages: dict[str, list[Check]] = {}
    for check in report.checks:
        stages.setdefault(check.stage, []).append(check)
    kept: dict[tuple[Origin, str], list[KeptNode]] = {}
    for node in report.kept_float32:
        kept.setdefault((node.line, node.why), []).append(node)
    page, plot = _environment().get_template(template), error_plot(report.checks)
    return page.render(report=report, tone=_tone(report), stages=stages, kept=kept, plot=plot)


def _tally(checks: Sequence[Check]) -> str:
    counts = collections.Counter(check.status for check in checks)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"


def _tone(report: Report) -> str:
    """Green only for an engine that ran every check, on an example, over its whole range."""
    statuses = {check.status for check in report.checks if check.stage == "engine"}
    if any(check.status == FAILED for check in report.checks):
        return "bad"
    is_whole = not report.rejected and not report.random_inputs
    return "good" if statuses == {PASSED} and is_whole else "partial"


@functools.cache
def _environment() -> Any:
    # Imported here, since loading a bundle renders nothing.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "sizes": shapes.describe,
        "stage": lambda name: _STAGES.get(name, name),
        "share": lambda share: "<0.1%" if 0 < share < 1e-3 else f"{share:.1%}",
        "tally": _tally,
        "tone": {PASSED: "good", FAILED: "bad", NOT_RUN: "partial"}.get,
    }
    return environment
