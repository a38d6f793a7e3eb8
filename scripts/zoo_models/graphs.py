"""Models and layers of PyTorch Geometric, on graphs with any number of nodes and edges."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from case import Case

from zoo_models.calls import Make

_FEATURES = 16


def _case(name: str, **settings: Any) -> Case:
    from torch_geometric import nn

    return Case(
        getattr(nn, name)(_FEATURES, 32, **settings),
        lambda nodes, edges: (torch.randn(nodes, _FEATURES), torch.randint(nodes, (2, edges))),
        ({0: "nodes"}, {1: "edges"}),
        {"nodes": (8, 50, 200), "edges": (8, 150, 600)},
    )


MODELS: dict[str, Make] = {
    **{
        name: partial(_case, name, num_layers=2)
        for name in ("GCN", "GraphSAGE", "GAT", "GIN", "EdgeCNN")
    },
    "ChebConv": partial(_case, "ChebConv", K=3),
    "TransformerConv": partial(_case, "TransformerConv", heads=2),
    "GATv2Conv": partial(_case, "GATv2Conv", heads=2),
}
