"""Runs the bundles of the first release, whose cache is one tensor of the whole length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bridge import shapes
from bridge.hf.storage import device_of
from bridge.runtime import Engine

INPUTS = ["input_ids", "position_ids", "attention_mask", "start", "cache"]


class FirstDecoder:
    """Owns the key-value cache. A batch uses its first rows, so one buffer serves every batch."""

    def __init__(self, engine: Engine) -> None:
        ranges = shapes.overall_ranges(engine.profiles)
        cache, logits = engine.signature.inputs[-1], engine.signature.outputs[0]
        assert logits.shape is not None
        self.max_batch, self._longest_piece = ranges["batch"][1], ranges["seq"][1]
        self.max_length, self._width = map(int, cache.shape[1:])
        self.vocab_size = int(logits.shape[-1] or 0)
        self.dtype = getattr(torch, cache.dtype)
        self._logits_dtype = getattr(torch, logits.dtype)
        self._engine = engine
        self.device = device_of(engine)
        self._cache = self._buffer(self.max_batch, self.max_length, self._width, dtype=self.dtype)
        self._mask = self._buffer(self.max_batch, self.max_length)
        self._start = self._buffer(1)
        # Batch size -> its decode step, bound to buffers of its own: call, inputs and outputs.
        self._steps: dict[int, tuple[Any, list[Tensor]]] = {}

    def read(self, ids: Tensor, positions: Tensor, mask: Tensor | None, start: int) -> Tensor:
        """Put the tokens into the cache from `start` on, and return the last one's logits."""
        batch, count = ids.shape
        if start == 0:
            self._mask.zero_()
        self._mask[:batch, : start + count] = 1 if mask is None else mask
        if count == 1 and self.device.type == "cuda":
            return self._replay(ids, positions, start)
        positions = positions.expand_as(ids)
        for done in range(0, count, self._longest_piece):
            piece = slice(done, done + self._longest_piece)
            tokens = [part[:, piece].to(self.device, torch.int64) for part in (ids, positions)]
            self._start.fill_(start + done)
            logits, entries = self._engine.run([*tokens, *self._state(batch)])
            self._cache[:batch, start + done : start + done + entries.shape[1]] = entries
        return logits

    def reorder(self, rows: Tensor, length: int) -> None:
        """Make row i continue what was row `rows[i]`, as beam search does."""
        self._cache[: len(rows), :length] = self._cache[rows.to(self.device), :length]

    def close(self) -> None:
        self._steps.clear()
        self._cache = self._buffer(0, 0, 0)
        self._engine.close()

    def _replay(self, ids: Tensor, positions: Tensor, start: int) -> Tensor:
        batch = len(ids)
        call, (own_ids, own_positions, logits, entries) = self._steps.get(batch) or self._bind(
            batch
        )
        own_ids.copy_(ids)
        own_positions.copy_(positions)
        self._start.fill_(start)
        call.launch()
        self._cache[:batch, start : start + 1] = entries
        return logits.clone()

    def _bind(self, batch: int) -> tuple[Any, list[Tensor]]:
        tokens = [self._buffer(batch, 1), self._buffer(batch, 1)]
        outputs = [
            self._buffer(batch, 1, self.vocab_size, dtype=self._logits_dtype),
            self._buffer(batch, 1, self._width, dtype=self.dtype),
        ]
        call = self._engine.bind([*tokens, *self._state(batch)], outputs)
        self._steps[batch] = call, tokens + outputs
        return self._steps[batch]

    def _state(self, batch: int) -> list[Tensor]:
        return [self._mask[:batch], self._start, self._cache[:batch]]

    def _buffer(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=dtype, device=self.device)
