"""Gives an engine its buckets: chosen and built beside the other stages, and then checked.

The engine is right without them. So a bucket that cannot be built is left out, and if one fails a
check they all are; the report says so.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import graph_fixes
from bridge import shapes
from bridge.builder.buckets import choice
from bridge.builder.buckets.graph import bucket_graph
from bridge.builder.buckets.job import BucketJob
from bridge.errors import BundleError, RunError, summary
from bridge.fix import target_for
from bridge.options import Options, Tolerance
from bridge.report import FAILED, Check
from bridge.runtime import Engine, bucket_files, cuda
from bridge.runtime.bucket_files import Buckets
from bridge.shapes import Profile
from bridge.signature import Signature
from bridge.verify import Verifier
from bridge.verify import buckets as checks
from bridge.verify.cases import Case
from bridge.verify.graph_runner import lacks_kernel
from bridge.verify.padded_runs import on_onnxruntime
from graph_fixes import Model
from graph_fixes.padded.buckets import NotPaddedError


class Bucketing(contextlib.ExitStack):
    def __init__(
        self,
        graph: Path,
        model: Model,
        signature: Signature,
        profiles: Sequence[Profile],
        options: Options,
    ) -> None:
        super().__init__()
        self._graph, self._model, self._options = graph, model, options
        self._signature, self._profiles = signature, profiles
        self._target = target_for(profiles, options)
        self._choice = choice.Choice()
        self._job: BucketJob | None = None
        self._cases: list[Case] = []
        self._checks: list[Check] = []
        self._failure = ""

    def start(self) -> None:
        target, profiles, options = self._target, self._profiles, self._options
        self._choice = choice.choose(self._model, self._signature, profiles, target, options)
        if boxes := self._choice.boxes:
            self._job = self.enter_context(BucketJob(self._graph, boxes, profiles, target, options))

    def check_graph(self, verifier: Verifier, tolerance: Tolerance) -> None:
        """On onnxruntime, and so while the plans are still being built."""
        if not (boxes := self._choice.boxes):
            return
        box, skipped = checks.telling_box(boxes), self._options.skip_passes
        try:
            model, padding = bucket_graph(self._model, box, self._target, skipped)
            with on_onnxruntime(model, padding, self._signature, self._profiles) as with_fill:
                points = checks.edge_sizes(box, boxes)
                self._cases, found = checks.check_graph(with_fill, points, verifier, tolerance)
            self._record(found)
        except (NotPaddedError, graph_fixes.PassError, RunError) as error:
            if not (isinstance(error, RunError) and lacks_kernel(error)):
                self._failure = f"a bucket's graph failed with {summary(error)}"

    def finish(
        self, engine: Engine, verifier: Verifier | None, tolerance: Tolerance
    ) -> Buckets | None:
        """Waits for the plans, and gives them to the engine and its report."""
        buckets = self._job.result() if self._job and not self._failure else None
        if buckets and cuda.device_count():
            try:
                engine.use_buckets(self._graph.parent, buckets)
            except (BundleError, RunError) as error:
                self._failure = f"the buckets could not be loaded. {error.cause}"
            if verifier and not self._failure:
                cases = [*verifier.cases, *self._cases]
                cases = list({id(case): case for case in cases}.values())
                self._record(checks.check_plans(engine, cases, verifier, tolerance))
        if self._failure:
            buckets = None
            engine.use_buckets(self._graph.parent, None)
            shutil.rmtree(self._graph.parent / bucket_files.FOLDER, ignore_errors=True)
        else:
            engine.report.checks += self._checks
        engine.report.notes += self._job.problems[:3] if self._job else []
        engine.report.buckets = self._choice.records(buckets, self._profiles, self._failure)
        return buckets

    def _record(self, found: Sequence[Check]) -> None:
        self._checks += found
        if failed := next((check for check in found if check.status == FAILED), None):
            where = shapes.describe(failed.sizes)
            self._failure = f"with padding the check at {where} failed. {failed.note}".rstrip(".")
