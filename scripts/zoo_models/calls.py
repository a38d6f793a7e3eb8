"""What the zoo's cases share. Both converters get a model that takes plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from case import Case

Make = Callable[[], Case]
BATCH = {"batch": (1, 2, 4)}


class Called(torch.nn.Module):
    """`call(model, *tensors)` as a module."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(self.model, *tensors)


def on_images(model: torch.nn.Module, side: int | None = None) -> Case:
    """`side` is for a model that takes images of one size only."""
    if side:
        return Case(
            model, lambda batch: (torch.rand(batch, 3, side, side),), ({0: "batch"},), BATCH
        )
    return Case(
        model,
        lambda batch, height, width: (torch.rand(batch, 3, height, width),),
        ({0: "batch", 2: "height", 3: "width"},),
        {**BATCH, "height": (160, 224, 288), "width": (160, 224, 288)},
    )


def on_sequences(
    model: torch.nn.Module, shape: tuple[int | None, ...], span: tuple[int, int, int]
) -> Case:
    """`shape` follows the batch, and has None for the length."""
    return Case(
        model,
        lambda batch, length: (torch.randn(batch, *(size or length for size in shape)),),
        ({0: "batch", 1 + shape.index(None): "length"},),
        {**BATCH, "length": span},
    )
