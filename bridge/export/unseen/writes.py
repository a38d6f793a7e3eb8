"""Finds the line of a write in place that torch's export fails on only after the trace."""

from __future__ import annotations

from bridge.errors import ExportError, Place
from bridge.export.ports.source import Source
from bridge.export.unseen.rehearsal import Rehearsal
from bridge.export.unseen.tensor_state import written_in_place

# What torch says of a write into a tensor that is no buffer.
_SIGNS = ("is mutated in the forward method", "fake tensor in the exported program constant")


def refuse_writes(source: Source, error: ExportError) -> None:
    if not any(sign in str(error.__cause__) for sign in _SIGNS):
        return
    sizes = source.axes.solve([tensor.shape for tensor in source.call.tensors.values()])
    rehearsal = Rehearsal(source.module, source.call, source.axes, sizes).off_gpu()
    buffers = {f"self.{name}" for name, _ in source.module.named_buffers()}
    advice = "register it as a buffer and write into that, without .data; or use a new tensor."
    places = [
        Place(origin, f"This writes into {name}, which is no buffer.", advice)
        for name, origin in written_in_place(rehearsal).items()
        if name not in buffers
    ]
    if places:
        cause = "The model writes in place where torch's export cannot follow."
        raise ExportError(cause, places=places) from error.__cause__
