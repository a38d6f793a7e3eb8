"""Has a decoder's step write its new keys and values into the cache, and attend to it there.

Its graph lays them over a copy of the window. TensorScatter's result is the input's own memory, so
the places after the new token keep what they held. The causal mask hides them either way.
"""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from graph_fixes import Model, Target
from graph_fixes.passes.speed.one_query import Joined, is_plain, joined
from graph_fixes.products import scaled
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Elements. A smaller window is copied as quickly as the kernel that writes into it is launched.
_LARGE = 2**19
# The inputs and outputs of bridge.hf's step. Another model may read the places that it hides.
_STEP = {"input_ids", "position_ids", "attention_mask", "start", "last", "logits", "entries"}


def write_in_place(model: Model, target: Target) -> list[str]:
    """Each cache that is written becomes an output too. Returns those of keys, whose scale is 1."""
    ends = {tensor.name: tensor for tensor in (*model.graph.inputs, *model.graph.outputs)}
    if not ends.keys() >= _STEP or not target.quirks.writes_in_place:
        return []
    unscaled: list[str] = []

    @rule("Attention")
    def scatter(node: gs.Node, edit: Rewriter) -> Replacement:
        found = map(joined, node.inputs[1:3]) if is_plain(node) else ()
        if len(parts := [part for part in found if part and _suits(part)]) != 2:
            return None
        if "places" not in edit.memory:
            edit.memory["places"] = edit.op("Expand", ends["start"], [parts[0].cache.shape[0]])
        keys, values = (_written(part, edit.memory["places"], edit) for part in parts)
        unscaled.append(keys.name)
        q = scaled(node.inputs[0], node.attrs.get("scale", node.inputs[0].shape[3] ** -0.5), edit)
        return edit.op("Attention", q, keys, values, *node.inputs[3:], scale=1.0)

    scatter.run(model, target)
    model.remove_dead_nodes()
    return unscaled


def _suits(part: Joined) -> bool:
    """Some models share a layer's keys with later layers, and a cache is written once."""
    (where, *others), cache = part.cache.outputs, part.cache
    is_read_once = not others and len(where.outputs[0].outputs) == 1
    return is_read_once and cache.name.startswith("past") and math.prod(cache.shape) >= _LARGE


def _written(part: Joined, places: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """The operator is newer than the graph's opset, to which TensorRT's parser pays no heed."""
    model, cache = edit.model, part.cache
    result = gs.Variable(f"{cache.name}.written", cache.dtype, list(cache.shape))
    inputs = [cache, part.new, places]
    edit.nodes.append(
        model.new_node("TensorScatter", inputs, [result], {"axis": 2}, like=edit.anchor)
    )
    model.graph.outputs.append(result)
    return result
