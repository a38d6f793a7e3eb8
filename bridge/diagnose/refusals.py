"""Everything that TensorRT will refuse in a model, and what the passes mend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import graph_fixes
from bridge import shapes, trt
from bridge.diagnose.graph import TENSORRT, Graph
from bridge.diagnose.repair import describe_passes, run_passes
from bridge.diagnose.subjects import graph_feed, graph_ranges
from bridge.errors import BuildError, Place
from bridge.export import Exported, Request, export
from bridge.fix import chosen_passes, refusal
from bridge.options import Options
from bridge.progress import Stages
from bridge.shapes import Profile
from bridge.verify.inputs import resized
from graph_fixes import Applied, Model, Target


@dataclass(frozen=True)
class Refusals:
    """True if nothing is refused once the passes have run."""

    model: str
    profile: str
    refused: list[Place]
    # Refused in the model as it is, but not after the passes.
    mended: list[Place]
    passes: list[Applied]

    def __bool__(self) -> bool:
        return not self.refused

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        def listed(heading: str, places: Sequence[Place]) -> list[str]:
            return [heading, *(f"  {line}" for p in places for line in str(p).splitlines())]

        verdict = "TensorRT refuses it" if self.refused else "TensorRT builds it"
        when = "after the passes" if self.mended and not self.refused else ""
        lines = [f"{self.model}: {verdict} {when}".strip() + f" ({self.profile})."]
        lines += listed("Refused:", self.refused) if self.refused else []
        lines += listed("Refused as it is, and mended:", self.mended) if self.mended else []
        return "\n".join(
            [*lines, *(["Passes:"] if self.passes else []), *describe_passes(self.passes)]
        )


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
        exported = export(model, Request(args, kwargs, dynamic_shapes, profiles, opset))
    profile = max(exported.profiles, key=lambda profile: profile.volume)
    target = Target(shapes.overall_ranges(exported.profiles))
    with stages("check", "asking TensorRT"):
        fixed = graph_fixes.clone(exported.model)
        applied = run_passes(fixed, target, passes)
        after = _objections(fixed, exported, profile, target, options)
        before = _objections(exported.model, exported, profile, target, options) if applied else []
    left = {place.origin for place in after}
    mended = [replace(place, advice="") for place in before if place.origin not in left]
    return Refusals(exported.name, str(profile), after, mended, applied)


def _objections(
    model: Model, exported: Exported, profile: Profile, target: Target, options: Options
) -> list[Place]:
    signature = exported.signature
    example = resized(signature, exported.example, profile.opt)
    feed = dict(zip((spec.name for spec in signature.inputs), example, strict=True))
    ranges = graph_ranges(model, signature.inputs, profile)
    findings = graph_fixes.lint(model, target)
    places = refusal(findings).places
    try:
        Graph(model, TENSORRT, graph_feed(feed, signature.inputs), ranges, options).build()
    except BuildError as error:
        known = {found.origin or graph_fixes.Origin(module=found.node) for found in findings}
        # The builder stops at its first obstacle, which the lint has told of in better words.
        new = [p for p in error.places if p.origin not in known and (p.origin or not findings)]
        places += new if error.places else [Place(None, error.cause)]
    return places
