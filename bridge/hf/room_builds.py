"""Builds a decoder's plans of fixed shapes, from before its engine is checked if it can."""

from __future__ import annotations

import contextlib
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

    def start(self, engine: Engine, graph: Path) -> None:
        """In place of the builds for an earlier graph."""
        self.close()
        self._graph, self._job, self._notes = graph, None, []
        options = replace(self._options, device=engine.backend.device or self._options.device)
        target = target_for(engine.profiles, options)
        if options.buckets is False or not target.quirks.compiles_on_load:
            return
        boxes = list(map(box_of, Rooms.of(shapes.overall_ranges(engine.profiles)).all()))
        if choice.affordable(graph_fixes.load(graph, trust_shapes=True)) < len(boxes):
            self._notes = [f"{WITHOUT}each would hold a copy of the weights."]
            return
        job = BucketJob(graph, boxes, engine.profiles, target, options, _BUILDERS)
        self._job = self.enter_context(job)

    def result(self, engine: Engine, graph: Path) -> Buckets | None:
        """Moves the plans beside the graph."""
        if graph != self._graph:
            self.start(engine, graph)
        with self:
            job, report = self._job, engine.report
            buckets = job.result(earlier_seconds=sum(report.seconds.values())) if job else None
        report.notes += job.problems[:3] if job else self._notes
        return buckets


def box_of(room: Room) -> choice.Box:
    return {name: (size, size) for name, size in room.sizes.items()}
