"""Torch functions that are replaced while tracing, because tracing them would already do harm.

A replacement takes the function's own arguments, and returns NotImplemented to leave the call
alone. What survives tracing belongs in `decompositions`, and what reaches ONNX in a pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from bridge.export import recurrent

aten = torch.ops.aten

INTERCEPTIONS: dict[Any, Callable[..., Any]] = {
    torch.lstm: recurrent.lstm,
    aten.lstm.input: recurrent.lstm,
    torch.gru: recurrent.gru,
    aten.gru.input: recurrent.gru,
    torch.rnn_tanh: recurrent.rnn_tanh,
    aten.rnn_tanh.input: recurrent.rnn_tanh,
    torch.rnn_relu: recurrent.rnn_relu,
    aten.rnn_relu.input: recurrent.rnn_relu,
}
