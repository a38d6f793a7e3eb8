"""Whole applications before and after `bridge.accelerate`, with random weights of the real sizes.

Needs sentence-transformers and diffusers.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import bridge

WORDS = [f"w{index}" for index in range(30_000)]
STEPS = 20


def seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def sentences(count: int, longest: int) -> list[str]:
    """Most are short, and a few reach `longest` words."""
    draw = random.Random(count)
    lengths = (min(3 + int(draw.lognormvariate(2.5, 0.8)), longest) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


@contextlib.contextmanager
def minilm(kind: Any) -> Iterator[str]:
    """A folder with a model of all-MiniLM-L6-v2's size, and a WordPiece tokenizer."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        kind(config).save_pretrained(folder)
        transformers.BertTokenizer(vocab=vocabulary, model_max_length=256).save_pretrained(folder)
        yield folder


def accelerated(target: Any, run: Callable[[], Any], **settings: Any) -> bridge.Acceleration:
    start = time.perf_counter()
    fast = bridge.accelerate(target, run, **settings)
    print(f"Ready in {time.perf_counter() - start:.1f} s.\n{fast.report}")
    return fast


def compare(title: str, fast: bridge.Acceleration, measure: Callable[[], float]) -> None:
    """By turns, so that both meet the same machine. The median of three."""
    before, after = [], []
    for _ in range(3):
        fast.suspend()
        before.append(measure())
        fast.resume()
        after.append(measure())
    old, new = 1e3 * statistics.median(before), 1e3 * statistics.median(after)
    print(f"{title}: {old:.2f} ms before, {new:.2f} ms after, {old / new:.2f} times. {fast.calls}")


def compare_queries(fast: bridge.Acceleration, ask: Callable[[str], Any]) -> None:
    def median() -> float:
        return statistics.median(seconds(lambda q=query: ask(q)) for query in sentences(150, 32))

    compare("A single query", fast, median)


def embeddings(settings: dict[str, Any]) -> None:
    from sentence_transformers import SentenceTransformer

    with minilm(transformers.BertModel) as folder:
        model = SentenceTransformer(folder, device="cuda")
    fast = accelerated(model, lambda: model.encode(sentences(3, 32)), precision="fp16", **settings)
    compare_queries(fast, model.encode)
    texts = sentences(10_000, 254)
    compare("10,000 sentences", fast, lambda: seconds(lambda: model.encode(texts)))
    texts.sort(key=len)
    batches = [texts[start : start + 32] for start in range(0, len(texts), 32)]
    features: list[Any] = []
    tokenising = seconds(lambda: features.extend(map(model.preprocess, batches)))
    moved = [{k: v.cuda() if torch.is_tensor(v) else v for k, v in f.items()} for f in features]
    with torch.no_grad():
        engine = seconds(lambda: [model(each)["sentence_embedding"] for each in moved])
    print(f"Of that, tokenising takes {1e3 * tokenising:.0f} ms and the model {1e3 * engine:.0f}.")


def classification(settings: dict[str, Any]) -> None:
    with minilm(transformers.BertForSequenceClassification) as folder:
        pipe = transformers.pipeline("text-classification", model=folder, device=0)
    fast = accelerated(pipe, lambda: pipe(sentences(3, 32)), precision="fp16", **settings)
    compare_queries(fast, pipe)


class Denoiser:
    """Stable Diffusion 1.5's UNet in float16, at 512 by 512 pixels, with guidance."""

    def __init__(self) -> None:
        import diffusers

        torch.manual_seed(0)
        with torch.device("cuda"):
            self.unet = diffusers.UNet2DConditionModel(64, cross_attention_dim=768).half().eval()
            self.noise, self.text = torch.randn(1, 4, 64, 64).half(), torch.randn(2, 77, 768).half()
        self.scheduler = diffusers.DDIMScheduler()

    @torch.no_grad()
    def __call__(self, steps: int = STEPS) -> torch.Tensor:
        self.scheduler.set_timesteps(steps, device="cuda")
        latents = self.noise
        for step in self.scheduler.timesteps:
            both = torch.cat([latents] * 2)
            plain, guided = self.unet(both, step, self.text, return_dict=False)[0].chunk(2)
            latents = self.scheduler.step(plain + 7.5 * (guided - plain), step, latents)[0]
        return latents


def denoising(settings: dict[str, Any]) -> None:
    loop = Denoiser()
    fast = accelerated(loop, lambda: loop(2), **settings)
    compare(f"{STEPS} steps", fast, lambda: seconds(loop))


def compiled(_: dict[str, Any]) -> None:
    """The same loop under torch.compile."""
    loop = Denoiser()
    unet = loop.unet
    for mode in ("reduce-overhead", "default"):
        loop.unet = torch.compile(unet, mode=mode)
        ready = seconds(lambda: loop(4))
        median = statistics.median(seconds(loop) for _ in range(3))
        print(f"torch.compile, {mode}: ready in {ready:.1f} s, {STEPS} steps {1e3 * median:.2f} ms")


def main() -> None:
    every = {each.__name__: each for each in (embeddings, classification, denoising, compiled)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(every)}")
    parser.add_argument("--output-dir", help="keep the engines here, to time a second start")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in arguments.names or every:
        # cuDNN's attention plans for 60 ms at each new length, which would flatter the engines.
        torch.backends.cuda.enable_cudnn_sdp(name in ("denoising", "compiled"))
        print(f"\n{name}")
        every[name]({"output_dir": arguments.output_dir and f"{arguments.output_dir}/{name}"})


if __name__ == "__main__":
    main()
