"""The models of the generation benchmark, at full size with random float16 weights."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf

import bridge.hf

PROMPT_TOKENS, LONG_PROMPT, SOURCE_TOKENS, NEW_TOKENS = 32, 1024, 128, 128
BATCHES = (1, 8)


def _llama() -> Any:
    config = hf.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def _t5_base() -> Any:
    config = hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config)


def _whisper_small() -> Any:
    each = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sides = {f"{side}_{key}": each[key] for side in ("encoder", "decoder") for key in each}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(d_model=768, **sides))


# Each with the max_length that it is exported for.
MODELS: dict[str, tuple[Callable[[], Any], int]] = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config()), 512),
    "llama": (_llama, 8192),
    "llama_512": (_llama, 512),
    "t5_base": (_t5_base, 256),
    "whisper_small": (_whisper_small, 448),
}


def make(name: str) -> Any:
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = MODELS[name][0]()
    # Not buffers: transformers keeps the rotary frequencies in float32.
    for parameter in model.parameters():
        parameter.data = parameter.data.half()
    return model.eval()


def request(model: Any, batch: int, new_tokens: int, length: int | None = None) -> dict[str, Any]:
    config = model.config
    settings = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    if model.main_input_name == "input_features":
        shape = batch, config.num_mel_bins, 2 * config.max_source_positions
        return {"input_features": torch.randn(shape, dtype=torch.half, device="cuda"), **settings}
    length = length or (SOURCE_TOKENS if config.is_encoder_decoder else PROMPT_TOKENS)
    ids = torch.randint(3, config.vocab_size, (batch, length), device="cuda")
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0, **settings}


def step_bytes(model: Any) -> int:
    """The weights that one token reads: the decoder's layers and the head."""
    head = model.get_output_embeddings().weight
    once = ("EncDecAttention.k", "EncDecAttention.v", "encoder_attn.k_", "encoder_attn.v_")
    layers = model.get_decoder() if model.config.is_encoder_decoder else model.base_model
    return head.nbytes + sum(
        parameter.nbytes
        for name, module in layers.named_modules()
        if not isinstance(module, torch.nn.Embedding) and not any(part in name for part in once)
        for parameter in module.parameters(recurse=False)
    )


def _engine(model: Any, name: str) -> Callable[..., Any]:
    is_pair = model.config.is_encoder_decoder
    export: Any = bridge.hf.export_seq2seq if is_pair else bridge.hf.export_causal_lm
    options = bridge.Options(cache=False)
    lm = export(model, max_batch=max(BATCHES), max_length=MODELS[name][1], options=options)
    # Such as that it has no plans of fixed shapes, without which the figures mean something else.
    for note in lm.engine.report.notes:
        print(f"{name}: {note}", file=sys.stderr)
    return lm.generate


CONTENDERS: dict[str, Callable[[Any, str], Callable[..., Any]]] = {
    "eager": lambda model, _: model.generate,
    # With a static cache, generate() compiles the decode step by itself, with CUDA graphs.
    "compiled": lambda model, _: partial(model.generate, cache_implementation="static"),
    "onnx-bridge": _engine,
}
