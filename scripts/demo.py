"""Converts a pretrained sentence encoder in float16, and ranks sentences with the result."""

from __future__ import annotations

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import bridge

sys.path.append(str(Path(__file__).parent / "benchmarks"))
from stock import StockEngine
from timing import median_milliseconds

QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner sells rye bread on Saturdays.",
    "Half precision and fused kernels cut a model's inference latency.",
    "She trained for months to run the marathon faster.",
    "Deep learning models can be compiled to speed them up on a GPU.",
    "Heavy rain is expected along the coast tonight.",
]
BATCH_SEQ = {0: "batch", 1: "seq"}
RANGES = {"batch": (1, 4, 32), "seq": (2, 32, 256)}


class Encoder(torch.nn.Module):
    """The transformer with sentence-transformers' pooling: a unit vector for each sentence."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.transformer = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.transformer(input_ids, attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).to(tokens.dtype)
        return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1), dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a local folder"
    )
    parser.add_argument("--python", help="an existing interpreter to use in place of .venv")
    parser.add_argument("--output-dir", help="where to keep the bundle")
    parser.add_argument("--stock", action="store_true", help="on a GPU, time the stock route too")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model = Encoder(arguments.model).eval().to(device)
    except (OSError, ValueError) as error:
        sys.exit(
            f"{arguments.model} could not be loaded. With no network, pass --model FOLDER.\n{error}"
        )

    def tokenize(texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        return batch["input_ids"], batch["attention_mask"]

    engine = bridge.export_and_build(
        model,
        tokenize(SENTENCES),
        dynamic_shapes=(BATCH_SEQ, BATCH_SEQ),
        profiles=RANGES,
        precision="fp16",
        output_dir=arguments.output_dir,
        options=bridge.Options(
            backend="tensorrt" if device == "cuda" else "onnxruntime",
            # Buckets that nothing will run would double the wait.
            buckets=None if device == "cuda" or arguments.output_dir else False,
        ),
    )
    print(engine.report, end="\n\n")
    if device == "cpu":
        print(
            "There is no GPU here: the TensorRT plan was built but not run. "
            "Ranking on onnxruntime.\n"
        )

    query, sentences = tokenize([QUERY]), tokenize(SENTENCES)
    scores = engine(*sentences) @ engine(*query)[0]
    with torch.no_grad():
        expected = model(*sentences) @ model(*query)[0]
    print(f"{QUERY}\n  engine  PyTorch")
    for index in scores.argsort(descending=True).tolist():
        print(f"  {scores[index]:6.3f}  {expected[index]:7.3f}  {SENTENCES[index]}")
    if device == "cuda":
        show_latency(engine, model, query, sentences if arguments.stock else None)


@torch.no_grad()
def show_latency(
    engine: bridge.Engine,
    model: torch.nn.Module,
    query: tuple[torch.Tensor, ...],
    stock_example: tuple[torch.Tensor, ...] | None,
) -> None:
    half = copy.deepcopy(model).half()
    calls = {"onnx-bridge": lambda: engine(*query), "PyTorch, float16": lambda: half(*query)}
    if stock_example is not None:
        with tempfile.TemporaryDirectory() as folder:
            stock = StockEngine(half, stock_example, (BATCH_SEQ, BATCH_SEQ), RANGES, Path(folder))
        calls["stock route, float16"] = stock.bind(query)
        stock.settle()
    times = {name: median_milliseconds(call) for name, call in calls.items()}
    print(f"\nOne sentence of {query[0].shape[1]} tokens on {torch.cuda.get_device_name()}:")
    for name, time in times.items():
        print(f"  {name:22}{time:7.3f} ms{time / times['onnx-bridge']:6.1f}x")
    print(f"CUDA graphs held: {engine.backend.graph_count}")


if __name__ == "__main__":
    main()
