"""Builds an engine's buckets in child processes, while the caller does the other stages."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bridge import cache, shapes
from bridge.builder import process
from bridge.builder.buckets.choice import covers
from bridge.builder.job import settings
from bridge.errors import BuildError, summary
from bridge.options import Options
from bridge.runtime.bucket_files import FOLDER, PARSER_COPIES, Buckets
from bridge.shapes import Profile
from bridge.trt import gpus
from graph_fixes import Target

# Of the host's memory and of the GPU's, for each process.
_MEMORY_EACH = 3 << 30
# A builder that hangs on one bucket must not hold up an engine that is otherwise ready.
_LEAST_PATIENCE, _PATIENCE_FACTOR = 30, 2
_POLL_SECONDS = 0.02


class BucketJob:
    """Runs from construction until `result()`. Leaving the `with` block stops it."""

    def __init__(
        self,
        graph: Path,
        boxes: Sequence[Mapping[str, tuple[int, int]]],
        profiles: Sequence[Profile],
        target: Target,
        options: Options,
        most_processes: int | None = None,
    ) -> None:
        self._graph, self._boxes, self._profiles = graph, boxes, profiles
        self._start, self._timeout = time.monotonic(), options.build_timeout
        # Why some bucket is missing from the result.
        self.problems: list[str] = []
        self._children: list[subprocess.Popen[bytes]] = []
        self._workspace = cache.Workspace()
        request = {
            **settings(options, target),
            "stored": str(graph.absolute()),
            "prefix": PARSER_COPIES,
            "boxes": list(boxes),
            "skip_passes": list(options.skip_passes),
        }
        try:
            count = min(most_processes or len(boxes), len(boxes))
            for index in range(min(count, _most_processes(options.device or 0))):
                log = self._workspace.path / f"{index}.log"
                self._children.append(process.start("bridge.builder.buckets.child", request, log))
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise BuildError(f"TensorRT's builder could not start. {summary(error)}") from error
            raise

    def result(self, earlier_seconds: float = 0.0) -> Buckets | None:
        """Moves the plans beside the graph. One that failed leaves its sizes to the others.

        `earlier_seconds` is how long the conversion took before this job began.
        """
        self._wait(earlier_seconds)
        plans, weights = [], dict[str, Any]()
        for index, box in enumerate(self._boxes):
            written = self._workspace.path / f"{index}.json"
            lost = {"problem": "TensorRT's builder crashed, or ran out of time"}
            outcome: Any = json.loads(written.read_text()) if written.exists() else lost
            if "problem" in outcome:
                room = shapes.describe({name: high for name, (_, high) in box.items()})
                self.problems.append(f"The bucket {room} was left out: {outcome['problem']}")
                continue
            (self._graph.parent / FOLDER).mkdir(exist_ok=True)
            for file in self._workspace.path.glob(f"{index}.plan*"):
                shutil.move(file, self._graph.parent / FOLDER / file.name)
            plans.append({**outcome, "file": f"{FOLDER}/{index}.plan", "ranges": box})
            weights |= outcome["weights"]
        is_complete = covers([plan["ranges"] for plan in plans], self._profiles)
        found = {"plans": plans, "weights": weights, "is_complete": is_complete}
        return Buckets.from_json(found) if plans else None

    def _wait(self, earlier_seconds: float) -> None:
        """While plans keep coming. The stages so far have shown how long this model's take."""
        done, last_plan = 0, time.monotonic()
        patience = _LEAST_PATIENCE + _PATIENCE_FACTOR * (last_plan - self._start + earlier_seconds)
        while any(child.poll() is None for child in self._children):
            now = time.monotonic()
            if done < (count := len(list(self._workspace.path.glob("*.json")))):
                done, last_plan = count, now
            # On a crowded machine the children, which give way to other work, are merely slow.
            crowding = max(os.getloadavg()[0] / len(os.sched_getaffinity(0)), 1)
            if now > min(last_plan + patience * crowding**2, self._start + self._timeout):
                break
            time.sleep(_POLL_SECONDS)
        for child in self._children:
            process.stop(child)

    def __enter__(self) -> BucketJob:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            process.stop(child)
        for path in self._graph.parent.glob(f"{PARSER_COPIES}*"):
            path.unlink()
        self._workspace.remove()


def _most_processes(device: int) -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if gpus.count():
        memory = min(memory, gpus.describe(device).memory)
    return max(min(len(os.sched_getaffinity(0)), memory // _MEMORY_EACH), 1)
