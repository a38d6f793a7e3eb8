"""An encoder-decoder model on two engines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import Seq2SeqLMOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
from transformers.utils import ModelOutput

from bridge import bundle, shapes
from bridge.errors import BundleError, CallError
from bridge.hf import folder, limits
from bridge.hf.decoder import Decoder
from bridge.hf.engine_model import CACHE, CacheHandle, EngineModel
from bridge.runtime import Engine

# By the number of axes.
_SOURCE_NAMES = {2: "input_ids", 3: "input_features", 4: "pixel_values"}


def load_seq2seq(
    path: str | os.PathLike[str], backend: str = "tensorrt", *, device: int = 0
) -> Seq2SeqLM:
    """Open the folder that `export_seq2seq(output_dir=...)` wrote."""
    engine, manifest = folder.open_decoder(path, backend, device)
    if not folder.has_encoder(manifest):
        raise BundleError(
            f"{engine.path} was not written by export_seq2seq.",
            f"bridge.hf.load_causal_lm opens a decoder-only model. {folder.NOT_FOR_GENERATION}",
        )
    assert engine.path is not None
    config, generation_config = folder.read_configs(engine, manifest)
    encoder = bundle.load(engine.path / folder.ENCODER, backend, device=device)
    (decoder := Decoder(engine)).load_plans(manifest)
    return class_for(config)(encoder, engine, decoder, config, generation_config)


def class_for(config: transformers.PreTrainedConfig) -> type[Seq2SeqLM]:
    return Whisper if isinstance(config, transformers.WhisperConfig) else Seq2SeqLM


@dataclass
class Encoded(ModelOutput):
    """A source as the decoder reads it: the keys and values of cross-attention, side by side."""

    entries: Tensor | None = None


class _Encoder(torch.nn.Module):
    """What `get_encoder()` gives."""

    def __init__(self, engine: Engine, config: Any, device: torch.device) -> None:
        super().__init__()
        self.engine, self._config, self._device = engine, config, device
        self.main_input_name = _SOURCE_NAMES[len(engine.signature.inputs[0].shape)]
        # While a request lasts: its last source, and the result.
        self.remembered: list[Tensor] | None = None

    def forward(self, source: Any = None, attention_mask: Any = None, **others: Any) -> Encoded:
        source = others.get(self.main_input_name) if source is None else source
        spec, *masks = self.engine.signature.inputs
        limits.check_source(source, attention_mask, self.engine, self._config)
        source = source.to(self._device, getattr(torch, spec.dtype))
        if masks:
            mask = torch.ones_like(source) if attention_mask is None else attention_mask
            return Encoded(self.engine.run([source, mask.to(source)])[0])
        # Whisper asks again to detect the language, and for each temperature that it tries.
        if self.remembered and torch.equal(self.remembered[0], source):
            return Encoded(self.remembered[1])
        [entries] = self.engine.run([source])
        if self.remembered is not None:
            self.remembered = [source, entries]
        return Encoded(entries)


class Seq2SeqLM(EngineModel):
    _decoder: Decoder

    def __init__(
        self,
        encoder: Engine,
        engine: Engine,
        decoder: Decoder,
        config: transformers.PreTrainedConfig,
        generation_config: transformers.GenerationConfig,
    ) -> None:
        super().__init__(engine, decoder, config, generation_config)
        self.encoder = _Encoder(encoder, self.config, self._decoder.device)
        self.main_input_name = self.encoder.main_input_name
        self.max_source_length = shapes.overall_ranges(engine.profiles)["source"][1]
        decoder_inputs = "decoder_input_ids", "decoder_attention_mask", "encoder_outputs"
        self._takes = (self.main_input_name, "attention_mask", *decoder_inputs)
        settings = self.generation_config
        if settings.max_length is not None:
            settings.max_length = min(settings.max_length, self.max_length)

    def get_encoder(self, modality: str | None = None) -> torch.nn.Module:
        return self.encoder

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """transformers' `generate`, for greedy search, sampling and beam search."""
        source = kwargs.get(self.main_input_name) if inputs is None else inputs
        limits.check_call(kwargs)
        if (encoded := kwargs.get("encoder_outputs")) is None:
            mask = kwargs.get("attention_mask")
            limits.check_source(source, mask, self.encoder.engine, self.config)
        else:
            # transformers writes each beam's copy into it.
            kwargs["encoder_outputs"] = Encoded(_entries_of(encoded))
        with self._generating(source):
            result = super().generate(inputs, *args, **kwargs)
        if isinstance(result, Tensor):
            return result
        return type(result)(**{name: value for name, value in result.items() if name != CACHE})

    def forward(
        self,
        source: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Encoded | None = None,
        **others: Any,
    ) -> Seq2SeqLMOutput:
        """The logits of each of `decoder_input_ids` that the given cache does not hold yet."""
        ids: Any = decoder_input_ids
        with self._turn:
            handle: Any = others.get(CACHE)
            if handle is None or handle is not self._handle:
                if encoder_outputs is None:
                    encoder_outputs = self.encoder(source, attention_mask, **others)
                handle = self._start(ids, decoder_attention_mask, encoder_outputs, attention_mask)
            logits = torch.cat(list(self._read(ids, decoder_attention_mask, handle)), dim=1)
        return Seq2SeqLMOutput(logits=logits.to(ids.device), **{CACHE: handle})  # type: ignore[arg-type]

    def close(self) -> None:
        super().close()
        self.encoder.engine.close()

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, **kwargs: Any
    ) -> dict[str, Any]:
        names = "attention_mask", "decoder_attention_mask", "encoder_outputs", CACHE
        return {"decoder_input_ids": input_ids, **{name: kwargs.get(name) for name in names}}

    @contextlib.contextmanager
    def _generating(self, prompt: Any) -> Iterator[None]:
        with super()._generating(prompt):
            is_outermost = self.encoder.remembered is None
            self.encoder.remembered = self.encoder.remembered or []
            try:
                yield
            finally:
                if is_outermost:
                    self.encoder.remembered = None

    def _begin(self, ids: Tensor, arguments: dict[str, Any]) -> Tensor:
        mask, source_mask = arguments.get("decoder_attention_mask"), arguments.get("attention_mask")
        handle = self._start(ids, mask, arguments["encoder_outputs"], source_mask)
        for logits in self._read(ids, mask, handle):
            last = logits
        return last

    def _start(self, ids: Any, mask: Any, encoded: Any, source_mask: Any) -> CacheHandle:
        limits.check_prompt(ids, mask, self._decoder)
        if len(entries := _entries_of(encoded)) != len(ids):
            raise CallError(f"There are {len(entries)} sources for {len(ids)} decoder_input_ids.")
        handle = self._new_handle(len(ids))
        self._decoder.attend_to(
            entries, source_mask if self.main_input_name == "input_ids" else None
        )
        return handle

    def _read(self, ids: Tensor, mask: Tensor | None, handle: CacheHandle) -> Iterator[Tensor]:
        """A token at a time, since a decoder's prompt is short."""
        limits.check_length(ids.shape[1], self._decoder)
        unused = torch.zeros(1, dtype=torch.int64, device=self._decoder.device)
        for place in range(handle.length, ids.shape[1]):
            so_far = None if mask is None else mask[:, : place + 1]
            logits = self._decoder.read(ids[:, place : place + 1], unused, so_far, place)
            handle.length = place + 1
            yield logits


