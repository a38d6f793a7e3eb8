"""Gives a decoder a plan of fixed shapes for each room, and checks them against PyTorch.

The decoder is right without them. So one that fails its check is left out, with a note.
"""

from __future__ import annotations

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

import graph_fixes
from bridge import bundle, shapes
from bridge.builder.buckets import choice
from bridge.builder.buckets.graph import bucket_graph
from bridge.bundle.integrity import checksums
from bridge.errors import BundleError, RunError, summary
from bridge.export.scope import borrowed
from bridge.fix import target_for
from bridge.hf.decoder import Decoder
from bridge.hf.examples import Steps
from bridge.hf.room_builds import WITHOUT, RoomBuilds, box_of
from bridge.hf.rooms import Room
from bridge.options import Options, Tolerance
from bridge.report import FAILED, Check
from bridge.runtime import Engine, arrays, bucket_files
from bridge.runtime.bucket_files import Buckets
from bridge.verify.cases import Case, judge, set_typical_magnitudes
from bridge.verify.graph_runner import lacks_kernel
from bridge.verify.padded_runs import NAN, on_onnxruntime
from graph_fixes.padded.buckets import NotPaddedError

# Comparing a long piece's entries takes longer than computing them.
_JUDGES = 3


class Planning:
    def __init__(self, engine: Engine, decoder: Decoder, steps: Steps, options: Options) -> None:
        assert engine.path is not None
        self._folder: Path = engine.path
        self._engine, self._decoder, self._steps, self._options = engine, decoder, steps, options
        self._graph = self._folder / bundle.GRAPH_FILE
        self._target = target_for(engine.profiles, options)

    def add_to(self, manifest: bundle.Manifest, builds: RoomBuilds) -> bundle.Manifest:
        """The plans go into the engine's folder and into the decoder."""
        report, profiles = self._engine.report, self._engine.profiles
        buckets = builds.result(self._engine, self._graph)
        if buckets is None:
            return manifest
        kernels = self._folder.glob(f"{bucket_files.FOLDER}/*.kernels")
        trusted = checksums(self._folder, [f"{k.parent.name}/{k.name}" for k in kernels])
        planned = replace(manifest, buckets=buckets, files={**manifest.files, **trusted})
        try:
            checks = self._checks(planned)
        except (BundleError, RunError, NotPaddedError, graph_fixes.PassError) as error:
            return self._without_plans(manifest, summary(error))
        failed = [check for check in checks if check.status == FAILED]
        # With no GPU there is one check, of one graph for them all.
        if failed and len(failed) == len(checks):
            return self._without_plans(manifest, _failure(failed[0]))
        for check in failed:
            buckets = self._without_room(buckets, Room(**check.sizes))
        report.notes += [f"A plan was left out: {_failure(check)}" for check in failed[:3]]
        report.checks += [check for check in checks if check.status != FAILED]
        report.buckets = choice.Choice(list(map(box_of, self._decoder.rooms.all()))).records(
            buckets, profiles
        )
        return replace(planned, buckets=buckets)

    def _without_plans(self, manifest: bundle.Manifest, why: str) -> bundle.Manifest:
        self._decoder.calls.clear()
        shutil.rmtree(self._folder / bucket_files.FOLDER)
        self._engine.report.notes.append(WITHOUT + why)
        return manifest

    def _without_room(self, buckets: Buckets, room: Room) -> Buckets:
        del self._decoder.calls[room]
        (lost,) = (plan for plan in buckets.plans if plan.room == room.sizes)
        for path in self._folder.glob(f"{lost.file}*"):
            path.unlink()
        return replace(buckets, plans=tuple(plan for plan in buckets.plans if plan is not lost))

    def _checks(self, manifest: bundle.Manifest) -> list[Check]:
        try:
            self._decoder.load_plans(manifest)
            if not self._options.verify or manifest.tolerance is None:
                return []
            check = self._check_plans if self._decoder.calls else self._check_graph
            return check(manifest.tolerance)
        except RunError as error:
            if lacks_kernel(error):
                return []
            raise

    def _check_plans(self, tolerance: Tolerance) -> list[Check]:
        """Each as it will be replayed. The inputs may be gigabytes, and stay off the host."""
        with ThreadPoolExecutor(_JUDGES) as pool:
            checks = []
            for room in self._decoder.calls:
                (inputs, case), views = self._case(room), self._decoder.buffers.views(room)
                for own, tensor in zip(views.inputs, inputs, strict=True):
                    own.copy_(tensor)
                self._decoder.launch(room)
                outputs = list(map(arrays.to_numpy, views.outputs))
                checks.append(pool.submit(_judged, "buckets", case, outputs, tolerance))
        return [check.result() for check in checks]

    def _check_graph(self, tolerance: Tolerance) -> list[Check]:
        """With no GPU: the graph of one token in the longest window, on onnxruntime."""
        rooms, engine = self._decoder.rooms, self._engine
        room = Room(1, 1, rooms.windows[-1], rooms.sources[0])
        inputs, case = self._case(room)
        source = graph_fixes.load(self._graph, trust_shapes=True)
        model, padding = bucket_graph(source, box_of(room), self._target, self._options.skip_passes)
        with on_onnxruntime(model, padding, engine.signature, engine.profiles) as with_fill:
            outputs = with_fill(NAN)(list(map(arrays.to_numpy, inputs)))
        return [_judged("padding", case, outputs, tolerance)]

    def _case(self, room: Room) -> tuple[list[Tensor], Case]:
        arguments = self._steps(*room)
        with borrowed(self._steps.step):
            expected = self._steps.step(*arguments)
        case = Case(room.sizes, [], {name: arrays.to_numpy(t) for name, t in expected.items()})
        return [t for part in arguments for t in (part if isinstance(part, list) else [part])], case


def _judged(stage: str, case: Case, outputs: list[np.ndarray], tolerance: Tolerance) -> Check:
    set_typical_magnitudes([case])
    return judge(stage, case, outputs, tolerance).check


def _failure(check: Check) -> str:
    return f"the check at {shapes.describe(check.sizes)} failed. {check.note}"
