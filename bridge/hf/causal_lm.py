"""A decoder-only model on an engine."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from bridge.errors import BundleError, CallError
from bridge.hf import buffers, first_decoder, folder, limits
from bridge.hf.decoder import Decoder
from bridge.hf.engine_model import CACHE, CacheHandle, EngineModel
from bridge.runtime import Engine


def load_causal_lm(
    path: str | os.PathLike[str], backend: str = "tensorrt", *, device: int = 0
) -> CausalLM:
    """Open the folder that `export_causal_lm(output_dir=...)` wrote."""
    engine, manifest = folder.open_decoder(path, backend, device)
    names = [spec.name for spec in engine.signature.inputs]
    if folder.has_encoder(manifest):
        raise BundleError(f"{engine.path} has an encoder.", "Open it with bridge.hf.load_seq2seq.")
    if names != first_decoder.INPUTS and names[: len(buffers.INPUTS)] != buffers.INPUTS:
        raise BundleError(
            f"{engine.path} was not written by export_causal_lm.", folder.NOT_FOR_GENERATION
        )
    config, generation_config = folder.read_configs(engine, manifest)
    if names == first_decoder.INPUTS:
        return CausalLM(engine, generation_config)
    (decoder := Decoder(engine)).load_plans(manifest)
    return CausalLM(engine, generation_config, config, decoder)


class CausalLM(EngineModel):
    _takes = ("input_ids", "attention_mask", "position_ids", "past_key_values", "cache")

    def __init__(
        self,
        engine: Engine,
        generation_config: transformers.GenerationConfig,
        config: transformers.PreTrainedConfig | None = None,
        decoder: Decoder | None = None,
    ) -> None:
        is_first = [spec.name for spec in engine.signature.inputs] == first_decoder.INPUTS
        own = decoder or (first_decoder.FirstDecoder if is_first else Decoder)(engine)
        super().__init__(engine, own, config, generation_config)
        self.config.max_position_embeddings = self.max_length

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """transformers' `generate`, for greedy search, sampling and beam search."""
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        limits.check_call(kwargs)
        if prompt is not None:
            limits.check_prompt(prompt, kwargs.get("attention_mask"), self._decoder)
        with self._generating(prompt):
            return super().generate(inputs, *args, **kwargs)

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
        logits = self._read(input_ids, attention_mask, position_ids, handle).to(input_ids.device)
        return CausalLMOutputWithPast(logits=logits, **{CACHE: self._handle})  # type: ignore[arg-type]

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, **kwargs: Any
    ) -> dict[str, Any]:
        handle = kwargs.get(CACHE) if kwargs.get("use_cache", True) else None
        known = handle.length if isinstance(handle, CacheHandle) else 0
        positions = kwargs.get("position_ids")
        return {
            "input_ids": input_ids[:, known:],
            "attention_mask": kwargs.get("attention_mask"),
            "position_ids": None if positions is None else positions[:, known:],
            "cache": handle,
        }

    def _begin(self, ids: Tensor, arguments: dict[str, Any]) -> Tensor:
        return self._read(ids, arguments.get("attention_mask"), arguments.get("position_ids"), None)

    def _read(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, handle: CacheHandle | None
    ) -> Tensor:
        if handle is None:
            limits.check_prompt(ids, mask, self._decoder)
            handle = self._new_handle(len(ids))
        elif handle is not self._handle or handle.batch != len(ids):
            raise CallError(
                "That cache is not the one that this model holds for these sequences.",
                "Pass the cache of its latest call, or none.",
            )
        elif not ids.shape[1]:
            raise CallError("The prompt has no token beyond those that its cache holds.")
        start, end = handle.length, handle.length + ids.shape[1]
        limits.check_length(end, self._decoder)
        if positions is None:
            positions = torch.arange(start, end, device=self._decoder.device)
        logits = self._decoder.read(ids, positions, mask, start)
        handle.length = end
        return logits
