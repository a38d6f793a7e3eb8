"""Makes batch-first recurrent layers time-major.

    y = keras.layers.LSTM(128)(x)       # as other exporters than PyTorch's write it

    before: LSTM, GRU or RNN with layout=1
    after:  Transpose, the layer with layout=0, Transpose

TensorRT-RTX ignores the attribute without a word, and runs along the batch.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.passes.tidy.lstm_weights import RECURRENT
from graph_fixes.rewrite import Replacement, Rewriter, rule

# The steps, the first hidden state and the first cell state.
_BATCHED = (0, 5, 6)


@rule(*RECURRENT)
def recurrent_layout(node: gs.Node, edit: Rewriter) -> Replacement:
    if not node.attrs.get("layout"):
        return None
    inputs = list(node.inputs)
    for index in _BATCHED:
        if query.operand(node, index) is not None:
            inputs[index] = edit.transpose(inputs[index], [1, 0, 2])
    attrs = {key: value for key, value in node.attrs.items() if key != "layout"}
    steps, *states = edit.ops(node.op, len(node.outputs), *inputs, **attrs)
    return [edit.transpose(steps, [2, 0, 1, 3]), *(edit.transpose(s, [1, 0, 2]) for s in states)]
