"""Finds, by the error at the outputs, the few lines that must stay in float32."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable

from bridge.precision.convert import data_nodes
from bridge.precision.hazards import Kept
from graph_fixes import Model

# Each trial converts the graph and runs it. What is undecided after them stays in float32.
_MOST_TRIALS = 32
_HEAVY = frozenset({"Attention", "Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul"})
_WHY = "the outputs are too far off otherwise"


def by_error(
    model: Model, kept: Kept, is_close: Callable[[Kept], bool], seconds: float = math.inf
) -> Kept:
    """`kept`, and what else is needed for `is_close`. No trial starts after `seconds`.

    Starts from everything in float32, and releases halves, quarters and so on. Nodes from one
    source line go together, since every layer that runs the line has the same trouble.
    """
    candidates = data_nodes(model) - kept.keys()
    lines = collections.defaultdict(list)
    for node in model.nodes():
        if node.name in candidates:
            origin = model.origins.get(node.name)
            lines[
                node.op not in _HEAVY,
                (origin.file, origin.line) if origin and origin.file else (node.op, 0),
            ].append(node.name)
    # The heavy operators first, where the time is.
    groups = [lines[key] for key in sorted(lines, key=lambda key: key[0])]
    held = {name: _WHY for group in groups for name in group}
    pending = collections.deque([groups])
    deadline = time.monotonic() + seconds
    for _ in range(_MOST_TRIALS):
        if not pending or time.monotonic() > deadline:
            break
        part = pending.popleft()
        released = {name for group in part for name in group}
        trial = {name: why for name, why in held.items() if name not in released}
        if is_close({**trial, **kept}):
            held = trial
        elif len(part) > 1:
            pending += [part[: len(part) // 2], part[len(part) // 2 :]]
        elif len(part[0]) > 1:
            pending.append([[name] for name in part[0]])
    return {**held, **kept}
