"""Builds a decoder's plans of fixed shapes, beside its engine if it can."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import graph_fixes
from bridge import shapes
from bridge.builder.buckets import choice
from bridge.builder.buckets.job import BucketJob
from bridge.fix import target_for
from bridge.hf.rooms import Room, Rooms
from bridge.options import Options
from bridge.runtime import Engine
from bridge.runtime.bucket_files import Buckets
from bridge.shapes import Profile

WITHOUT = "There are no plans of fixed shapes, so a step compiles when it first meets a size: "
# Each takes nearly a gigabyte. More would be the peak of a large model's conversion.
_BUILDERS = 4


class RoomBuilds(contextlib.ExitStack):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._graph: Path | None = None
        self._job: BucketJob | None = None
        self._notes: list[str] = []

    def start(self, graph: Path, profiles: Sequence[Profile], options: Options) -> bool:
        """In place of the builds for an earlier graph. Returns whether there are any."""
        self.close()
        self._graph, self._job, self._notes = graph, None, []
        options = replace(self._options, device=options.device, target_gpu=options.target_gpu)
        target = target_for(profiles, options)
        if options.buckets is False or not target.quirks.compiles_on_load:
            return False
        # The last are built first, and a step's plan takes twice as long as a prompt's.
        rooms = sorted(Rooms.of(shapes.overall_ranges(profiles)).all(), key=lambda r: r.seq == 1)
        boxes = list(map(box_of, rooms))
        if choice.affordable(graph_fixes.load(graph, trust_shapes=True)) < len(boxes):
            self._notes = [f"{WITHOUT}each would hold a copy of the weights."]
            return False
        self._job = self.enter_context(
            BucketJob(graph, boxes, profiles, target, options, _BUILDERS)
        )
        return True

    def result(self, engine: Engine, graph: Path) -> Buckets | None:
        """Moves the plans beside the graph."""
        if graph != self._graph:
            device = engine.backend.device or self._options.device
            self.start(graph, engine.profiles, replace(self._options, device=device))
        with self:
            job, report = self._job, engine.report
            buckets = job.result(earlier_seconds=sum(report.seconds.values())) if job else None
        report.notes += job.problems[:3] if job else self._notes
        return buckets


def box_of(room: Room) -> choice.Box:
    return {name: (size, size) for name, size in room.sizes.items()}
