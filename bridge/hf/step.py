"""A causal language model as one function of tensors, which serves both prefill and decode."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

# Takes the place of the cache, for a first call that finds out how wide it must be.
UNKNOWN_WIDTH = 0


class Step(torch.nn.Module):
    """Reads some tokens after those in the cache, which it leaves for the caller to update.

    The cache is [batch, max_length, width]: for each position, every layer's keys and values
    side by side. Its shape never changes, so neither does that of a decode step.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.lm = model
        self.training = False
        self._parameter_names = set(inspect.signature(model.forward).parameters)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        start: Tensor,
        cache: Tensor,
    ) -> dict[str, Tensor]:
        """`attention_mask` is [batch, max_length], and `start` the first token's place in it."""
        window = _Window(cache, start[0], input_ids.shape[1])
        optional = {"position_ids": position_ids, "logits_to_keep": 1}
        arguments = {name: optional[name] for name in optional.keys() & self._parameter_names}
        layers: list[Any] = [_Layer(window) for _ in range(self._layer_count())]
        arguments["cache" if "cache" in self._parameter_names else "past_key_values"] = Cache(
            layers=layers
        )
        result = self.lm(
            input_ids=input_ids,
            attention_mask=attention_mask,
            use_cache=True,
            return_dict=True,
            **arguments,
        )
        if not window.entries:
            raise TypeError("the model put no keys and values into its cache")
        places = start + torch.arange(input_ids.shape[1], device=start.device)
        is_token = attention_mask.index_select(1, places)[..., None] != 0
        # What a model computes at padding is arbitrary, and may be NaN.
        entries = torch.where(is_token, torch.cat(window.entries, dim=-1), 0)
        return {"logits": result.logits[:, -1:], "entries": entries}

    def _layer_count(self) -> int:
        config: Any = self.lm.config
        return config.get_text_config(decoder=True).num_hidden_layers


class _Window:
    """Lays each layer's new keys or values over its columns of the cache."""

    def __init__(self, cache: Tensor, start: Tensor, count: int) -> None:
        self.start = start
        self.length = cache.shape[1]
        self.entries: list[Tensor] = []
        self._cache = cache
        self._column = 0
        offsets = torch.arange(self.length, device=cache.device) - start
        self._is_old = (offsets < 0)[:, None]
        # Places past the new tokens repeat the last one, which the causal mask hides.
        self._sources = offsets.clamp(min=0).clamp(max=count - 1)

    def joined(self, new: Tensor) -> Tensor:
        """From [batch, heads, new tokens, size] to [batch, heads, max_length, size]."""
        _, heads, _, size = new.shape
        self.entries.append(new.transpose(1, 2).flatten(2).to(self._cache.dtype))
        spread = new.index_select(2, self._sources)
        if self._cache.shape[2] == UNKNOWN_WIDTH:
            return spread
        old = self._cache.narrow(2, self._column, heads * size).unflatten(2, (heads, size))
        self._column += heads * size
        return torch.where(self._is_old, old.transpose(1, 2).to(new.dtype), spread)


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
