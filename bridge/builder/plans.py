"""Which plans an engine gets, and the graph that each is built from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx

import graph_fixes
from bridge import cache
from bridge.builder import open_attention
from bridge.builder.job import BuildJob
from bridge.builder.parser_copy import optional_rewrites
from bridge.options import Options
from bridge.runtime import PlanFile
from bridge.shapes import Profile, Sizes
from bridge.signature import Signature
from graph_fixes import Model, Target, query
from graph_fixes.passes.speed.recurrent_loop import recurrent_loop
from graph_fixes.passes.tidy.fold_constants import fold_constants

# Passes that change how an engine runs, and not the bundle's graph.
BUILD_PASSES = (recurrent_loop,)
BUILD_PASS_NAMES = (recurrent_loop.name, *optional_rewrites())


@contextlib.contextmanager
def building(
    graph: Path, folder: Path, signature: Signature, profiles: Sequence[Profile], options: Options
) -> Iterator[Callable[[], tuple[PlanFile, ...]]]:
    """Start to build the plans for `graph` into `folder`. The function given waits for them.

    All profiles share one plan, and so one copy of the weights. The exception is a pinned profile
    of a graph with a loop, which becomes a CUDA graph only with its sizes written into the graph.
    """
    every_profile = dict(enumerate(profiles))
    nodes = onnx.load(graph, load_external_data=False).graph.node
    with contextlib.ExitStack() as stack:
        sources = {"model": (graph, every_profile)}
        if any(node.op_type in open_attention.LOOPS for node in nodes):
            sources = _loop_sources(
                graph, every_profile, options, stack.enter_context(cache.Workspace())
            )
        jobs = [
            stack.enter_context(BuildJob(source, folder / f"{name}.plan", signature, own, options))
            for name, (source, own) in sources.items()
        ]
        yield lambda: tuple(job.result() for job in jobs)


def _loop_sources(
    graph: Path, profiles: dict[int, Profile], options: Options, scratch: Path
) -> dict[str, tuple[Path, dict[int, Profile]]]:
    """By plan name: its graph, and its profiles by their index in the engine."""
    ranged = {index: profile for index, profile in profiles.items() if profile.volume > 1}
    groups = [ranged] if ranged else []
    groups += [{index: profile} for index, profile in profiles.items() if index not in ranged]
    passes = [step for step in BUILD_PASSES if step.name not in options.skip_passes]
    sources: dict[str, tuple[Path, dict[int, Profile]]] = {}
    for group in groups:
        first = min(group)
        name = f"profile{first}" if sources else "model"
        model = graph_fixes.load(graph, trust_shapes=True)
        if first not in ranged:
            _write_sizes(model, group[first].opt)
        graph_fixes.run_passes(model, Target(), [fold_constants, *passes])
        graph_fixes.save(model, scratch / f"{name}.onnx")
        sources[name] = scratch / f"{name}.onnx", group
    return sources


def _write_sizes(model: Model, sizes: Sizes) -> None:
    pinned = Target({name: (size, size) for name, size in sizes.items()})
    for graph in model.graphs():
        for tensor in graph.tensors().values():
            if tensor.shape is not None and not query.is_static(tensor.shape):
                values = map(pinned.upper_bound, tensor.shape)
                pairs = zip(tensor.shape, values, strict=True)
                tensor.shape = [dim if value is None else value for dim, value in pairs]
