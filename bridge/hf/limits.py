"""What `generate` may ask of an engine. Everything else is refused before a token is made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.generation import GenerationMode

from bridge.errors import CallError
from bridge.hf.decoder import Decoder

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
_MODEL_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "past_key_values", "cache")
_SUPPORTED = "The engine does greedy search, sampling and beam search, from token ids to logits."


def check_call(prompt: Any, kwargs: Mapping[str, Any], decoder: Decoder) -> None:
    """What transformers acts on before it validates anything."""
    _check_cache(kwargs.get("cache_implementation"))
    if kwargs.get("assistant_model") is not None:
        raise CallError("generate() does not support an assistant_model.", _SUPPORTED)
    if prompt is not None:
        check_prompt(prompt, kwargs.get("attention_mask"), decoder)


def check_prompt(ids: Any, mask: Any, decoder: Decoder) -> None:
    is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64)
    if not is_ids or ids.dim() != 2 or not ids.numel():
        raise CallError(
            "The prompt must be a tensor of token ids, [batch, tokens], with a token at least.",
            'Pass **tokenizer(prompts, padding=True, return_tensors="pt").',
        )
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        raise CallError(f"attention_mask must be a tensor shaped like the ids, {list(ids.shape)}.")
    if len(ids) > decoder.max_batch:
        raise CallError(
            f"The batch has {len(ids)} sequences, counting beams and returned sequences, "
            f"but the model was exported with max_batch={decoder.max_batch}.",
            "Split the batch, or export again with a larger max_batch.",
        )
    check_length(ids.shape[1], decoder)
    # TensorRT reads zeros for an id outside the table, and says nothing.
    if ((ids < 0) | (ids >= decoder.vocab_size)).any():
        raise CallError(
            f"The prompt has a token id outside the model's 0 to {decoder.vocab_size - 1}.",
            "Use the model's own tokenizer, and pad with a token that the model has.",
        )


def check_length(length: int, decoder: Decoder) -> None:
    if length > decoder.max_length:
        raise CallError(
            f"The prompt and the new tokens come to {length}, "
            f"but the model was exported with max_length={decoder.max_length}.",
            "Shorten the prompt, lower max_new_tokens, or export again with a larger max_length.",
        )


def check_model_arguments(arguments: Mapping[str, Any]) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if unknown := [name for name in given if name not in _MODEL_ARGUMENTS]:
        raise CallError(f"generate() does not support {', '.join(unknown)}.", _SUPPORTED)


def check_settings(config: Any) -> None:
    if (mode := config.get_generation_mode()) not in _MODES:
        raise CallError(f"generate() does not support {mode.value.replace('_', ' ')}.", _SUPPORTED)
    if config.guidance_scale not in (None, 1):
        raise CallError("generate() does not support guidance_scale.", _SUPPORTED)
    if config.prefill_chunk_size is not None:
        raise CallError(
            "generate() does not support prefill_chunk_size.",
            "Leave it out: the engine reads long prompts in pieces by itself.",
        )
    _check_cache(config.cache_implementation)


def _check_cache(implementation: str | None) -> None:
    if implementation not in (None, "static", "dynamic"):
        raise CallError(
            f"generate() does not support cache_implementation={implementation!r}.",
            "Leave it out: the engine has a cache of its own.",
        )
