"""From the fixed graph to a checked engine, at one precision."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import graph_fixes
from bridge import bundle, cache, trt
from bridge import precision as precisions
from bridge.builder.background import Background
from bridge.builder.engine_graph import EngineGraph, records_of
from bridge.builder.plans import building
from bridge.bundle.state import write_state
from bridge.errors import VerificationError
from bridge.export import Exported
from bridge.fix import Fixed
from bridge.options import Options, Tolerance
from bridge.pipeline.bucketing import Bucketing
from bridge.pipeline.evidence import Evidence
from bridge.pipeline.rounding import Rounding, TooCoarseError
from bridge.precision import Kept
from bridge.report import Report
from bridge.report.progress import Stages
from bridge.runtime import Engine, PlanFile, cuda
from bridge.shapes import Profile
from bridge.verify import Verifier
from bridge.verify.engine_graphs import check_engine_graphs
from graph_fixes import Model, Pass, tf32
from graph_fixes.pages import release_pages, share_file

# Above this, the builder and onnxruntime take turns, so that their copies of the weights do too.
_LARGE_BYTES = 2**29
# Takes the graph's file, its profiles and the options, and may start to build plans of fixed shapes
# that serve in the engine's place. If it says that it has, the engine shares their weights.
OwnPlans = Callable[[Path, Sequence[Profile], Options], bool]


class OutOfRangeError(Exception):
    """Most models fit float16's range, so the build starts before that is known. This one won't."""


@dataclass
class Candidate:
    """An engine that passed its checks, in a folder that lacks only the bundle's papers."""

    workspace: cache.Workspace
    manifest: bundle.Manifest
    engine: Engine

    def discard(self) -> None:
        self.engine.close()
        self.workspace.remove()


