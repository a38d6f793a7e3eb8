"""Which plans an engine gets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import graph_fixes
from bridge.builder.engine_graph import EngineGraph, engine_graph, has_loop
from bridge.builder.job import BuildJob
from bridge.options import Options
from bridge.runtime import PlanFile
from bridge.shapes import Profile
from bridge.signature import Signature
from graph_fixes import Pass


@dataclass(frozen=True)
class Building:
    """Calling it waits for the plans."""

    graphs: Sequence[EngineGraph]
    jobs: Sequence[BuildJob]

    def __call__(self) -> tuple[PlanFile, ...]:
        return tuple(job.result() for job in self.jobs)


@contextlib.contextmanager
def building(
    graph: Path,
    folder: Path,
    signature: Signature,
    profiles: Sequence[Profile],
    options: Options,
    first: Sequence[Pass] = (),
    *,
    shares_weights: bool = False,
) -> Iterator[Building]:
    """Start to build the plans for `graph` into `folder`.

    All profiles share one plan, and so one copy of the weights. The exception is a pinned profile
    of a graph with a loop, which needs a graph of its own. With `shares_weights` they take the
    weights as inputs, as buckets do: that is quick to build, and may be slower to run.
    """
    model = graph_fixes.load(graph, trust_shapes=True)
    apart = [i for i, profile in enumerate(profiles) if profile.volume == 1 and has_loop(model)]
    together = [index for index in range(len(profiles)) if index not in apart]
    graphs, jobs = [], list[BuildJob]()
    with contextlib.ExitStack() as stack:
        for group in filter(None, [together, *([index] for index in apart)]):
            own = engine_graph(model, signature, [profiles[i] for i in group], options, first)
            plan = folder / (f"profile{group[0]}.plan" if jobs else "model.plan")
            graphs.append(own)
            job = BuildJob(
                own, graph, plan, signature, group, options, shares_weights=shares_weights
            )
            jobs.append(stack.enter_context(job))
        yield Building(graphs, jobs)
