"""A diffusers pipeline, with three models inside: python examples/text_to_image.py MODEL

MODEL is a Stable Diffusion pipeline, by its name on the Hugging Face hub or as a folder.
"""

import sys

import diffusers
import torch

import bridge

on_gpu = torch.cuda.is_available()
pipe = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])
if on_gpu:
    pipe.to("cuda", torch.float16)

fast = bridge.accelerate(
    pipe,
    lambda: pipe("a lighthouse", num_inference_steps=4).images,
    options=bridge.Options(backend="tensorrt" if on_gpu else "onnxruntime"),
)
print(fast.report)

pipe("a harbour at dawn", num_inference_steps=20).images[0].save("harbour.png")
print(f"Calls: {fast.calls}")
