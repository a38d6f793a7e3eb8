"""Converts a causal language model to an engine that `generate` can drive."""

from __future__ import annotations

import dataclasses
import numbers
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bridge import bundle, cache, shapes
from bridge.bundle.write import writing
from bridge.errors import ExportError, UsageError
from bridge.export import failures, programs
from bridge.export.scope import borrowed
from bridge.hf.causal_lm import GENERATION_FILE, CausalLM
from bridge.hf.step import UNKNOWN_WIDTH, Step
from bridge.options import Options
from bridge.pipeline import export_and_build

# A longer prompt is read in pieces, which bounds the engine's scratch memory.
_LONGEST_PIECE = 256
_TYPICAL_PIECE = 16
# Tokens that are already in the cache when a step is verified.
_VERIFIED_PAST = 5


def export_causal_lm(
    model: Any,
    *,
    max_batch: int = 1,
    max_length: int = 512,
    precision: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    options: Options | None = None,
) -> CausalLM:
    """Convert a decoder-only transformers model, and return it ready for `generate`.

    Args:
        model: What `AutoModelForCausalLM` gives.
        max_batch: The most sequences at once: prompts times beams or returned sequences.
        max_length: The most tokens in a sequence: prompt, padding and new tokens.
        precision: As for `export_and_build`.
        output_dir: Where to write the bundle, for `load_causal_lm`.
        options: As for `export_and_build`.
    """
    model = programs.as_module(model)
    _check_arguments(model, max_batch, max_length, options)
    destination = None if output_dir is None else Path(output_dir).expanduser()
    if destination is not None:
        bundle.check_destination(destination)
    max_batch, max_length = int(max_batch), int(max_length)
    examples = _Examples(model, max_length)
    if max_batch * max_length * examples.width > shapes.LARGEST_SIZE:
        raise UsageError(
            f"A cache of {max_batch} x {max_length} tokens, at {examples.width} numbers each, "
            f"is past TensorRT's limit of {shapes.LARGEST_SIZE} elements in a tensor.",
            "Lower max_batch or max_length.",
        )
    piece = min(max_length, _LONGEST_PIECE)
    typical = min(piece, _TYPICAL_PIECE)
    rows, tokens = {0: "batch"}, {0: "batch", 1: "seq"}
    engine = export_and_build(
        examples.step,
        examples(batch=min(max_batch, 2), seq=typical),
        dynamic_shapes=(tokens, tokens, rows, None, rows),
        profiles=[
            {"batch": (1, 1, max_batch), "seq": (1, typical, piece)},
            {"batch": 1, "seq": 1},
            {"batch": max_batch, "seq": 1},
        ],
        make_inputs=examples,
        precision=precision,
        # The engine's own CUDA graphs would each hold a copy of the cache.
        options=dataclasses.replace(options or Options(), max_cuda_graphs=0, buckets=False),
    )
    lm = CausalLM(engine, model.generation_config)
    if destination is not None:
        _publish(lm, destination)
    return lm


def _publish(lm: CausalLM, destination: Path) -> None:
    """The engine's bundle, with the settings that `generate` starts from."""
    assert lm.engine.path is not None
    with cache.Workspace() as workspace, writing(destination):
        folder = shutil.copytree(lm.engine.path, workspace / "bundle")
        settings = lm.generation_config.to_json_string()
        (folder / GENERATION_FILE).write_text(settings, encoding="utf-8")
        bundle.seal(folder, bundle.Manifest.read(folder), lm.report)
        bundle.publish(folder, destination)
    lm.engine.path = destination.absolute()


def _check_arguments(model: Any, max_batch: Any, max_length: Any, options: Any) -> None:
    is_model = isinstance(model, transformers.PreTrainedModel)
    if not is_model or not model.can_generate() or model.config.is_encoder_decoder:
        raise UsageError(
            f"{type(model).__name__} is not a decoder-only transformers model that can generate.",
            "Load it with AutoModelForCausalLM, or convert it with bridge.export_and_build.",
        )
    for name, value, least in (("max_batch", max_batch, 1), ("max_length", max_length, 2)):
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise UsageError(f"{name} is {value!r}; it must be a whole number from {least} up.")
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit is not None and 0 < limit < max_length:
        raise UsageError(
            f"max_length is {max_length}, but the model has {limit} positions.",
            f"Pass max_length={limit} or less.",
        )
    if not isinstance(options, Options | None):
        raise UsageError("options must be a bridge.Options, such as Options(verbose=True).")


class _Examples:
    """Steps as generation makes them: left-padded rows, and a cache that the model has filled."""

    def __init__(self, model: Any, max_length: int) -> None:
        self.step = Step(model)
        self._model = model
        self._max_length = max_length
        self.width = UNKNOWN_WIDTH
        try:
            self.width = self._entries(self._arguments(1, 0, 2)).shape[2]
        except Exception as error:
            raise ExportError(
                f"{type(model).__name__} does not run with a key-value cache of fixed length.",
                "Models with recurrent layers, or with a cache of their own, are not supported.",
                failures.example_error(error, model).places,
            ) from error

    def __call__(self, batch: int, seq: int) -> tuple[Tensor, ...]:
        # A single token is a decode step. Else it is a prompt, or every other time a piece of one.
        past = min(_VERIFIED_PAST, self._max_length - seq) if seq == 1 or batch % 2 == 0 else 0
        *arguments, cache = self._arguments(batch, past, seq)
        if past:
            cache[:, :past] = self._entries(self._arguments(batch, 0, past))
        return (*arguments, cache)

    def _arguments(self, batch: int, start: int, count: int) -> tuple[Tensor, ...]:
        vocabulary = self._model.get_input_embeddings().weight.shape[0]
        random = torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary, (batch, self._max_length), generator=random)
        places, end = torch.arange(self._max_length), start + count
        padding = (torch.arange(batch)[:, None] % 3).clamp(max=end - 1)
        mask = ((places >= padding) & (places < end)).long()
        positions = (places - padding).clamp(min=0)
        cache = torch.zeros(batch, self._max_length, self.width, dtype=self._model.dtype)
        tensors = ids[:, start:end], positions[:, start:end], mask, torch.tensor([start]), cache
        return tuple(tensor.contiguous().to(self._model.device) for tensor in tensors)

    def _entries(self, arguments: tuple[Tensor, ...]) -> Tensor:
        with borrowed(self.step):
            return self.step(*arguments)["entries"]
