"""Inputs as generation makes them, for tracing a model and for checking its engines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.errors import UsageError
from bridge.export.scope import borrowed
from bridge.hf.step import Encoder, Step

# A step sees this many earlier tokens, spread over its window. Among thousands, none would count.
_PAST_TOKENS = 12
_SAMPLE_TOKENS = 24


def token_ids(embedding: Any, batch: int, count: int, seed: int = 0) -> Tensor:
    random, weight = torch.Generator().manual_seed(seed), embedding.weight
    return torch.randint(weight.shape[0], (batch, count), generator=random).to(weight.device)


def _special(model: Any, embedding: Any, *names: str) -> int:
    """The first of these tokens that the model has. They reach far larger values than others."""
    found = (getattr(model.generation_config, f"{name}_token_id", None) for name in names)
    ids = (n for each in found if each is not None for n in torch.tensor(each).flatten().tolist())
    return next((n for n in ids if 0 <= n < embedding.weight.shape[0]), 0)


class Sources:
    """The encoder's inputs: text of any length, or audio or an image of the model's one size."""

    def __init__(self, model: Any) -> None:
        self._model, self._encoder = model, model.get_encoder()
        self.name, config = model.main_input_name, self._encoder.config
        self.shape: tuple[int, ...] = ()
        if self.name == "pixel_values" and hasattr(config, "image_size"):
            size = config.image_size
            sides = (size, size) if isinstance(size, int) else size
            self.shape = (getattr(config, "num_channels", 3), *sides)
        elif self.name == "input_features" and hasattr(config, "num_mel_bins"):
            self.shape = (config.num_mel_bins, 2 * config.max_source_positions)
        elif self.name != "input_ids":
            raise UsageError(
                f"{type(model).__name__} takes {self.name} of no fixed size.",
                "export_seq2seq takes models of text, of images, and of audio in fixed windows.",
            )

    def __call__(self, batch: int, source: int = 0) -> tuple[Tensor, ...]:
        model = self._model
        if self.shape:
            values = torch.randn(batch, *self.shape, generator=torch.Generator().manual_seed(0))
            return (values.to(model.device, model.dtype),)
        lengths = (source - torch.arange(batch)[:, None] % 3).clamp(min=1)
        mask = (torch.arange(source) < lengths).long().to(model.device)
        embedding = self._encoder.get_input_embeddings()
        ids, end = token_ids(embedding, batch, source), _special(model, embedding, "eos")
        return ids.scatter(1, lengths.to(ids.device) - 1, end), mask


class Steps:
    """The decoder's inputs. The keys and values are the model's own, of a short sample."""

    def __init__(
        self, model: Any, dtype: torch.dtype, sources: Sources | None, shortest: int
    ) -> None:
        """`dtype` is the cache's. The model takes `shortest` tokens, if perhaps no more."""
        self._model, self._dtype, self.sources = model, dtype, sources
        self.count = min(_SAMPLE_TOKENS, shortest)
        self.source: tuple[Tensor, ...] = ()
        self.cross: list[Tensor] = []
        encoded = None
        if sources is not None:
            self.source = sources(1, self.count)
            with borrowed(encoder := Encoder(model)):
                encoded, self.cross = encoder.read(*self.source)
        self.step = Step(model, encoded)
        decoder = model.get_decoder() if sources else model
        self._embedding = decoder.get_input_embeddings()
        self._first = _special(model, self._embedding, "decoder_start", "bos")
        self.ids = token_ids(self._embedding, 1, self.count)
        self.ids[0, 0] = self._first
        self.past: list[Tensor] = []
        with borrowed(self.step):
            self.past = self.step.read(*self.sample(0, self.count))[1]

    def sample(self, start: int, window: int) -> tuple[Any, ...]:
        """The sample's tokens from `start` on, as one row with no padding."""
        ids, spare = self.ids[:, start:], (0, 0, 0, window - self.count)
        past = [torch.nn.functional.pad(part, spare) for part in self.past]
        positions = start + torch.arange(ids.shape[1], device=ids.device)[None]
        start_and_last = (ids.new_tensor([n]) for n in (start, ids.shape[1] - 1))
        source_mask = ids.new_ones(1, self.cross[0].shape[2]) if self.cross else None
        mask = ids.new_ones(1, window)
        return ids, positions, mask, *start_and_last, past, self.cross, source_mask

    def __call__(
        self, batch: int, seq: int, window: int, source: int = 0, *, is_first: bool = False
    ) -> tuple[Any, ...]:
        """Left-padded rows: at the window's end, or for an odd batch's piece at its start."""
        is_first = is_first or (seq > 1 and batch % 2 == 1 and window < 4 * seq)
        start = 0 if is_first else window - seq
        places, rows = torch.arange(window), torch.arange(batch)[:, None]
        is_seen = (places >= start) | ((places + rows) % max(start // _PAST_TOKENS, 1) == 0)
        padding = (rows % 3).clamp(max=start + seq - 1)
        mask = (is_seen & (places >= padding)).long()
        positions = (places - padding).clamp(min=0)[:, start : start + seq].contiguous()
        last = seq - 1 if seq < 4 else seq - 1 - (batch + window) % 2
        ids = token_ids(self._embedding, batch, seq, seed=1)
        if is_first:
            ids[0, 0] = self._first
        own = positions, mask, torch.tensor([start]), torch.tensor([last])
        inputs = ids, *(t.to(ids.device) for t in own), self._tiled(self.past, batch, window)
        if not source:
            return inputs
        lengths = (source - rows % 3).clamp(min=1) if self.source[1:] else source + 0 * rows
        source_mask = (torch.arange(source) < lengths).long().to(ids.device)
        return *inputs, self._tiled(self.cross, batch, source), source_mask

    def _tiled(self, parts: Sequence[Tensor], batch: int, length: int) -> list[Tensor]:
        """Each row in another order."""
        random = torch.Generator().manual_seed(0)
        places = torch.randint(parts[0].shape[2], (batch, length), generator=random)
        return [part[0].to(self._dtype)[:, places].transpose(0, 1).contiguous() for part in parts]
