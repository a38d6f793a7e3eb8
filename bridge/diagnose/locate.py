"""Finds the first tensor, in graph order, at which two graphs part."""

from __future__ import annotations

import contextlib
import heapq
from dataclasses import asdict, dataclass
from typing import Any

from bridge.diagnose import pieces
from bridge.diagnose.differences import TensorDifference, measure
from bridge.diagnose.graph import Graph
from bridge.diagnose.pair import Pair, first_failing
from bridge.diagnose.tensor_files import Feed
from bridge.errors import BridgeError, BuildError, Place, RunError
from bridge.options import Tolerance
from graph_fixes import Origin

# Of the nodes at which the error jumps most, this many are run alone.
_JUMPS_TRIED = 2
# Relative errors below this are rounding, and make no jump.
_NOISE = 1e-4


@dataclass(frozen=True)
class Location:
    difference: TensorDifference
    node: str
    op: str
    origin: Origin | None
    # The graph cut off after this node differs, and cut off before it does not.
    confirmed: bool = False
    # The node differs by itself, on the reference's inputs. None if that could not be run.
    alone: bool | None = None
    # The nodes just before it that the reference lacks, and that may be the cause instead.
    unmatched: tuple[Place, ...] = ()
    # Where the small errors of many right nodes first pass the tolerance, if that is elsewhere.
    drift: str | None = None

    def __str__(self) -> str:
        found = self.difference
        slightly = f"is off by up to {found.max_abs_error or 0:.3g}, where all before it is equal"
        evidence = ["Confirmed by bisection." if self.confirmed else "Not confirmed by bisection."]
        if self.drift:
            evidence = [f"Errors that build up first pass the tolerance at {self.drift}."]
        if self.alone:
            evidence.append("The node differs alone, on the reference's inputs.")
        elif self.alone is False and found.problem:
            evidence.append("Alone the node is right: the error builds up, or comes of fusion.")
        lines = [
            f"First difference: {found.name}, from the {self.op} node {self.node}",
            *(f"  {line}" for line in str(Place(self.origin)).splitlines()),
            f"  It {found.problem or slightly}.",
            f"  {' '.join(evidence)}",
        ]
        if self.unmatched:
            heading = "The cause may also lie in these nodes before it, which the reference lacks:"
            lines.append(str(BridgeError(heading, places=self.unmatched)))
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        origin = asdict(self.origin) if self.origin else None
        return {**asdict(self), "difference": self.difference.to_json(), "origin": origin}


def locate(pair: Pair, *, outputs_differ: bool) -> Location | None:
    """Exposing every tensor gives a suspect in one run, but changes what TensorRT fuses, which
    can hide a fault or make one. Bisection over graphs that are cut off then settles it."""
    suspect = first_exposed(pair)
    if suspect is None and not outputs_differ:
        return None
    trials: dict[int, list[TensorDifference] | None] = {0: []}

    def differs(count: int) -> bool:
        if count not in trials:
            trials[count] = None
            with contextlib.suppress(BuildError, RunError):
                trials[count] = [d for d in pair.measured(pair.frontier(count)) if d.problem]
        return bool(trials[count])

    guess = None if suspect is None else pair.exposable.index(suspect.name) + 1
    # Where the outputs match, the difference fades after the suspect.
    total = len(pair.exposable) if outputs_differ or guess is None else guess
    count = first_failing(differs, total, guess) if total else 0
    found = (trials[count] or [])[-1] if differs(count) else suspect
    if found is None:
        return None
    alone = pair.differs_alone(found.name)
    confirmed = differs(count) and not differs(count - 1) and trials[count - 1] is not None
    if alone is False and (cause := lone_culprit(pair, but=found.name)) is not None:
        return _location(pair, cause, alone=True, drift=found.name)
    if not outputs_differ and not alone:
        return None
    if alone is False and pair.is_repeatable:
        # A fault within the tolerance, which later nodes make larger.
        cause = next((d for d in pair.exposed() if d.max_abs_error or d.problem), found)
        if cause.name != found.name:
            return _location(pair, cause, alone=False, drift=found.name)
    return _location(pair, found, confirmed=confirmed, alone=alone)


def locate_against(saved: Feed, graph: Graph, tolerance: Tolerance) -> Location | None:
    """Against inner tensors that were saved elsewhere, which cannot be bisected."""
    tensors = pieces.computed(graph.model)
    names = [name for name in tensors if name in saved]
    for name, actual in (graph.piece(names).run() if names else {}).items():
        if not (difference := measure(name, saved[name], actual, tolerance)):
            node = tensors[name].inputs[0]
            return Location(difference, node.name, node.op, graph.model.origins.get(node.name))
    return None


def first_exposed(pair: Pair) -> TensorDifference | None:
    return next((difference for difference in pair.exposed() if difference.problem), None)


def lone_culprit(pair: Pair, but: str) -> TensorDifference | None:
    """A node that is wrong by itself. Rounding errors may pass the tolerance well before it."""
    errors: dict[str, float] = {}
    jumps = []
    for difference in pair.exposed():
        name, error = difference.name, difference.max_rel_error
        is_unlike = error is None or len({*difference.nan}) > 1 or len({*difference.inf}) > 1
        errors[name] = 1.0 if is_unlike else min(error or 0.0, 1.0)
        before = [errors.get(read, 0.0) for read in pieces.reads(pair.tensors[name].inputs[0])]
        if difference.problem and name != but:
            jumps.append((errors[name] / max([_NOISE, *before]), difference))
    steepest = heapq.nlargest(_JUMPS_TRIED, jumps, key=lambda jump: jump[0])
    return next((found for _, found in steepest if pair.differs_alone(found.name)), None)


def _location(pair: Pair, found: TensorDifference, **evidence: Any) -> Location:
    model = pair.other.model
    *before, node = pieces.needs(model, [found.name], set(pair.shared) - {found.name})[0]
    unmatched = tuple(Place(model.origins.get(n.name), f"{n.op} node {n.name}") for n in before)
    origin = pair.origin(found.name)
    return Location(found, node.name, node.op, origin, unmatched=unmatched, **evidence)
