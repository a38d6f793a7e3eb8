"""Recurrent layers as one ONNX node each. torch's tracing unrolls them, freezing the length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.export.operators.axes import positions
from bridge.export.operators.packing import layout_of
from bridge.export.operators.rules import Rules, aten

RULES = Rules()

# For each direction, its weights in torch's order: input, hidden, both biases, projection.
_Cells = Sequence[Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class _Recurrence:
    op: str
    # For each gate in ONNX's order, its place in PyTorch's.
    gates: tuple[int, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    activation: str | None = None

    def __call__(self, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        if isinstance(rest[2], bool):
            state, weights, _has_bias, layers, _dropout, _train, bidirectional, batch_first = rest
            steps = x.transpose(0, 1) if batch_first else x
            steps, *finals = self._stack(steps, None, state, weights, layers, bidirectional)
            return steps.transpose(0, 1) if batch_first else steps, *finals
        batch_sizes, state, weights, _has_bias, layers, _dropout, _train, bidirectional = rest
        layout = layout_of(batch_sizes)
        # NaN in the padding must not reach a product.
        steps = torch.where(layout.mask.unsqueeze(-1), layout.unpack(x), 0)
        steps, *finals = self._stack(steps, layout.lengths, state, weights, layers, bidirectional)
        return layout.pack(steps), *finals

    def _stack(
        self,
        steps: Tensor,
        lengths: Tensor | None,
        state: Tensor | Sequence[Tensor],
        weights: Sequence[Tensor],
        layers: int,
        bidirectional: bool,
    ) -> list[Tensor]:
        states = [state] if isinstance(state, Tensor) else list(state)
        directions = 2 if bidirectional else 1
        per_cell = len(weights) // (layers * directions)
        cells = [weights[start : start + per_cell] for start in range(0, len(weights), per_cell)]
        run = self._projected_layer if per_cell % 2 else self._layer
        finals = []
        for layer in range(layers):
            own = slice(layer * directions, (layer + 1) * directions)
            y, *final = run(steps, lengths, [state[own] for state in states], cells[own])
            steps = y.transpose(1, 2).reshape(*steps.shape[:2], directions * y.shape[-1])
            finals.append(final)
        return [steps, *map(torch.cat, zip(*finals, strict=True))]

    def _layer(
        self, steps: Tensor, lengths: Tensor | None, states: list[Tensor], cells: _Cells
    ) -> list[Tensor]:
        hidden, directions = states[0].shape[-1], len(cells)
        w, r, *biases = (self._reordered(torch.stack(each)) for each in zip(*cells, strict=True))
        attributes: dict[str, Any] = {
            "hidden_size": int(hidden),
            "direction": "bidirectional" if directions == 2 else "forward",
        }
        if self.activation:
            attributes["activations"] = [self.activation] * directions
        length, batch = steps.shape[:2]
        bias = torch.cat(biases, dim=1) if biases else None
        results = torch.onnx.ops.symbolic_multi_out(
            self.op,
            [steps, w, r, bias, None if lengths is None else lengths.int(), *states],
            {**attributes, **self.attributes},
            dtypes=[steps.dtype] * (1 + len(states)),
            shapes=[
                [length, directions, batch, hidden],
                *([directions, batch, hidden] for _ in states),
            ],
        )
        return [result.to(steps.device) for result in results]

    def _projected_layer(
        self, steps: Tensor, lengths: Tensor | None, states: list[Tensor], cells: _Cells
    ) -> list[Tensor]:
        """ONNX has no projection, so the node runs on the state before it.

        The projection moves into the recurrent weights. The initial state has no such form, and
        enters as extra input features that are zero after each direction's first step.
        """
        start, memory = states
        time = positions(steps.shape[0], steps)[:, None]
        firsts = (0, (steps.shape[0] if lengths is None else lengths) - 1)
        extras = [
            torch.where((time == first).unsqueeze(-1), own, 0)
            for first, own in zip(firsts, start.unbind(), strict=False)
        ]
        width, merged = start.shape[-1], []
        for direction, (w, r, *biases, projection) in enumerate(cells):
            own = F.pad(r, (direction * width, (len(cells) - 1 - direction) * width))
            merged.append([torch.cat([w, own], 1), r @ projection, *biases])
        states = [torch.zeros_like(memory), memory]
        y, last, memory = self._layer(torch.cat([steps, *extras], -1), lengths, states, merged)
        projections = torch.stack([cell[-1].T for cell in cells])
        return [y @ projections, last @ projections, memory]

    def _reordered(self, weights: Tensor) -> Tensor:
        """One split: a slice for each gate would be half of a recurrent model's export time."""
        parts = weights.split([weights.shape[1] // len(self.gates)] * len(self.gates), dim=1)
        return torch.cat([parts[gate] for gate in self.gates], dim=1)


for _name, _recurrence in {
    "lstm": _Recurrence("LSTM", (0, 3, 1, 2)),
    "gru": _Recurrence("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": _Recurrence("RNN", (0,), activation="Tanh"),
    "rnn_relu": _Recurrence("RNN", (0,), activation="Relu"),
}.items():
    _overloads = getattr(aten, _name)
    RULES.intercepts(f"torch.{_name}", _overloads.input, _overloads.data)(_recurrence)
