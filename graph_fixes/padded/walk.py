"""Takes a graph through the rules for padding, node by node."""

from __future__ import annotations

from dataclasses import replace

import onnx_graphsurgeon as gs

from graph_fixes import data_sizes, query
from graph_fixes.padded import (
    amounts,
    arithmetic,
    indexing,
    layers,
    reshaping,
    resizing,
    slicing,
    sources,
    suppression,
)
from graph_fixes.padded.padder import Padded, Padder, ScatteredError, Unbounded
from graph_fixes.rewrite import Changes
from graph_fixes.sizes import sizes

_RULES = {
    op: padded_rule
    for family in (sources, suppression, reshaping, slicing, indexing, arithmetic, layers, resizing)
    for op, padded_rule in family.RULES.items()
}


def walk(pad: Padder) -> Changes:
    """Converts the whole graph; or leaves it whole, and says why in the model's `blockers`."""
    model, nodes, changes = pad.model, list(pad.nodes), []
    # What follows a node that has no padded form cannot be judged.
    lost: set[str] = set()
    replaced: list[tuple[gs.Node, list[gs.Tensor | None]]] = []
    for node in model.graph.nodes:
        read = [*query.operands(node), *query.captured(node)]
        if any(tensor.name in lost for tensor in read):
            lost.update(tensor.name for tensor in node.outputs)
            continue
        pad.anchor, made = node, len(pad.nodes)
        is_padded = any(tensor.name in pad.values for tensor in read)
        is_source = data_sizes.is_source(node, pad.from_data)
        try:
            results = _padded(node, pad) if is_padded or is_source else _known_sizes(node, pad)
            pairs = zip(node.outputs, results or (), strict=False)
            stand_ins = [_stand_in(old, new, pad) for old, new in pairs]
        except Unbounded as reason:
            model.blockers[node.name] = str(reason)
            lost.update(tensor.name for tensor in node.outputs)
            continue
        is_plain_size = results is not None and not is_padded and not is_source
        if not is_plain_size and (is_padded or data_sizes.reads_data(node, pad.from_data)):
            pad.from_data.update(tensor.name for tensor in node.outputs)
        if results is None:
            nodes += [*pad.nodes[made:], node]
            continue
        if node.op == "Shape" and _known_sizes(node, pad):
            pad.from_data.discard(node.outputs[0].name)
        replaced.append((node, stand_ins))
        nodes += pad.nodes[made:]
        changes += [model.origins.get(node.name)] * is_source
    if model.blockers:
        for node in pad.nodes:
            node.inputs.clear()
        return []
    for node, stand_ins in replaced:
        _hand_over(node, stand_ins)
    model.graph.nodes = nodes
    return changes or [None]


def _padded(node: gs.Node, pad: Padder) -> list[Padded]:
    if node.op not in _RULES or not query.is_standard(node):
        raise Unbounded("it has no form that works on padding")
    if any(tensor.dtype is None for tensor in query.operands(node)):
        raise Unbounded("the type of its input is not known")
    try:
        results = _RULES[node.op](node, pad)
    except ScatteredError:
        for name in {tensor.name for tensor in node.inputs} & pad.values.keys():
            pad.values[name] = _in_order(pad.values[name], pad)
        results = _RULES[node.op](node, pad)
    results = [results] if isinstance(results, Padded) else results
    return [_settled(new, old, pad) for new, old in zip(results, node.outputs, strict=False)]


def _in_order(value: Padded, pad: Padder) -> Padded:
    """With the real entries of each merged axis moved to its front."""
    for axis, length in value.axes.items():
        if length.whole is not length:
            wanted = [n.whole if a == axis else n for a, n in enumerate(pad.lengths(value))]
            parts = [part for each in wanted for part in each.parts]
            tensor = reshaping.moved(value, parts, pad).tensor
            value = Padded.of(pad.reshape(tensor, *(each.room for each in wanted)), wanted)
    return value


def _settled(value: Padded, old: gs.Tensor, pad: Padder) -> Padded:
    """Each padded axis in the plainest form that its declared size allows."""
    dims = old.shape if query.rank(old) == value.rank else [None] * value.rank
    for axis, own in value.axes.items():
        length = pad.declared_length(own, dims[axis])
        rooms = query.scalar(own.room), query.scalar(length.room)
        if length is not own and rooms[0] is not None and rooms[0] == rooms[1]:
            value = replace(
                Padded.of(value.tensor, {**value.axes, axis: length}), zeroed=value.zeroed
            )
        elif length is not own:
            value = pad.fit(value, axis, length)
    pad.describe(old, value)
    return value


def _known_sizes(node: gs.Node, pad: Padder) -> list[Padded] | None:
    """Sizes that are picked from the shape of a padded tensor, but are those of its other axes."""
    if node.op not in ("Gather", "Slice", "Shape"):
        return None
    is_doubtful = node.inputs[0].name in (pad.values if node.op == "Shape" else pad.from_data)
    known = sizes(node.outputs[0]) if is_doubtful else None
    if node.op != "Shape" and any(size.source is node.outputs[0] for size in known or ()):
        return None
    lengths = [amounts.known_length(size, pad) for size in known or ()]
    rooms = [length.room for length in lengths if length and not length.is_padded]
    if not known or len(rooms) < len(known):
        return None
    result = pad.cast(pad.vector(*rooms), node.outputs[0].dtype)
    return [Padded(result if node.outputs[0].shape else pad.squeeze(result, 0))]


def _stand_in(old: gs.Tensor, new: Padded, pad: Padder) -> gs.Tensor | None:
    """A tensor with no padding whose producer can make `old`, where that is still read."""
    if old.is_empty():
        return None
    if not new.axes:
        return pad.op("Identity", new.tensor)
    pad.values[old.name] = new
    if not any(old is output for output in pad.model.graph.outputs):
        return None
    return pad.as_output(_in_order(new, pad), old.name)


def _hand_over(node: gs.Node, stand_ins: list[gs.Tensor | None]) -> None:
    outputs = list(node.outputs)
    node.inputs.clear()
    node.outputs.clear()
    for old, new in zip(outputs, stand_ins, strict=False):
        if new is not None:
            new.inputs[0].outputs[0] = old
            old.dtype, old.shape = new.dtype, new.shape if old.shape is None else old.shape
