"""Processor time of the graph passes on a BERT, and on one with ten times the layers. No GPU."""

from __future__ import annotations

import time

import torch
import transformers

import graph_fixes
from bridge import shapes
from bridge.export import Request, export
from bridge.report.progress import quiet

BATCH_SEQ = {0: "batch", 1: "seq"}


def main() -> None:
    print("| Layers | Nodes | Seconds |\n| --- | --- | --- |")
    for layers in (6, 60):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes))
        ids = torch.ones(2, 8, dtype=torch.int64)
        profile = {"batch": (1, 2, 8), "seq": (2, 8, 128)}
        with quiet():
            exported = export(model, Request((ids, ids), None, (BATCH_SEQ, BATCH_SEQ), profile))
        target, times = graph_fixes.Target(shapes.overall_ranges(exported.profiles)), []
        for _ in range(3):
            graph = graph_fixes.clone(exported.model)
            start = time.process_time()
            graph_fixes.run_passes(graph, target)
            times.append(time.process_time() - start)
        print(f"| {layers} | {len(exported.model.graph.nodes)} | {min(times):.2f} |", flush=True)


if __name__ == "__main__":
    main()
