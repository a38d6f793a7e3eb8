"""Runs a decoder's engine on a sequence, whose keys and values it keeps."""

from __future__ import annotations

import torch
from torch import Tensor

from bridge import bundle, shapes
from bridge.errors import RunError
from bridge.hf import plans
from bridge.hf.buffers import Buffers
from bridge.hf.rooms import Room, Rooms, fitting
from bridge.hf.storage import device_of
from bridge.runtime import Engine
from bridge.runtime.bound import BoundCall
from bridge.runtime.work import CLOSED


class Decoder:
    """No call waits for the GPU. The window grows with the sequence, and a step costs by it."""

    def __init__(self, engine: Engine) -> None:
        self.rooms = Rooms.of(shapes.overall_ranges(engine.profiles))
        self.max_batch, self.max_length = self.rooms.batches[-1], self.rooms.windows[-1]
        self.device = device_of(engine)
        self.dtype = getattr(torch, engine.signature.outputs[0].dtype)
        self._engine = engine
        self._buffers: Buffers | None = Buffers(engine.signature, self.rooms, self.device)
        self.vocab_size = self.buffers.vocab_size
        self.calls: dict[Room, BoundCall] = {}
        # Spare rows and tokens buy fixed shapes, which only a GPU gains by.
        self.is_padding = self._is_on_gpu
        self._room, self._batch, self._length = Room(0, 0, 0), 0, 0
        self._last_positions = torch.empty(0)

    @property
    def buffers(self) -> Buffers:
        if self._buffers is None:
            raise RunError(*CLOSED)
        return self._buffers

    def load_plans(self, manifest: bundle.Manifest) -> None:
        """A room that has none runs on the plan of the whole range."""
        if self._is_on_gpu and manifest.buckets is not None:
            self.rooms = self.rooms.as_stored(plan.room for plan in manifest.buckets.plans)
            self.calls = plans.load(self._engine, manifest, self.rooms, self.buffers)

    def attend_to(self, entries: Tensor, mask: Tensor | None) -> None:
        """Take what the encoder made of a source, for the sequences that are read next."""
        (batch, count, _), cross = entries.shape, self.buffers.cross
        room = Room(self._rows(batch), 1, self.max_length, fitting(count, self.rooms.sources))
        cross.clear(room.batch, room.source)
        cross.write(cross.split(entries), 0)
        own = self.buffers.views(room).source_mask.fill_(1)
        own[:, count:] = 0
        if mask is not None:
            own[:batch, :count] = mask
        self._room = room

    def read(self, ids: Tensor, positions: Tensor, mask: Tensor | None, start: int) -> Tensor:
        """Put the tokens into the cache from `start` on, and return the last one's logits."""
        batch, count = ids.shape
        self._length = start
        if start == 0:
            window = fitting(count, self.rooms.windows)
            self._room = Room(self._rows(batch), 1, window, self._room.source)
            self._batch = batch
            self.buffers.past.clear(self._room.batch, window)
        self._make_room(start + count)
        # Places that are yet to come are hidden by the causal mask.
        own = self.buffers.views(self._room).mask.fill_(1)
        if mask is not None:
            own[:batch, : start + count] = mask
        positions = positions.expand_as(ids)
        while self._length < start + count:
            seq, first = self._next_piece(start, start + count)
            piece = slice(first - start, first - start + seq)
            logits = self._read_piece(ids[:, piece], positions[:, piece], first, seq)
        return logits.clone()

    def advance(self, tokens: Tensor) -> Tensor:
        """As `read` for one more token a row, [batch, 1]. The next call overwrites its result."""
        self._make_room(self._length + 1)
        if self._room.seq > 1:
            return self._read_piece(tokens, self._last_positions + 1, self._length, 1)
        buffers, views = self.buffers, self.buffers.views(self._room)
        views.ids[: self._batch] = tokens
        buffers.counters.add_(1)
        self.launch(self._room)
        buffers.past.write(views.parts, self._length)
        self._length += 1
        return views.logits[: self._batch]

    def reorder(self, rows: Tensor, length: int) -> None:
        """Make row i continue what was row `rows[i]`, as beam search does."""
        self.buffers.past.reorder(rows.to(self.device), length)

    def launch(self, room: Room) -> None:
        """Run the engine on the buffers as they are."""
        views = self.buffers.views(room)
        if room not in self.calls and self._is_on_gpu and room.seq == 1:
            self.calls[room] = self._engine.bind(views.inputs, views.outputs)
        if room in self.calls:
            self.calls[room].launch()
            return
        for own, result in zip(views.outputs, self._engine.run(views.inputs), strict=True):
            own.copy_(result)

    def close(self) -> None:
        if self._is_on_gpu:
            torch.cuda.synchronize(self.device)
        self.calls.clear()
        self._buffers = None
        self._engine.close()

    @property
    def _is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _rows(self, batch: int) -> int:
        return fitting(batch, self.rooms.batches) if self.is_padding else batch

    def _make_room(self, length: int) -> None:
        if length > self._room.window:
            mask = self.buffers.views(self._room).mask.clone()
            self._room = self._room._replace(window=fitting(length, self.rooms.windows))
            self.buffers.past.widen(self._room.window, self._length)
            self.buffers.views(self._room).mask.fill_(1)[:, : mask.shape[1]] = mask

    def _next_piece(self, start: int, end: int) -> tuple[int, int]:
        """Its room and first place. One that would stick out of the window rereads some tokens."""
        rows, left = fitting(self._batch, self.rooms.batches), end - self._length
        seq = self.rooms.piece(rows, self._room.window)
        seq = seq if self.is_padding and left > 1 else min(seq, left)
        first = min(self._length, self._room.window - seq)
        return (seq, first) if first >= start else (1, self._length)

    def _read_piece(self, ids: Tensor, positions: Tensor, first: int, seq: int) -> Tensor:
        (batch, count), buffers = ids.shape, self.buffers
        self._room = self._room._replace(seq=seq)
        views = buffers.views(self._room)
        buffers.control.zero_()
        views.ids[:batch, :count] = ids
        views.positions[:batch, :count] = positions
        buffers.start.fill_(first)
        if count > 1:
            buffers.last.fill_(count - 1)
        self.launch(self._room)
        buffers.past.write([part[:, :, :, :count] for part in views.parts], first)
        self._length, self._last_positions = first + count, positions[:, -1:]
        return views.logits[:batch]
