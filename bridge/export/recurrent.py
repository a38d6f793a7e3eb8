"""Recurrent layers as one ONNX node each. torch's tracing unrolls them, which freezes the length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Cell:
    op: str
    # For each gate in ONNX's order, its place in PyTorch's.
    gates: tuple[int, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    activation: str | None = None

    def __call__(
        self, x: Tensor, state: Tensor | Sequence[Tensor], weights: Any, *settings: Any
    ) -> Any:
        if isinstance(weights, Tensor) or not isinstance(settings[0], bool):
            return NotImplemented  # The overload for packed sequences.
        has_bias, layers, _dropout, _train, bidirectional, batch_first = settings
        states = [state] if isinstance(state, Tensor) else list(state)
        directions, per_cell = 2 if bidirectional else 1, 4 if has_bias else 2
        if len(weights) != layers * directions * per_cell:
            return NotImplemented  # A projected LSTM.
        cells = [weights[start : start + per_cell] for start in range(0, len(weights), per_cell)]
        steps = x.transpose(0, 1) if batch_first else x
        finals = []
        for layer in range(layers):
            own = slice(layer * directions, (layer + 1) * directions)
            steps, *final = self._layer(steps, [state[own] for state in states], cells[own])
            finals.append(final)
        return steps.transpose(0, 1) if batch_first else steps, *map(
            torch.cat, zip(*finals, strict=True)
        )

    def _layer(
        self, steps: Tensor, states: list[Tensor], cells: Sequence[Sequence[Tensor]]
    ) -> list[Tensor]:
        hidden, directions = states[0].shape[-1], len(cells)
        w, r, *biases = (
            torch.stack([self._reordered(cell[i]) for cell in cells]) for i in range(len(cells[0]))
        )
        attributes = {
            "hidden_size": int(hidden),
            "direction": "bidirectional" if directions == 2 else "forward",
        }
        if self.activation:
            attributes["activations"] = [self.activation] * directions
        length, batch = steps.shape[:2]
        y, *finals = torch.onnx.ops.symbolic_multi_out(
            self.op,
            [steps, w, r, torch.cat(biases, dim=1) if biases else None, None, *states],
            {**attributes, **self.attributes},
            dtypes=[steps.dtype] * (1 + len(states)),
            shapes=[
                [length, directions, batch, hidden],
                *([directions, batch, hidden] for _ in states),
            ],
        )
        return [y.transpose(1, 2).reshape(length, batch, directions * hidden), *finals]

    def _reordered(self, weight: Tensor) -> Tensor:
        size = weight.shape[0] // len(self.gates)
        return torch.cat([weight[gate * size : (gate + 1) * size] for gate in self.gates])


lstm = _Cell("LSTM", (0, 3, 1, 2))
gru = _Cell("GRU", (1, 0, 2), {"linear_before_reset": 1})
rnn_tanh = _Cell("RNN", (0,), activation="Tanh")
rnn_relu = _Cell("RNN", (0,), activation="Relu")
