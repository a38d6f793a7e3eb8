"""Finds the first tensor, in graph order, at which two graphs part."""

from __future__ import annotations

import contextlib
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

# Tensors exposed at a time. All of a large model's would not fit in memory.
_WINDOW = 512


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

    def __str__(self) -> str:
        lines = [
            f"First difference: {self.difference.name}, from the {self.op} node {self.node}",
            *(f"  {line}" for line in str(Place(self.origin)).splitlines()),
            f"  It {self.difference.problem}.",
            "  Confirmed by bisection." if self.confirmed else "  Not confirmed by bisection.",
        ]
        if self.alone is not None:
            lines[-1] += (
                " The node also differs alone, on the reference's inputs."
                if self.alone
                else " Alone the node is right: the error builds up before it, or comes of fusion."
            )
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
                trials[count] = pair.wrong(pair.frontier(count))
        return bool(trials[count])

    guess = None if suspect is None else pair.exposable.index(suspect.name) + 1
    # Where the outputs match, the difference fades after the suspect.
    total = len(pair.exposable) if outputs_differ or guess is None else guess
    count = first_failing(differs, total, guess) if total else 0
    found = (trials[count] or [])[-1] if differs(count) else suspect
    if found is None:
        return None
    alone = _differs_alone(pair, found.name)
    if not outputs_differ and not alone:
        return None
    node = pair.tensors[found.name].inputs[0]
    confirmed = differs(count) and not differs(count - 1) and trials[count - 1] is not None
    model = pair.other.model
    before = pieces.needs(model, [found.name], set(pair.shared) - {found.name})[0][:-1]
    unmatched = tuple(Place(model.origins.get(n.name), f"{n.op} node {n.name}") for n in before)
    return Location(found, node.name, node.op, pair.origin(found.name), confirmed, alone, unmatched)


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
    # TensorRT may refuse a graph with so many outputs; bisection needs no suspect.
    with contextlib.suppress(BuildError, RunError):
        for start in range(0, len(pair.exposable), _WINDOW):
            if wrong := pair.wrong(pair.exposable[start : start + _WINDOW]):
                return wrong[0]
    return None


def _differs_alone(pair: Pair, name: str) -> bool | None:
    try:
        return bool(pair.wrong([name], pair.given([name], set(pair.shared) - {name})))
    except (BuildError, RunError):
        return None
