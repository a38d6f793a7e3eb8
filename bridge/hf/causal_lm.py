"""An engine in the shape of a transformers model, so that transformers' own `generate` runs it."""

from __future__ import annotations

import copy
import json
import os
import threading
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from bridge import bundle
from bridge.errors import BundleError, CallError, summary
from bridge.hf import limits
from bridge.hf.decoder import INPUTS, Decoder
from bridge.runtime import Engine

GENERATION_FILE = "generation_config.json"

# transformers has renamed the argument, and the output, that carries the cache.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


def load_causal_lm(
    path: str | os.PathLike[str], backend: str = "tensorrt", *, device: int = 0
) -> CausalLM:
    """Open the folder that `export_causal_lm(output_dir=...)` wrote."""
    # The engine's own CUDA graphs would each hold a copy of the cache.
    engine = bundle.load(path, backend, device=device, max_cuda_graphs=0)
    assert engine.path is not None
    if [spec.name for spec in engine.signature.inputs] != INPUTS:
        raise BundleError(
            f"{engine.path} was not written by export_causal_lm.", "Open it with bridge.load."
        )
    try:
        settings = json.loads((engine.path / GENERATION_FILE).read_bytes())
        return CausalLM(engine, transformers.GenerationConfig.from_dict(settings))
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(
            f"{engine.path / GENERATION_FILE} cannot be read. {summary(error)}",
            "Copy it from the model's own folder, or export the model again.",
        ) from error


@dataclass
class CacheHandle:
    """Stands for what the decoder's buffers hold, until another sequence is started in them."""

    decoder: Decoder
    length: int = 0
    batch: int = 0
    is_compileable = is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.decoder.reorder(beam_idx, self.length)


class CausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Has one cache, so calls of `generate` from several threads take turns."""

    def __init__(self, engine: Engine, generation_config: transformers.GenerationConfig) -> None:
        decoder = Decoder(engine)
        config = transformers.PreTrainedConfig.from_dict({"attn_implementation": "eager"})
        config.vocab_size, config.max_position_embeddings = decoder.vocab_size, decoder.max_length
        super().__init__(config)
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
        """The engine's. Inside `generate` it is the prompt's, where the tokens are then chosen."""
        return getattr(self._caller, "device", None) or self._decoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """transformers' `generate`, for greedy search, sampling and beam search."""
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        limits.check_call(prompt, kwargs, self._decoder)
        with self._turn:
            self._caller.device = None if prompt is None else prompt.device
            try:
                return super().generate(inputs, *args, **kwargs)
            finally:
                self._caller.device = None

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: CacheHandle | None = None,
        cache: CacheHandle | None = None,
        return_dict: bool = True,
    ) -> CausalLMOutputWithPast:
        """The logits of the last token alone, as [batch, 1, vocabulary]."""
        handle = past_key_values if cache is None else cache
        if handle is None:
            limits.check_prompt(input_ids, attention_mask, self._decoder)
            handle = self._handle = CacheHandle(self._decoder, batch=len(input_ids))
        elif handle is not self._handle or handle.batch != len(input_ids):
            raise CallError(
                "That cache is not the one that this model holds for these sequences.",
                "Pass the cache of its latest call, or none.",
            )
        start, end = handle.length, handle.length + input_ids.shape[1]
        limits.check_length(end, self._decoder)
        if position_ids is None:
            position_ids = torch.arange(start, end)
        logits = self._decoder.read(input_ids, position_ids, attention_mask, start)
        handle.length = end
        return CausalLMOutputWithPast(logits=logits.to(input_ids.device), **{_CACHE: handle})  # type: ignore[arg-type]

    def close(self) -> None:
        """Free the GPU memory now."""
        with self._turn:
            self._handle = None
            self._decoder.close()

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, **kwargs: Any
    ) -> dict[str, Any]:
        handle = kwargs.get(_CACHE) if kwargs.get("use_cache", True) else None
        known = handle.length if isinstance(handle, CacheHandle) else 0
        positions = kwargs.get("position_ids")
        return {
            "input_ids": input_ids[:, known:],
            "attention_mask": kwargs.get("attention_mask"),
            "position_ids": None if positions is None else positions[:, known:],
            "cache": handle,
        }

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        limits.check_model_arguments(model_kwargs)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        config, model_kwargs = super()._prepare_generation_config(*args, **kwargs)  # type: ignore[misc]
        limits.check_settings(config)
        return config, model_kwargs

    def _prepare_cache_for_generation(self, config: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        """The buffers exist already, and `config` now holds the final length."""
        limits.check_length(config.max_length, self._decoder)
