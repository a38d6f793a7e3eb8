"""Says which triangle a Trilu keeps.

    y = tf.linalg.band_part(x, 0, -1)       # as exporters that leave defaults out write it

    before: Trilu
    after:  Trilu with upper=1

ONNX's default is the upper triangle. TensorRT-RTX takes the lower one, without a word.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule


@rule("Trilu", fault=Fault.LOWER_TRIANGLE)
def upper_triangle(node: gs.Node, edit: Rewriter) -> Replacement:
    return None if "upper" in node.attrs else edit.op("Trilu", *node.inputs, upper=1)