class Whisper(WhisperGenerationMixin, Seq2SeqLM):  # type: ignore[misc]
    """With Whisper's own `generate`: languages, timestamps, and audio of any length."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.config.max_target_positions = self.max_length
        # All that `generate` reads of the layers: how many frames make one position.
        frames = int(self.encoder.engine.signature.inputs[0].shape[-1])
        first, second = (SimpleNamespace(stride=[n]) for n in (1, frames // self.max_source_length))
        self.model = SimpleNamespace(encoder=SimpleNamespace(conv1=first, conv2=second))

    def generate(self, input_features: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        limits.check_call(kwargs)
        if kwargs.get("return_token_timestamps"):
            raise CallError(
                "generate() does not support return_token_timestamps, which reads the attention.",
                "return_timestamps=True gives the times of segments.",
            )
        if kwargs.get("encoder_outputs") is not None:
            raise CallError("generate() does not support encoder_outputs.", "Pass input_features.")
        limits.check_audio(input_features)
        with self._generating(input_features):
            return super().generate(input_features, *args, **kwargs)


def _entries_of(encoded: Any) -> Tensor:
    if not isinstance(encoded, Encoded) or encoded.entries is None:
        raise CallError(
            "encoder_outputs must come from this model's own get_encoder().",
            "Leave it out, and pass the source.",
        )
    return encoded.entries
