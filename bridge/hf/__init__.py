"""Text generation with transformers' own `generate`, on an engine with a key-value cache."""

import importlib.util

from bridge.errors import UsageError

if importlib.util.find_spec("transformers") is None:
    raise UsageError("bridge.hf needs transformers.", 'Run: pip install "onnx-bridge[hf]"')

from bridge.hf.causal_lm import CausalLM, load_causal_lm
from bridge.hf.export import export_causal_lm

__all__ = ["CausalLM", "export_causal_lm", "load_causal_lm"]
