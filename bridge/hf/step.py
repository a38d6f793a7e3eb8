"""A model that generates, as functions of tensors: its decoder's step, and its encoder."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from bridge.hf.attention import plain_attention
from bridge.hf.layers import ByLayer, CacheParts, has_layers, traced_once, unsealed
from bridge.hf.offsets import CountingFrom

_LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


class _Part(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.lm = model
        self.training = False
        # Whether layers that are alike are traced once.
        self.repeats = has_layers(self)
        self.parameter_names = set(inspect.signature(model.forward).parameters)
        config = model.config.get_text_config(decoder=True)
        # Too many do no harm.
        self._layer_count = max(getattr(config, name, None) or 0 for name in _LAYER_COUNTS)

    def _repeating(
        self, given: Tensor, cache: CacheParts
    ) -> contextlib.AbstractContextManager[None]:
        is_on = self.repeats and is_fake(given)
        return traced_once(self, cache) if is_on else contextlib.nullcontext()

    def _call(self, cache: Cache, optional: dict[str, Any], **arguments: Any) -> Any:
        arguments |= {name: optional[name] for name in optional if name in self.parameter_names}
        arguments["cache" if "cache" in self.parameter_names else "past_key_values"] = cache
        with plain_attention():
            return self.lm(use_cache=True, return_dict=True, **arguments)


class Step(_Part):
    """Reads some tokens after those in the cache, which it leaves for the caller to update.

    `past` holds each layer's keys and its values, as [batch, heads, window, size]. The window is
    as much of the sequence as there is room for, and `start` the first new token's place in it.
    """

    def __init__(self, model: Any, encoded: Any = None) -> None:
        """`encoded` is a result of the model's encoder."""
        super().__init__(model)
        self._encoded_type = type(encoded)
        self._source_width = 0 if encoded is None else encoded.last_hidden_state.shape[-1]

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        start: Tensor,
        last: Tensor,
        past: Sequence[Tensor],
        cross: Sequence[Tensor] = (),
        source_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The logits of the token at `last`, and every token's new keys and values side by side."""
        inputs = input_ids, position_ids, attention_mask, start, last
        logits, new = self.read(*inputs, past, cross, source_mask)
        places = start + torch.arange(input_ids.shape[1], device=start.device)
        is_token = attention_mask.index_select(1, places)[..., None] != 0
        # What a model computes at padding is arbitrary, and may be NaN.
        return {"logits": logits, "entries": torch.where(is_token, side_by_side(new), 0)}

    def read(
        self,
        ids: Tensor,
        positions: Tensor,
        mask: Tensor,
        start: Tensor,
        last: Tensor,
        past: Sequence[Tensor],
        cross: Sequence[Tensor],
        source_mask: Tensor | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """With no `past`, for a first call that finds out what the model keeps."""
        window = _Window(past, start[0], ids.shape[1], mask.shape[1])
        layers = ByLayer(_Layer(window) for _ in range(self._layer_count))
        cross = [part.to(self.lm.dtype) for part in cross]
        cache: Cache = _Cache(layers=layers)
        optional = dict[str, Any](logits_to_keep=last)
        arguments: dict[str, Any]
        if source_mask is None:
            optional["position_ids"] = positions
            arguments = {"input_ids": ids, "attention_mask": mask}
        else:
            cache = _with_cross(cache, cross)
            # Only its shape is read, since the keys of cross-attention are known.
            hidden: Any = torch.zeros((), dtype=self.lm.dtype, device=ids.device)
            hidden = hidden.expand(*source_mask.shape, self._source_width)
            arguments = {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            arguments["encoder_outputs"] = self._encoded_type(last_hidden_state=hidden)
            if self.lm.main_input_name == "input_ids":
                optional["attention_mask"] = source_mask
        with CountingFrom(window.start), self._repeating(ids, CacheParts(past, window.new, cross)):
            result = self._call(cache, optional, **arguments)
        if not window.new:
            raise TypeError("the model put no keys and values into its cache")
        is_chosen = "logits_to_keep" in self.parameter_names
        return result.logits if is_chosen else result.logits.index_select(1, last), window.new


class Encoder(_Part):
    """From the source to the keys and values of every layer's cross-attention."""

    def forward(self, source: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return side_by_side(self.read(source, attention_mask)[1])

    def read(self, source: Tensor, mask: Tensor | None = None) -> tuple[Any, list[Tensor]]:
        """The decoder runs on one token. No result depends on that, so the graph goes without."""
        masks = {} if mask is None else {"attention_mask": mask}
        with plain_attention(), self._repeating(source, CacheParts()):
            encoded = self.lm.get_encoder()(source, **masks, return_dict=True)
        own: list[Any] = [DynamicLayer() for _ in range(self._layer_count)]
        cross: list[Any] = [_CrossLayer() for _ in range(self._layer_count)]
        self._call(
            EncoderDecoderCache(Cache(layers=own), Cache(layers=cross)),
            masks,
            decoder_input_ids=torch.zeros_like(source.flatten(1)[:, :1], dtype=torch.int64),
            encoder_outputs=encoded,
        )
        parts = [t for layer in cross if layer.keys is not None for t in (layer.keys, layer.values)]
        if not parts:
            raise TypeError("the model put no keys and values of cross-attention into its cache")
        return encoded, parts


def side_by_side(parts: Iterable[Tensor]) -> Tensor:
    """From [batch, heads, tokens, size] each to one [batch, tokens, width]."""
    return torch.cat([part.transpose(1, 2).flatten(2) for part in parts], dim=-1)


def _with_cross(own: Cache, cross: Sequence[Tensor]) -> Cache:
    layers = ByLayer(map(_CrossLayer, cross[::2], cross[1::2]))
    cache = EncoderDecoderCache(own, Cache(layers=layers))
    cache.is_updated = ByLayer([True] * len(layers))  # type: ignore[assignment]
    return cache


class _Cache(Cache):
    def get_seq_length(self, layer_idx: Any = 0) -> Any:
        return super().get_seq_length(unsealed(layer_idx))


class _Window:
    """Lays each layer's new keys or values over those of the past."""

    def __init__(self, past: Sequence[Tensor], start: Tensor, count: int, length: int) -> None:
        self.start, self.length = start, length
        self.new: list[Tensor] = []
        self._past = past
        offsets = torch.arange(length, device=start.device) - start
        self._is_old = (offsets < 0)[:, None]
        # Places past the new tokens repeat the last one, which the causal mask hides.
        self._sources = offsets.clamp(min=0).clamp(max=count - 1)

    def joined(self, new: Tensor) -> Tensor:
        """From [batch, heads, new tokens, size] to [batch, heads, window, size]."""
        self.new.append(new)
        spread = new.index_select(2, self._sources)
        if not self._past:
            return spread
        return torch.where(self._is_old, self._past[len(self.new) - 1].to(new.dtype), spread)


class _Layer(DynamicLayer):
    """To the model it is a static cache's layer: of fixed length, filled up to a tensor's value."""

    is_compileable = True

    def __init__(self, window: _Window) -> None:
        super().__init__()
        self._window = window

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._window.joined(key_states), self._window.joined(value_states)

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self._window.length, 0

    def get_seq_length(self) -> Any:
        return self._window.start

    def get_max_length(self) -> int:
        return self._window.length


class _CrossLayer(DynamicLayer):
    """Holds what it is given, with no copy."""

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        super().__init__()
        self.keys, self.values = keys, values

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.keys, self.values = key_states, value_states
        return key_states, value_states

    def get_seq_length(self) -> int:
        return 0
