"""Takes the largest value out before an exponential that a logarithm follows.

    log_probs = logits.log_softmax(-1);  total = scores.logsumexp(-1)

    before: LogSoftmax, ReduceLogSumExp
    after:  with d = x - max(x):  d - Log(ReduceSum(Exp(d)));  max(x) + Log(ReduceSum(Exp(d)))

TensorRT-RTX takes the logarithm of a softmax, or of a plain sum of exponentials. Both become
infinite where the true result is an ordinary number, such as -300.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("LogSoftmax", "ReduceLogSumExp", fault=Fault.OVERFLOWING_LOGS)
def stable_logs(node: gs.Node, edit: Rewriter) -> Replacement:
    source, is_softmax = node.inputs[0], node.op == "LogSoftmax"
    axes = [node.attrs.get("axis", -1)] if is_softmax else query.reduced_axes(node)
    if not axes or not source.shape or source.dtype is None:
        return None
    wide = edit.cast(source, np.float32)
    largest = edit.reduce("ReduceMax", wide, axes, keepdims=True)
    if not is_softmax:  # Infinity minus itself would be NaN.
        largest = edit.op("Where", edit.op("Less", edit.op("Abs", largest), np.inf), largest, 0)
    shifted = edit.op("Sub", wide, largest)
    total = edit.op("Log", edit.reduce("ReduceSum", edit.op("Exp", shifted), axes, keepdims=True))
    if is_softmax:
        return edit.cast(edit.op("Sub", shifted, total), source.dtype)
    result = edit.cast(edit.op("Add", total, largest), source.dtype)
    return result if node.attrs.get("keepdims", 1) else edit.squeeze(result, *axes)
