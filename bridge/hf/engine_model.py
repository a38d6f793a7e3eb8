"""An engine in the shape of a transformers model, so that transformers' own `generate` runs it."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from bridge.hf import choosing, limits
from bridge.hf.decoder import Decoder
from bridge.hf.first_decoder import FirstDecoder
from bridge.runtime import Engine

# transformers has renamed the argument, and the output, that carries the cache.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


@dataclass
class CacheHandle:
    """Stands for what the decoder's buffers hold, until another sequence is started in them."""

    decoder: Decoder | FirstDecoder
    length: int = 0
    batch: int = 0
    is_replaced: bool = False
    is_compileable = is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        # A logits processor may have called the model, as Whisper's does to detect silence.
        if not self.is_replaced:
            self.decoder.reorder(beam_idx, self.length)


class EngineModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Has one cache, so calls of `generate` from several threads take turns."""

    # The arguments of `generate` that are the model's.
    _takes: tuple[str, ...] = ()

    def __init__(
        self,
        engine: Engine,
        decoder: Decoder | FirstDecoder,
        config: transformers.PreTrainedConfig | None,
        generation_config: transformers.GenerationConfig,
    ) -> None:
        # The base class would look for layers that suit the model's own config.
        super().__init__(transformers.PreTrainedConfig.from_dict({"attn_implementation": "eager"}))
        self.config = self.config if config is None else copy.deepcopy(config)
        self.config.vocab_size = decoder.vocab_size
        self.engine, self.report = engine, engine.report
        self.max_batch, self.max_length = decoder.max_batch, decoder.max_length
        self.generation_config = copy.deepcopy(generation_config)
        self.generation_config.cache_implementation = None
        self.training = False
        self._decoder = decoder
        self._handle: CacheHandle | None = None
        self._turn = threading.RLock()
        self._caller = threading.local()

    @property
    def device(self) -> torch.device:
        """The engine's. Inside `generate` it is the prompt's, where transformers' loop works."""
        return getattr(self._caller, "device", None) or self._decoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    def close(self) -> None:
        """Free the GPU memory now."""
        with self._turn:
            self._handle = None
            self._decoder.close()

    @contextlib.contextmanager
    def _generating(self, prompt: Any) -> Iterator[None]:
        with self._turn:
            before = getattr(self._caller, "device", None)
            self._caller.device = getattr(prompt, "device", before)
            try:
                yield
            finally:
                self._caller.device = before

    def _new_handle(self, batch: int) -> CacheHandle:
        if self._handle is not None:
            self._handle.is_replaced = True
        self._handle = CacheHandle(self._decoder, batch=batch)
        return self._handle

    def _begin(self, ids: Tensor, arguments: dict[str, Any]) -> Tensor:
        """Start new sequences, and return their last token's logits on the engine's device."""
        raise NotImplementedError

    def _sample(  # type: ignore[override]
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        """Greedy search and sampling. Whatever needs each token on the host keeps the loop."""
        settings = logits_processor, stopping_criteria, generation_config
        is_watched = generation_config.return_dict_in_generate or streamer is not None
        if (
            not isinstance(self._decoder, Decoder)
            or is_watched
            or synced_gpus
            or input_ids.device not in (torch.device("cpu"), self._decoder.device)
            or arguments.get(CACHE) is not None
            or not choosing.can_choose(logits_processor, stopping_criteria)
        ):
            loop: Any = super()._sample  # type: ignore[misc]
            return loop(input_ids, *settings, synced_gpus, streamer, **arguments)
        logits = self._begin(input_ids, arguments)
        self._handle = None
        return choosing.choose(input_ids, logits, self._decoder.advance, *settings)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        limits.check_model_arguments(model_kwargs, self._takes)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        config, model_kwargs = super()._prepare_generation_config(*args, **kwargs)  # type: ignore[misc]
        limits.check_settings(config)
        return config, model_kwargs

    def _prepare_cache_for_generation(self, config: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        """The buffers exist already, and `config` now holds the final length."""
        limits.check_length(config.max_length, self._decoder)
