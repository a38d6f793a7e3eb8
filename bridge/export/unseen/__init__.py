"""What a trace cannot record: state, Python's random numbers, swallowed errors, tracing flags.

The trace is watched for signs of each, at next to no cost. Only where there is one does the model
run eagerly, to tell a harmless use from one that the result depends on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes
from bridge.export.unseen.flags import refuse_flagged_code
from bridge.export.unseen.randomness import refuse_randomness
from bridge.export.unseen.rehearsal import rehearse
from bridge.export.unseen.sightings import Sightings, watching
from bridge.export.unseen.state import refuse_state
from bridge.export.unseen.swallowed import refuse_swallowed
from bridge.shapes import Sizes

__all__ = ["Sightings", "refuse_unseen", "watching"]

_MOST_OTHER_SIDES = 3

Ranges = Mapping[str, tuple[int, int]]


def refuse_unseen(
    model: torch.nn.Module,
    call: ExampleCall,
    axes: Axes,
    ranges: Ranges,
    seen: Sightings,
    tries: Sequence[Sizes],
    sides: Sequence[Sizes],
) -> None:
    """Raises an ExportError if an engine made from a trace would not do what the model does.

    The trace holds at `tries`, as `rehearse` takes them, and the model's other traces at `sides`.
    """
    if seen == Sightings() or (rehearsal := rehearse(model, call, axes, tries)) is None:
        return
    if seen.swallowed:
        refuse_swallowed(rehearsal, seen.swallowed)
    if seen.draws or seen.has_flags:
        refuse_randomness(rehearsal)
    # Under a flag, the model may keep state just when it is not traced.
    if seen.changes or seen.has_flags:
        others = [_further(rehearsal.sizes, ranges), *sides[:_MOST_OTHER_SIDES]]
        refuse_state(rehearsal, others, seen.written_buffers)
    if seen.has_flags:
        refuse_flagged_code(rehearsal)


def _further(sizes: Sizes, ranges: Ranges) -> Sizes:
    """Each size doubled, or halved where its range ends."""
    return {
        name: min(2 * sizes[name], high) if sizes[name] < high else max(high // 2, low)
        for name, (low, high) in ranges.items()
    }
