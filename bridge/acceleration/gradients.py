"""For an application that leaves gradients on: the engine answers, and backward() still works."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Recompute = Callable[[Sequence[torch.Tensor]], Sequence[Any]]


def differentiable(
    outputs: Sequence[Any],
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    recompute: Recompute,
) -> Sequence[Any]:
    """`recompute` gives the outputs in PyTorch, and is called only if gradients are asked for."""
    return _Recomputed.apply(recompute, list(outputs), len(inputs), *inputs, *weights)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, recompute: Recompute, outputs: list[Any], count: int, *sources: torch.Tensor
    ) -> tuple[Any, ...]:
        context.recompute, context.count = recompute, count
        context.save_for_backward(*sources)
        context.set_materialize_grads(False)
        return tuple(v.detach() if isinstance(v, torch.Tensor) else v for v in outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        keeps_graph, saved = torch.is_grad_enabled(), context.saved_tensors
        with torch.enable_grad():
            # Views, so that a tensor which is passed twice gets each gradient once.
            inputs = [tensor.view_as(tensor) for tensor in saved[: context.count]]
            outputs = context.recompute(inputs)
        pairs = zip(outputs, gradients, strict=True)
        used = [(output, own) for output, own in pairs if own is not None and output.requires_grad]
        sources = [*inputs, *saved[context.count :]]
        wanted = [source for source in sources if source.requires_grad]
        found = iter(
            torch.autograd.grad(
                [output for output, _ in used],
                wanted,
                [own for _, own in used],
                create_graph=keeps_graph,
                allow_unused=True,
            )
            if used
            else [None] * len(wanted)
        )
        return None, None, None, *(next(found) if s.requires_grad else None for s in sources)
