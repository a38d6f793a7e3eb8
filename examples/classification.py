"""A transformers pipeline: python examples/classification.py [MODEL]"""

import sys

import torch
import transformers

import bridge

[name] = sys.argv[1:] or ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
pipe = transformers.pipeline("text-classification", model=name)

on_gpu = torch.cuda.is_available()
fast = bridge.accelerate(
    pipe,
    lambda: pipe(["A good film.", "A very bad one, a bad film."]),
    precision="fp16" if on_gpu else None,
    options=bridge.Options(backend="tensorrt" if on_gpu else "onnxruntime"),
)
print(fast.report)

print(pipe(["A very good one.", "Bad.", "A good, good film."], batch_size=3))
print(f"Calls: {fast.calls}")
