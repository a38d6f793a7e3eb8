"""Tokens a second of greedy generate(): GPT-2 at full size, random weights, float16, batch 1."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import bridge.hf

PROMPT_TOKENS, NEW_TOKENS, MAX_LENGTH = 32, 128, 512
RUNS = 5


def _engine(model: Any) -> Callable[..., Any]:
    return bridge.hf.export_causal_lm(model, max_length=MAX_LENGTH, precision="fp16").generate


CONTENDERS: dict[str, Callable[[Any], Callable[..., Any]]] = {
    "eager": lambda model: model.generate,
    # With a static cache, generate() compiles the decode step by itself, with CUDA graphs.
    "static cache + torch.compile": lambda model: partial(
        model.generate, cache_implementation="static"
    ),
    "onnx-bridge": _engine,
}


def warm(name: str) -> Callable[[], Any]:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).half().eval()
        ids = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    generate = partial(
        CONTENDERS[name](model),
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        pad_token_id=model.config.eos_token_id,
    )
    for _ in range(2):
        assert generate().shape == (1, PROMPT_TOKENS + NEW_TOKENS)
    return generate


def tokens_a_second(generate: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return NEW_TOKENS / statistics.median(seconds)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The generation benchmark needs an NVIDIA GPU and a CUDA build of torch.")
    rates = {name: tokens_a_second(warm(name)) for name in CONTENDERS}
    print(f"{__doc__} {torch.cuda.get_device_name()}.")
    print(f"{NEW_TOKENS} new tokens after {PROMPT_TOKENS}; the median of {RUNS} calls.\n")
    print("| generate() | tokens/s | against eager |\n| --- | --- | --- |")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rate / rates['eager']:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
