"""Operators that give the same elements another shape, or read the shape."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from graph_fixes.padded import amounts
from graph_fixes.padded.padder import Length, Padded, PaddedRule, Padder, Unbounded, fixed_integers


def _shape(node: gs.Node, pad: Padder) -> Padded:
    counts = [length.whole.count for length in pad.lengths(pad.value(node.inputs[0]))]
    if node.op == "Size":
        return Padded(pad.squeeze(pad.product(*counts), 0))
    return Padded(pad.vector(*counts[node.attrs.get("start", 0) : node.attrs.get("end")]))


def _transpose(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    order = node.attrs.get("perm") or list(reversed(range(value.rank)))
    axes = {order.index(axis): length for axis, length in value.axes.items()}
    return Padded(pad.transpose(value.tensor, order), axes)


def _squeeze(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    if len(node.inputs) < 2:
        raise Unbounded("which axes it drops would depend on the data; name them")
    dropped = [axis % value.rank for axis in fixed_integers(node.inputs[1])]
    for axis in set(dropped) & set(value.axes):
        value = pad.fit(value, axis, pad.plain(1))
    kept = [axis for axis in range(value.rank) if axis not in dropped]
    axes = {kept.index(axis): length for axis, length in value.axes.items()}
    return Padded(pad.squeeze(value.tensor, *dropped), axes)


def _unsqueeze(node: gs.Node, pad: Padder) -> Padded:
    value, given = pad.value(node.inputs[0]), fixed_integers(node.inputs[1])
    rank = value.rank + len(given)
    kept = [axis for axis in range(rank) if axis not in given and axis - rank not in given]
    axes = {kept[axis]: length for axis, length in value.axes.items()}
    return Padded(pad.unsqueeze(value.tensor, *given), axes)


def _flatten(node: gs.Node, pad: Padder) -> Padded:
    value, axis = pad.value(node.inputs[0]), node.attrs.get("axis", 1)
    own = [length.whole for length in pad.lengths(value)]
    return reshaped(value, [_product(own[:axis], pad), _product(own[axis:], pad)], pad)


def _reshape(node: gs.Node, pad: Padder) -> Padded:
    value, given = pad.value(node.inputs[0]), amounts.elements(node.inputs[1])
    own = [length.whole for length in pad.lengths(value)]
    found: list[Length | None] = []
    for axis, size in enumerate(given):
        if size.number == 0 and not node.attrs.get("allowzero"):
            found.append(own[axis])
        elif size.number == -1:
            declared = (node.outputs[0].shape or [None] * len(given))[axis]
            found.append(pad.plain(declared) if isinstance(declared, int) else None)
        elif amounts.known_length(size, pad) or amounts.most_of(size, pad) is not None:
            found.append(amounts.length_of(size, pad))
        else:
            found.append(None)
    if found.count(None) > 1:
        # Such as view(n, -1) with n read from a tensor: either size may hold all the elements.
        everything = _product(own, pad).room
        read = [a for a, size in enumerate(given) if found[a] is None and size.number is None]
        if len(read) > 1:
            raise Unbounded("too many of its sizes have no bound")
        found[read[0]] = amounts.bounded(pad.vector(given[read[0]]), everything, pad)
    known = [length for length in found if length is not None]
    return reshaped(value, [length or _rest(own, known, pad) for length in found], pad)


def _product(lengths: Sequence[Length], pad: Padder) -> Length:
    lengths = [length for length in lengths if length.dim != 1]
    return lengths[0] if len(lengths) == 1 else pad.tightened(pad.derived(pad.product, *lengths))


def _rest(whole: Sequence[Length], known: Sequence[Length], pad: Padder) -> Length:
    """What a -1 stands for."""
    left, divisors = list(whole), []
    for length in known:
        if same := next((own for own in left if own.equals(length)), None):
            left.remove(same)
        elif length.dim != 1:
            divisors.append(length)
    total = _product(left, pad)
    if not divisors:
        return total

    def over(amount: gs.Tensor, lengths: Sequence[Length]) -> gs.Tensor:
        return pad.op("Div", amount, pad.op("Max", pad.product(*(n.count for n in lengths)), 1))

    plain = [length for length in divisors if not length.is_padded]
    room = over(total.room, plain)
    is_padded = total.is_padded or len(plain) < len(divisors)
    return pad.tightened(Length(over(total.count, divisors) if is_padded else room, room))


def reshaped(value: Padded, wanted: list[Length], pad: Padder) -> Padded:
    """Axes that both shapes share stay as they are. The padding between the others must move."""
    own = pad.lengths(value)
    if (found := pad.regrouped(own, wanted)) is not None:
        return Padded.of(pad.reshape(value.tensor, *(length.room for length in found)), found)
    return moved(value, wanted, pad)


def moved(value: Padded, wanted: Sequence[Length], pad: Padder) -> Padded:
    """The real entries, in their order, at the front of each of the axes `wanted`."""
    own = [part for length in pad.lengths(value) for part in length.parts]
    before, after = ([length for length in each if length.dim != 1] for each in (own, wanted))
    leading: list[Length] = []
    trailing: list[Length] = []
    while before and after and before[0].equals(after[0]):
        leading.append(before.pop(0))
        after.pop(0)
    while before and after and before[-1].equals(after[-1]):
        trailing.insert(0, before.pop())
        after.pop()
    tensor = value.tensor
    if any(length.is_padded for length in (*before, *after)):
        groups = [pad.product(*(n.room for n in group)) for group in (leading, before, trailing)]
        indices = pad.clamp(_sources(before, after, pad), 0, pad.op("Sub", groups[1], 1))
        tensor = pad.op("Gather", pad.reshape(tensor, *groups), indices, axis=1)
    return Padded.of(pad.reshape(tensor, *(length.room for length in wanted)), wanted)


def _sources(before: list[Length], after: list[Length], pad: Padder) -> gs.Tensor:
    """For each flat place in the rooms `after`, the flat place in the rooms `before`."""
    places = pad.arange(pad.product(*(length.room for length in after)))
    real = _renumbered(places, [n.room for n in after], [n.count for n in after], pad)
    return _renumbered(real, [n.count for n in before], [n.room for n in before], pad)


def _renumbered(
    places: gs.Tensor, old: list[gs.Tensor], new: list[gs.Tensor], pad: Padder
) -> gs.Tensor:
    """The same coordinates, flattened over the sizes `new` in place of `old`."""
    if all(one is other for one, other in zip(old[1:], new[1:], strict=True)):
        return places
    size = pad.op("Max", old[-1], 1)
    higher = pad.op("Div", places, size)
    last = pad.op("Sub", places, pad.op("Mul", higher, size))
    return pad.op("Add", pad.op("Mul", _renumbered(higher, old[:-1], new[:-1], pad), new[-1]), last)


RULES: dict[str, PaddedRule] = {
    "Shape": _shape,
    "Size": _shape,
    "Transpose": _transpose,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Flatten": _flatten,
    "Reshape": _reshape,
}
