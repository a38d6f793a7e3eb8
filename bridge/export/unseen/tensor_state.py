"""Finds the tensors that one call writes and a later call's result depends on."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from bridge.export.snapshot import Snapshot
from bridge.export.unseen.recording import memory_of
from bridge.export.unseen.rehearsal import Rehearsal, Result
from graph_fixes import Origin


@dataclass(frozen=True)
class TensorState:
    # As the model's code would name it: `self.total`, `self.layers.0.past[1]`.
    name: str
    # The line that writes into it; None where the name is given a new tensor instead.
    written_at: Origin | None


def tensor_state(rehearsal: Rehearsal) -> list[TensorState]:
    """State holds something of an earlier input, or moves on from call to call.

    A table that is made once is neither, and what is written but never read reaches no result.
    """
    found: dict[str, TensorState] = {}
    with rehearsal.session() as session:
        recording = session.recording
        previous: Result | None = None
        session.call(rehearsal.inputs)
        for _ in range(2):
            before = session.snapshot()
            result = session.call(rehearsal.inputs)
            read = result.formula.left_over
            state = read & recording.remembers_input
            if previous is not None and previous.formula.digest != result.formula.digest:
                kept = set(_names(session.snapshot())) - set(recording.writes)
                state |= read - kept
            for memory, name in _names(before).items():
                if memory in state:
                    found.setdefault(name, TensorState(name, recording.writes.get(memory)))
            previous = result
    return list(found.values())


def written_in_place(rehearsal: Rehearsal) -> dict[str, Origin]:
    """The model's tensors that a first call writes into, whether or not anything reads them."""
    with rehearsal.session() as session:
        session.call(rehearsal.inputs)
        names, writes = _names(session.start), session.recording.writes
        return {name: writes[memory] for memory, name in names.items() if memory in writes}


def _names(snapshot: Snapshot) -> dict[int, str]:
    """By memory, the nearest name of each tensor."""
    held = (h for h in reversed(snapshot.holders) if isinstance(h.owner, torch.Tensor))
    memories = ((memory_of(holder.saved[0]), holder.path) for holder in held)
    return {memory._cdata: path for memory, path in memories if memory is not None}
