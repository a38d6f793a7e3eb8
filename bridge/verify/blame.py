"""Finds the stage that made a graph wrong, and the lines to show for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import graph_fixes
from bridge.errors import Place
from bridge.export.exported import Side
from bridge.verify.cases import Outcome
from graph_fixes import Model, Pass, Target, driver, query


def first_wrong_pass(
    exported: Model, target: Target, passes: Sequence[Pass], is_right: Callable[[Model], bool]
) -> tuple[str, list[Place]] | None:
    """Run the passes again, checking after each. None if the graph was never right."""
    model = graph_fixes.clone(exported)
    was_right = is_right(model)
    culprit = None
    for name, changes in driver.steps(model, target, passes):
        now_right = is_right(model)
        if was_right and not now_right:
            culprit = name, [Place(origin, f"Rewritten by {name}.") for origin in changes if origin]
        was_right = now_right
    return culprit


def places_of(outcome: Outcome, model: Model, sides: Sequence[Side] = ()) -> list[Place]:
    """The failed node or else the output's line, and the branches that lead to these sizes."""
    branches = [
        Place(origin, f"These sizes take the side {side.condition}.")
        for side in sides
        if side.holds(outcome.check.sizes)
        for origin in side.origins
    ]
    return [*_node_places(outcome, model), *branches]


def _node_places(outcome: Outcome, model: Model) -> list[Place]:
    if outcome.error is not None:
        words = re.findall(r"[\w./]+", str(outcome.error.__cause__ or outcome.error))
        return [
            Place(model.origins[word], "This node failed.")
            for word in words
            if word in model.origins
        ][:1]
    tensor = next((tensor for tensor in model.graph.outputs if tensor.name == outcome.output), None)
    node = query.producer(tensor)
    origin = model.origins.get(node.name) if node else None
    return [Place(origin, f"Output {outcome.output} is computed here.")] if origin else []
