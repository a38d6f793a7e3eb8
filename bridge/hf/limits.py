"""What `generate` may ask of an engine. Everything else is refused before a token is made."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, Protocol

import torch
from transformers.generation import GenerationMode

from bridge import shapes
from bridge.errors import CallError
from bridge.runtime import Engine

_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)
_POSITIONS = ("max_position_embeddings", "max_target_positions")
_SUPPORTED = "The engine does greedy search, sampling and beam search, from token ids to logits."


class Decoder(Protocol):
    max_batch: int
    max_length: int
    vocab_size: int


def positions(config: Any) -> int | None:
    """How many tokens the model has places for, if it has a limit."""
    found = (getattr(config, name, None) for name in _POSITIONS)
    return next((limit for limit in found if isinstance(limit, int) and limit > 0), None)


def check_call(kwargs: Mapping[str, Any]) -> None:
    """What transformers acts on before it validates anything."""
    _check_cache(kwargs.get("cache_implementation"))
    if kwargs.get("assistant_model") is not None:
        raise CallError("generate() does not support an assistant_model.", _SUPPORTED)


def check_prompt(ids: Any, mask: Any, decoder: Decoder) -> None:
    _check_tokens("prompt", ids, mask, decoder.vocab_size)
    _check_batch(len(ids), decoder.max_batch)
    check_length(ids.shape[1], decoder)


def check_source(source: Any, mask: Any, encoder: Engine, config: Any) -> None:
    spec, ranges = encoder.signature.inputs[0], shapes.overall_ranges(encoder.profiles)
    if "source" in ranges:
        _check_tokens("source", source, mask, getattr(config, "encoder", config).vocab_size)
        if source.shape[1] > (most := ranges["source"][1]):
            raise CallError(
                f"The source has {source.shape[1]} tokens, "
                f"but the model was exported with max_source_length={most}.",
                "Truncate it, or export again with a larger max_source_length.",
            )
    elif not _is_float_batch(source) or source.shape[1:] != spec.shape[1:]:
        raise CallError(
            f"The source must be a floating-point tensor, [{', '.join(map(str, spec.shape))}].",
            'Pass what the model\'s processor gives with return_tensors="pt".',
        )
    _check_batch(len(source), ranges["batch"][1])


def check_audio(features: Any) -> None:
    if not _is_float_batch(features) or features.dim() != 3:
        raise CallError(
            "input_features must be a floating-point tensor, [batch, bins, frames], and not empty.",
            'Pass **processor(audio, sampling_rate=16000, return_tensors="pt").',
        )


def _is_float_batch(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _check_tokens(what: str, ids: Any, mask: Any, vocab_size: int) -> None:
    is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64)
    if not is_ids or ids.dim() != 2 or not ids.numel():
        raise CallError(
            f"The {what} must be a tensor of token ids, [batch, tokens], with a token at least.",
            'Pass **tokenizer(prompts, padding=True, return_tensors="pt").',
        )
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        raise CallError(f"attention_mask must be a tensor shaped like the ids, {list(ids.shape)}.")
    # TensorRT reads zeros for an id outside the table, and says nothing.
    if ((ids < 0) | (ids >= vocab_size)).any():
        raise CallError(
            f"The {what} has a token id outside the model's 0 to {vocab_size - 1}.",
            "Use the model's own tokenizer, and pad with a token that the model has.",
        )


def _check_batch(batch: int, most: int) -> None:
    if batch > most:
        raise CallError(
            f"The batch has {batch} sequences, counting beams and returned sequences, "
            f"but the model was exported with max_batch={most}.",
            "Split the batch, or export again with a larger max_batch.",
        )


def check_length(length: int, decoder: Decoder) -> None:
    if length > decoder.max_length:
        raise CallError(
            f"The prompt and the new tokens come to {length}, "
            f"but the model was exported with max_length={decoder.max_length}.",
            "Shorten the prompt, lower max_new_tokens, or export again with a larger max_length.",
        )


def check_model_arguments(arguments: Mapping[str, Any], known: Container[str]) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if unknown := [name for name in given if name not in known]:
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
