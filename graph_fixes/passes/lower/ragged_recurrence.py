"""Runs a half-precision recurrent layer in float32 where its rows have lengths of their own.

    y, _ = lstm(pack_padded_sequence(x, lengths))       # precision="fp16"

    before: LSTM, GRU or RNN with sequence_lens, in float16
    after:  the same between casts

TensorRT's parser fills the steps past a row's end with a float32 zero, and then refuses its own
work. It comes after `recurrent_loop`, which takes the layers whose rows share one length.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("GRU", "LSTM", "RNN")
def ragged_recurrence(node: gs.Node, edit: Rewriter) -> Replacement:
    half = node.inputs[0].dtype
    if half not in query.HALF_TYPES or query.operand(node, 4) is None:
        return None
    inputs = [edit.cast(t, np.float32) if t.dtype == half else t for t in node.inputs]
    return [edit.cast(result, half) for result in edit.copy(node, inputs)]