@dataclass
class Attempts:
    exported: Exported
    fixed: Fixed
    passes: Sequence[Pass]
    verifier: Verifier
    # What is true of every candidate.
    report: Report
    options: Options
    stages: Stages
    evidence: Evidence
    on_building: Callable[[], None] = lambda: None
    own_plans: OwnPlans | None = None
    _failed: tuple[Sequence[EngineGraph], Engine] | None = None

    @functools.cached_property
    def out_of_range(self) -> Kept:
        fixed = self.fixed
        with self.stages("precision", "measuring the ranges of values"):
            return precisions.out_of_range(fixed.model, fixed.signature, [self.exported.example])

    def blame_passes(self, tolerance: Tolerance) -> None:
        """Raises if a pass made the last engine wrong. It is slow, so other cures come first."""
        if self._failed:
            check_engine_graphs(self._failed[0], self.verifier, self._failed[1], tolerance)

    def _require_range(self, precision: str | None, kept: Kept) -> None:
        if precision == "fp16" and self.out_of_range.keys() - kept.keys():
            raise OutOfRangeError

    def _require_accuracy(self, precision: str | None, kept: Kept, tolerance: Tolerance) -> None:
        case = next((case for case in self.verifier.cases if not case.rejection), None)
        if kept or case is None or not self.report.passed("graph"):
            return
        with self.stages("precision", "measuring what TF32 does"):
            if Rounding(self.fixed, self.verifier, case, tolerance).is_too_coarse(precision):
                raise TooCoarseError(case)

    def candidate(self, precision: str | None, kept: Kept, tolerance: Tolerance) -> Candidate:
        workspace = cache.Workspace()
        with contextlib.ExitStack() as on_failure:
            folder = on_failure.enter_context(workspace)
            with self.stages("precision", "converting the precision"), bundle.write.writing(folder):
                final = self._written(folder, precision, kept)
                if _is_large(folder):
                    gc.collect()  # A graph is a cycle, and the converted one holds its weights.
            self.evidence.final = final
            graph, profiles = folder / bundle.GRAPH_FILE, self.exported.profiles
            bucketing = Bucketing(graph, final, self.fixed.signature, profiles, self.options)
            on_failure.enter_context(bucketing)
            manifest, engine, graphs = self._build(
                folder,
                final,
                bucketing,
                tolerance,
                lambda: self._require_range(precision, kept),
                lambda: self._require_accuracy(precision, kept, tolerance),
            )
            on_failure.callback(engine.close)
            engine.report = replace(
                self.report,
                precision=precisions.precision_of(final),
                kept_float32=precisions.kept_nodes(self.fixed.model, kept),
                passes=[*self.report.passes, *records_of(graphs)],
                checks=list(self.report.checks),
                notes=list(self.report.notes),
            )
            if self.options.verify:
                self._check(
                    engine,
                    final,
                    graphs,
                    tolerance,
                    was_converted=precision in precisions.HALF,
                )
            with self.stages("buckets", "building and checking the buckets"), bucketing:
                verifier = self.verifier if self.options.verify else None
                buckets = bucketing.finish(engine, verifier, tolerance)
            manifest = replace(manifest, buckets=buckets)
            on_failure.pop_all()
        return Candidate(workspace, manifest, engine)

    def _written(self, folder: Path, precision: str | None, kept: Kept) -> Model:
        """Its weights are the file's pages, and not a second copy in memory."""
        converted = precisions.converted(self.fixed.model, precision, kept)
        if kept and precision not in precisions.HALF:
            tf32.split(converted, self.fixed.target, kept)
        graph_fixes.save(converted, folder / bundle.GRAPH_FILE)
        write_state(folder, self.fixed.signature, self.exported.initial_state)
        final = graph_fixes.load(folder / bundle.GRAPH_FILE, trust_shapes=True)
        # The graphs of a model on the GPU hold a copy of its weights; others share the model's.
        if self.exported.device is not None:
            share_file(converted, final, [self.exported.model, self.fixed.model])
        release_pages(self.fixed.model)
        return final

    def _build(
        self,
        folder: Path,
        final: Model,
        bucketing: Bucketing,
        tolerance: Tolerance,
        require_range: Callable[[], None],
        require_accuracy: Callable[[], None],
    ) -> tuple[bundle.Manifest, Engine, Sequence[EngineGraph]]:
        """Ranges are measured and the graph is checked meanwhile, which needs the CPU alone."""
        options, signature, profiles = self.options, self.fixed.signature, self.exported.profiles
        device = options.device or 0
        manifest = bundle.Manifest(
            signature,
            tuple(profiles),
            (),
            precisions.has_bfloat16(final),
            target_gpu=bundle.gpu_target(trt.choose(options.library), options.target_gpu, device),
            tolerance=tolerance,
            skip_passes=tuple(options.skip_passes),
            plugins=bundle.keep_plugins(options.plugins, folder),
        )

        def opened(plans: tuple[PlanFile, ...]) -> tuple[bundle.Manifest, Engine]:
            whole = replace(manifest, plans=plans)
            limit = options.max_cuda_graphs
            engine = bundle.open_engine(
                folder,
                whole,
                self.report,
                device=device,
                max_cuda_graphs=limit,
                caches_kernels=False,
            )
            engine.on_gpu.compile_kernels()
            return whole, engine

        if is_large := _is_large(folder):
            require_range()
        graph = folder / bundle.GRAPH_FILE
        shares = self.own_plans is not None and self.own_plans(graph, profiles, options)
        with (
            Background[tuple[bundle.Manifest, Engine]](options.build_timeout) as opening,
            building(graph, folder, signature, profiles, options, shares_weights=shares) as plans,
        ):
            opening.start(plans, opened)
            with self.stages("buckets", "choosing the buckets"):
                bucketing.start()
            self.on_building()
            require_range()
            if is_large and not shares:
                with self.stages("build", "building the TensorRT engine"):
                    opening.wait()
            # The engine's check covers its graph, which then runs on the CPU only to find a fault.
            is_valid = options.check_sizes or all(profile.volume == 1 for profile in profiles)
            if options.verify and is_large and is_valid and cuda.device_count():
                with self.stages("verify", "running the model"):
                    self.verifier.gather_valid_cases()
            elif options.verify:
                self._check_graph()
                # Measuring takes one more copy of the weights. Otherwise the engine shows it.
                if not is_large:
                    require_accuracy()
            if options.verify:
                with self.stages("verify", "checking the padding on onnxruntime"):
                    bucketing.check_graph(self.verifier, tolerance)
            with self.stages("build", "building the TensorRT engine"):
                return (*opening.result(), plans.graphs)

    def _check_graph(self) -> None:
        if not self.report.checks:
            with self.stages("verify", "checking the graph on onnxruntime"):
                fixed = self.fixed
                self.verifier.check_graph(
                    fixed.model, fixed.signature, fixed.target, self.passes, self.report
                )

    def _check(
        self,
        engine: Engine,
        final: Model,
        graphs: Sequence[EngineGraph],
        tolerance: Tolerance,
        *,
        was_converted: bool,
    ) -> None:
        with self.stages("verify", "checking the engine"):
            if was_converted and not cuda.device_count():
                self.verifier.check_precision(final, engine.signature, tolerance, engine.report)
            if not cuda.device_count():
                check_engine_graphs(graphs, self.verifier, engine, tolerance)
            try:
                self.verifier.check_engine(engine, final, tolerance, was_converted=was_converted)
            except VerificationError:
                self._check_graph()
                self._failed = graphs, engine
                raise


def _is_large(folder: Path) -> bool:
    return sum(path.stat().st_size for path in folder.iterdir()) > _LARGE_BYTES
