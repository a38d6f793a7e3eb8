"""Sentence embeddings with sentence-transformers: python examples/embeddings.py [MODEL]"""

import sys

import torch
from sentence_transformers import SentenceTransformer

import bridge

model = SentenceTransformer(*sys.argv[1:] or ["sentence-transformers/all-MiniLM-L6-v2"])
samples = ["A cat sits on the mat.", "How do I bake bread?", "Hello"]

on_gpu = torch.cuda.is_available()
fast = bridge.accelerate(
    model,
    lambda: model.encode(samples),
    precision="fp16" if on_gpu else None,
    output_dir="fast-embeddings",  # The next start loads this, and converts nothing.
    options=bridge.Options(backend="tensorrt" if on_gpu else "onnxruntime"),
)
print(fast.report)

answers = ["Knead the dough, and let it rise.", "The train leaves at nine.", "Kittens like boxes."]
scores = model.similarity(model.encode("How do I make a loaf?"), model.encode(answers))
print(f"\nBest answer: {answers[scores.argmax()]}\nCalls: {fast.calls}")
