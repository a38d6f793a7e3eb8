"""Text generation with transformers' own `generate`, on an engine with a key-value cache."""

import importlib.util

from bridge.errors import UsageError

if importlib.util.find_spec("transformers") is None:
    raise UsageError("bridge.hf needs transformers.", 'Run: pip install "onnx-bridge[hf]"')

from bridge.hf.causal_lm import CausalLM, load_causal_lm
from bridge.hf.export import export_causal_lm, export_seq2seq
from bridge.hf.seq2seq import Seq2SeqLM, load_seq2seq

__all__ = [
    "CausalLM",
    "Seq2SeqLM",
    "export_causal_lm",
    "export_seq2seq",
    "load_causal_lm",
    "load_seq2seq",
]
