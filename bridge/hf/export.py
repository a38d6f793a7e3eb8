"""Converts a model that generates to the engines that `generate` can drive."""

from __future__ import annotations

import os
from typing import Any

import transformers

from bridge import shapes
from bridge.errors import UsageError
from bridge.export import programs
from bridge.hf import limits
from bridge.hf.causal_lm import CausalLM
from bridge.hf.conversion import TYPICAL_PIECE, Conversion
from bridge.hf.examples import Sources
from bridge.hf.rooms import Rooms
from bridge.hf.seq2seq import Seq2SeqLM, class_for
from bridge.options import Options, whole_number

# A longer prompt is read in pieces, which bounds the engine's scratch memory.
_LONGEST_PIECE = 256
_SHORTEST_WINDOW, _SHORTEST_SOURCE = 256, 128
# Where the model sets no limit of its own, or a high one.
_USUAL_LENGTH = 512


def export_causal_lm(
    model: Any,
    *,
    max_batch: int = 1,
    max_length: int | None = 512,
    precision: str | None = None,
    tokenizer: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    options: Options | None = None,
) -> CausalLM:
    """Convert a decoder-only transformers model, and return it ready for `generate`.

    Args:
        model: What `AutoModelForCausalLM` gives.
        max_batch: The most sequences at once: prompts times beams or returned sequences.
        max_length: The most tokens in a sequence: prompt, padding and new tokens. None is 512,
            or the model's limit if that is lower.
        precision: As for `export_and_build`.
        tokenizer: A tokenizer or processor, to be kept in the bundle.
        output_dir: Where to write the bundle, for `load_causal_lm`.
        options: As for `export_and_build`.
    """
    model = programs.as_module(model)
    if not _can_generate(model) or model.config.is_encoder_decoder:
        raise UsageError(
            f"{type(model).__name__} is not a decoder-only transformers model that can generate.",
            "Load it with AutoModelForCausalLM. bridge.hf.export_seq2seq takes a model with an "
            "encoder, and bridge.export_and_build any other.",
        )
    job = Conversion(model, precision, tokenizer, output_dir, options)
    max_batch = whole_number("max_batch", max_batch, 1)
    max_length = _length("max_length", max_length, 2, model.config.get_text_config(decoder=True))
    ranges = _ranges(max_batch, max_length, _LONGEST_PIECE)
    steps = job.steps(None, ranges, max_length)
    engine, decoder = job.decoder(steps, ranges)
    return CausalLM(engine, model.generation_config, model.config, decoder)


def export_seq2seq(
    model: Any,
    *,
    max_batch: int = 1,
    max_source_length: int | None = None,
    max_length: int | None = None,
    precision: str | None = None,
    tokenizer: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    options: Options | None = None,
) -> Seq2SeqLM:
    """Convert an encoder-decoder model of text, speech or images, ready for `generate`.

    Args:
        model: Such as T5, BART, Whisper or TrOCR, with its head for generation.
        max_batch: The most sequences at once: sources times beams or returned sequences.
        max_source_length: The most tokens in a source of text. None is 512, or the model's limit
            if that is lower. Audio and images have the model's own size.
        max_length: The most tokens on the decoder's side, its prompt included. None is as above.
        precision: As for `export_and_build`.
        tokenizer: A tokenizer or processor, to be kept in the bundle.
        output_dir: Where to write the bundle, for `load_seq2seq`.
        options: As for `export_and_build`.
    """
    model = programs.as_module(model)
    if not _can_generate(model) or not model.config.is_encoder_decoder:
        raise UsageError(
            f"{type(model).__name__} is not an encoder-decoder model that can generate.",
            "Load it with its head, as AutoModelForSeq2SeqLM does. "
            "bridge.hf.export_causal_lm takes a decoder-only model.",
        )
    job, sources = Conversion(model, precision, tokenizer, output_dir, options), Sources(model)
    max_batch = whole_number("max_batch", max_batch, 1)
    max_length = _length("max_length", max_length, 2, model.get_decoder().config)
    ranges = _ranges(max_batch, max_length, 1)
    if sources.shape:
        steps = job.steps(sources, ranges, max_length)
        ranges["source"] = (steps.cross[0].shape[2],) * 3
    else:
        most = _length("max_source_length", max_source_length, 1, model.get_encoder().config)
        steps = job.steps(sources, ranges, min(max_length, max(most, 2)))
        ranges["source"] = (min(most, _SHORTEST_SOURCE),) * 2 + (most,)
    encoder = job.encoder(sources, steps, Rooms.of(ranges))
    engine, decoder = job.decoder(steps, ranges)
    return class_for(model.config)(encoder, engine, decoder, model.config, model.generation_config)


def _ranges(max_batch: int, max_length: int, piece: int) -> dict[str, shapes.Range]:
    window = min(max_length, _SHORTEST_WINDOW)
    piece = min(piece, window)
    return {
        "batch": (1, 1, max_batch),
        "seq": (1, min(piece, TYPICAL_PIECE), piece),
        "window": (window, window, max_length),
    }


def _can_generate(model: Any) -> bool:
    return isinstance(model, transformers.PreTrainedModel) and model.can_generate()


def _length(name: str, value: Any, least: int, config: Any) -> int:
    limit = limits.positions(config) or shapes.LARGEST_SIZE
    value = whole_number(name, min(limit, _USUAL_LENGTH) if value is None else value, least)
    if value > limit:
        raise UsageError(
            f"{name} is {value}, but the model has {limit} positions.",
            f"Pass {name}={limit} or less.",
        )
    return value
