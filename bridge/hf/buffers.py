"""The inputs and outputs of a decoder's engine, for every room at once."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from bridge.hf.rooms import Room, Rooms
from bridge.hf.storage import ALIGNMENT, KeyValues, aligned, front, memory
from bridge.signature import Signature

INPUTS = ["input_ids", "position_ids", "attention_mask", "start", "last"]


@dataclass(frozen=True)
class Views:
    """The buffers in the shapes of one room."""

    ids: Tensor
    positions: Tensor
    mask: Tensor
    source_mask: Tensor
    logits: Tensor
    entries: Tensor
    # The entries again, as the cache takes them.
    parts: list[Tensor]
    # All, in the engine's order.
    inputs: list[Tensor]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.logits, self.entries]


class Buffers:
    def __init__(self, signature: Signature, rooms: Rooms, device: torch.device) -> None:
        batch, length, source = rooms.batches[-1], rooms.windows[-1], rooms.sources[-1]
        tokens = aligned(max(room.batch * room.seq for room in rooms.all()))
        past, cross = (
            [spec for spec in signature.inputs if spec.name.startswith(kind)]
            for kind in ("past", "cross")
        )
        self.past = KeyValues(past, batch, length, device)
        self.cross = KeyValues(cross, batch, source, device)
        self.control = memory(2 * ALIGNMENT + 2 * tokens, torch.int64, device).zero_()
        last, self._ids, start, self._positions = self.control.split([ALIGNMENT, tokens] * 2)
        self.start, self.last = start[:1], last[:1]
        # `start` and the positions, which one kernel moves on.
        self.counters = self.control[ALIGNMENT + tokens :]
        self._mask = memory(batch * length, torch.int64, device).fill_(1)
        self._source_mask = memory(batch * source, torch.int64, device).fill_(1)
        logits, entries = signature.outputs
        assert logits.shape is not None
        self.vocab_size = int(logits.shape[-1] or 0)
        self._logits = memory(batch * self.vocab_size, getattr(torch, logits.dtype), device)
        self._entries = memory(tokens * self.past.width, getattr(torch, entries.dtype), device)
        self._views: dict[Room, Views] = {}

    def views(self, room: Room) -> Views:
        if room not in self._views:
            with torch.inference_mode(False):
                self._views[room] = self._cut(*room)
        return self._views[room]

    def _cut(self, batch: int, seq: int, window: int, source: int) -> Views:
        ids, positions = front(self._ids, batch, seq), front(self._positions, batch, seq)
        mask, source_mask = (
            front(self._mask, batch, window),
            front(self._source_mask, batch, source),
        )
        inputs = [ids, positions, mask, self.start, self.last, *self.past.tensors(batch, window)]
        inputs += [*self.cross.tensors(batch, source), source_mask] if source else []
        logits = front(self._logits, batch, 1, self.vocab_size)
        entries = front(self._entries, batch, seq, self.past.width)
        parts = self.past.split(entries)
        return Views(ids, positions, mask, source_mask, logits, entries, parts, inputs)
