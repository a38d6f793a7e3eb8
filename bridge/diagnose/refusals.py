"""Everything that TensorRT will refuse in a model, and what the passes mend."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

import graph_fixes
from bridge import trt
from bridge.diagnose import pieces
from bridge.diagnose.contender import graph_feed
from bridge.diagnose.contenders import graph_ranges
from bridge.diagnose.graph import ONNXRUNTIME, TENSORRT, Graph
from bridge.diagnose.repair import describe_passes
from bridge.errors import BuildError, Place, RunError
from bridge.export import Exported, Request, export
from bridge.fix import chosen_passes, refusal, repair
from bridge.options import Options
from bridge.report import PassRecord
from bridge.report.progress import Stages
from bridge.shapes import Profile
from bridge.verify.inputs import resized
from graph_fixes import Model, Target

# Each finds one more kind of obstacle.
_MOST_BUILDS = 8


@dataclass(frozen=True)
class Refusals:
    """True if nothing is refused once the passes have run."""

    model: str
    profile: str
    refused: list[Place]
    # Refused in the model as it is, but not after the passes.
    mended: list[Place]
    passes: list[PassRecord]

    def __bool__(self) -> bool:
        return not self.refused

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        verdict = "TensorRT refuses it" if self.refused else "TensorRT builds it"
        when = "after the passes" if self.mended and not self.refused else ""
        lines = [f"{self.model}: {verdict} {when}".strip() + f" ({self.profile})."]
        lines += _listed("Refused:", self.refused) if self.refused else []
        lines += _listed("Refused as it is, and mended:", self.mended) if self.mended else []
        return "\n".join([*lines, *describe_passes(self.passes)])


def check(
    model: Any,
    args: Any = (),
    kwargs: Any = None,
    *,
    dynamic_shapes: Any = None,
    profiles: Any = None,
    options: Options | None = None,
) -> Refusals:
    """Ask the lint, the parser and the builder, before and after the passes. Needs no GPU.

    The arguments are those of `export_and_build`. What cannot be exported raises, as it does there.
    """
    options = options or Options()
    passes, stages = chosen_passes(options), Stages(verbose=options.verbose)
    opset = trt.library(trt.choose(options.library)).opset
    with stages("export", "exporting to ONNX"):
        exported = export(model, Request(args, kwargs, dynamic_shapes, profiles, opset, options))
    profile = max(exported.profiles, key=lambda profile: profile.volume)
    with stages("check", "asking TensorRT"):
        fixed, _ = repair(exported, passes, options)
        after = _objections(fixed.model, exported, profile, fixed.target, options)
        before = after
        if fixed.records:
            before = _objections(exported.model, exported, profile, fixed.target, options)
    left = {place.origin or place.why for place in after}
    mended = [replace(p, advice="") for p in before if (p.origin or p.why) not in left]
    return Refusals(exported.name, str(profile), after, mended, fixed.records)


def _listed(heading: str, places: Sequence[Place]) -> list[str]:
    """One entry for each reason and source line. Nodes with no line are counted, not listed."""
    groups: dict[tuple[object, ...], list[Place]] = {}
    for place in places:
        line = place.origin if place.origin and place.origin.file else None
        groups.setdefault((line, re.sub(r" node \S+:", ":", place.why)), []).append(place)
    lines = [heading]
    for first, *alike in groups.values():
        lines += [f"  {line}" for line in str(first).splitlines()]
        lines += [f"    Likewise {len(alike)} more nodes."] if alike else []
    return lines


def _objections(
    model: Model, exported: Exported, profile: Profile, target: Target, options: Options
) -> list[Place]:
    """TensorRT stops at its first obstacle, so it is asked again without those that are known."""
    signature = exported.signature
    example = resized(signature, exported.example, profile.opt)
    feed = dict(zip((spec.name for spec in signature.inputs), example, strict=True))
    ranges = graph_ranges(model, signature.inputs, profile)
    # With no origins, TensorRT's errors name nodes.
    whole = Graph(
        replace(model, origins={}), TENSORRT, graph_feed(feed, signature.inputs), ranges, options
    )
    nodes = {node.name: node for node in model.nodes()}
    findings = graph_fixes.lint(model, target)
    places, known = refusal(findings).places, {found.node for found in findings}
    refused_ops: set[str] = set()
    for _ in range(_MOST_BUILDS):
        try:
            _without(whole, known | {n for n in nodes if nodes[n].op in refused_ops}).build()
        except BuildError as error:
            named = {p.origin.node: p for p in error.places if p.origin}
            new = {n: p for n, p in named.items() if n in nodes and n not in known}
            for name, place in new.items():
                places.append(replace(place, origin=model.origins.get(name, place.origin)))
            if not new:
                # Of a graph that was cut, this may be the cut's doing.
                return places or error.places or [Place(None, error.cause)]
            known |= set(new)
            refused_ops |= {nodes[name].op for name in new}
        else:
            break
    return places


def _without(graph: Graph, names: set[str]) -> Graph:
    """The nodes' results come from onnxruntime. The whole graph, if that cannot compute them."""
    nodes = [node for node in graph.model.graph.nodes if node.name in names]
    results = [tensor.name for node in nodes for tensor in node.outputs if not tensor.is_empty()]
    if not results:
        return graph
    try:
        given = replace(graph, runtime=ONNXRUNTIME).piece(results).run()
    except RunError:
        return graph
    allowed = pieces.exposable_on_tensorrt(graph.model) & set(pieces.computed(graph.model))
    ends = [
        *(t.name for t in graph.model.graph.outputs),
        *(n for x in nodes for n in pieces.reads(x)),
    ]
    outputs = [n for n in dict.fromkeys(ends) if n in allowed and n not in given]
    is_cuttable = outputs and all(isinstance(value, np.ndarray) for value in given.values())
    return graph.pinned().piece(outputs, given) if is_cuttable else graph
