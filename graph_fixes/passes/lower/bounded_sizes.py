"""Gives every size that depends on the data a fixed room and a count.

    kept = boxes[scores > 0.5];  x[:, : length.item()].sum(1);  phones.repeat_interleave(durations)

    before: NonZero, or a Slice, Range or Expand whose size is read from a tensor
    after:  tensors padded to a size that follows from the inputs' shapes, masked where the padding
            would be read, and a last Slice by the count where such a size reaches an output

TensorRT-RTX cannot run an engine whose sizes depend on data, and no CUDA graph can hold one. The
pass converts the whole graph or leaves it whole. Its rules are in `graph_fixes.padded`.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import data_sizes, query
from graph_fixes.model import Model
from graph_fixes.padded import amounts, arithmetic, indexing, layers, reshaping, slicing, sources
from graph_fixes.padded.padder import Padded, Padder, Unbounded
from graph_fixes.rewrite import Changes, Pass
from graph_fixes.sizes import sizes
from graph_fixes.target import Target

_RULES = {
    op: padded_rule
    for family in (sources, reshaping, slicing, indexing, arithmetic, layers)
    for op, padded_rule in family.RULES.items()
}


def _run(model: Model, target: Target) -> Changes:
    model.blockers.clear()
    outer = {node.name for node in model.graph.nodes}
    if not any(node.name in outer for node in data_sizes.sources(model)):
        return []
    pad, nodes, changes = Padder(model, target), [], []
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
        pairs = zip(node.outputs, results, strict=False)
        replaced.append((node, [_stand_in(old, new, pad) for old, new in pairs]))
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
    results = _RULES[node.op](node, pad)
    results = [results] if isinstance(results, Padded) else results
    return [_settled(new, old, pad) for new, old in zip(results, node.outputs, strict=False)]


def _settled(value: Padded, old: gs.Tensor, pad: Padder) -> Padded:
    """Drop the padding of an axis that the model makes as long as a number or an input's axis."""
    for axis in list(value.axes) if query.rank(old) == value.rank else ():
        dim = old.shape[axis]
        holder = next((t for t in pad.model.graph.inputs if dim and dim in (t.shape or ())), None)
        if isinstance(dim, int):
            value = pad.fit(value, axis, pad.plain(dim))
        elif holder is not None:
            value = pad.fit(value, axis, pad.plain(pad.size(holder, holder.shape.index(dim))))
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
    tensor = new.tensor
    for axis, length in new.axes.items():
        tensor = pad.slice(tensor, axis, 0, length.count)
        pad.model.rename(pad.nodes[-1], query.TRIM)
    return tensor


def _hand_over(node: gs.Node, stand_ins: list[gs.Tensor | None]) -> None:
    outputs = list(node.outputs)
    node.inputs.clear()
    node.outputs.clear()
    for old, new in zip(outputs, stand_ins, strict=False):
        if new is not None:
            new.inputs[0].outputs[0] = old
            old.dtype, old.shape = new.dtype, new.shape if old.shape is None else old.shape


bounded_sizes = Pass("bounded_sizes", _run)
