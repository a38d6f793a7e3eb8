"""Operators that cut, join or extend axes."""

from __future__ import annotations

import functools

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.padded import amounts
from graph_fixes.padded.padder import Length, Padded, PaddedRule, Padder, Unbounded, fixed_integers
from graph_fixes.sizes import Size

# An end from here on means "to the end" at any size.
_ENDLESS = 2**31 - 1


def _slice(node: gs.Node, pad: Padder) -> Padded:
    value = pad.value(node.inputs[0])
    starts, ends = amounts.elements(node.inputs[1]), amounts.elements(node.inputs[2])
    has_axes, has_steps = (query.operand(node, index) is not None for index in (3, 4))
    axes = fixed_integers(node.inputs[3]) if has_axes else range(len(starts))
    steps = fixed_integers(node.inputs[4]) if has_steps else [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        value = _cut(value, axis % value.rank, start, end, step, pad)
    return value


def _cut(value: Padded, axis: int, start: Size, end: Size, step: int, pad: Padder) -> Padded:
    own, edges = pad.length(value, axis), [amounts.known_length(s, pad) for s in (start, end)]
    is_prefix = start.number == 0 and step == 1
    if is_prefix and ((end.number or 0) >= _ENDLESS or edges[1] is own):
        return value
    if not own.is_padded and all(edge and not edge.is_padded for edge in edges):
        bounds = [amounts.count_of(size, pad) for size in (start, end)]
        return Padded(pad.op("Slice", value.tensor, *bounds, [axis], [step]), value.axes)

    def placed(size: Size, low: int) -> gs.Tensor:
        if size.number is not None:  # Far from where int64 overflows.
            size = Size.of(max(-_ENDLESS, min(size.number, _ENDLESS)))
        high = own.count if step > 0 else pad.op("Sub", own.count, 1)
        return pad.clamp(pad.wrapped(amounts.count_of(size, pad), own.count), low, high)

    def steps_in(span: gs.Tensor) -> gs.Tensor:
        return pad.op("Div", pad.op("Add", span, abs(step) - 1), abs(step))

    first, last = placed(start, 0 if step > 0 else -1), placed(end, 0 if step > 0 else -1)
    span = pad.op("Sub", last, first) if step > 0 else pad.op("Sub", first, last)
    room = own.room
    if step > 0 and end.nonnegative and (most := amounts.most_of(end, pad)) is not None:
        room = pad.op("Min", room, most)
    length = pad.tightened(Length(steps_in(pad.op("Max", span, 0)), steps_in(room)))
    if is_prefix:
        return Padded.of(
            pad.slice(value.tensor, axis, 0, length.room), {**value.axes, axis: length}
        )
    held, wanted = query.scalar(own.room), query.scalar(length.room)
    if start.number is not None and start.nonnegative and step > 0 and held and wanted:
        stop = start.number + (int(wanted) - 1) * step + 1
        if stop <= held:  # The entries lie at the same places whatever the count.
            cut = pad.op("Slice", value.tensor, [start.number], [stop], [axis], [step])
            return Padded.of(cut, {**value.axes, axis: length})
    indices = pad.op("Add", pad.op("Mul", pad.arange(length.room), step), first)
    return pad.take(value, axis, indices, length)


def _split(node: gs.Node, pad: Padder) -> list[Padded]:
    value, parts = pad.value(node.inputs[0]), len(node.outputs)
    axis = node.attrs.get("axis", 0) % value.rank
    own, given = pad.length(value, axis), query.operand(node, 1)
    if not own.is_padded and (given is None or given.name not in pad.from_data):
        return [Padded(part, value.axes) for part in pad.again(node, value.tensor)]
    if given is None:
        even = pad.derived(lambda size: pad.op("Div", pad.op("Add", size, parts - 1), parts), own)
        last = pad.op("Sub", own.count, pad.op("Mul", even.count, parts - 1))
        lengths = [even] * (parts - 1) + [Length(pad.op("Max", last, 0), even.room)]
    else:
        lengths = [
            amounts.known_length(size, pad) or amounts.bounded(pad.vector(size), own.room, pad)
            for size in amounts.elements(given)
        ]
    results, start = [], pad.vector(0)
    for length in lengths:
        results.append(pad.take(value, axis, pad.op("Add", pad.arange(length.room), start), length))
        start = pad.op("Add", start, length.count)
    return results


def _concat(node: gs.Node, pad: Padder) -> Padded:
    values = [pad.value(tensor) for tensor in node.inputs]
    axis = node.attrs["axis"] % values[0].rank
    for other in {other for value in values for other in value.axes} - {axis}:
        shared = min((pad.length(value, other) for value in values), key=lambda n: n.is_padded)
        values = [pad.fit(value, other, shared) for value in values]
    joined = pad.op("Concat", *(value.tensor for value in values), axis=axis)
    parts = [pad.length(value, axis) for value in values]

    def total(*sizes: gs.Tensor) -> gs.Tensor:
        return functools.reduce(lambda a, b: pad.op("Add", a, b), sizes)

    length = pad.derived(total, *parts)
    if any(part.is_padded for part in parts[:-1]):
        # Each place skips the padding of the parts that end before it.
        places = indices = pad.arange(length.room)
        end = pad.vector(0)
        for part in parts[:-1]:
            end = pad.op("Add", end, part.count)
            gap = pad.op(
                "Where", pad.op("Less", places, end), 0, pad.op("Sub", part.room, part.count)
            )
            indices = pad.op("Add", indices, gap)
        indices = pad.op("Min", indices, pad.op("Sub", length.room, 1))
        joined = pad.op("Gather", joined, indices, axis=axis)
    return Padded.of(joined, {**values[0].axes, axis: length})


def _pad(node: gs.Node, pad: Padder) -> Padded:
    value, widths = pad.value(node.inputs[0]), amounts.elements(node.inputs[1])
    axes = range(value.rank) if query.operand(node, 3) is None else fixed_integers(node.inputs[3])
    for axis, before, after in zip(axes, widths, widths[len(axes) :], strict=False):
        if before.number != 0 or after.number != 0:
            value = _extended(node, value, axis % value.rank, before, after, pad)
    return value


def _extended(
    node: gs.Node, value: Padded, axis: int, before: Size, after: Size, pad: Padder
) -> Padded:
    own, widths = pad.length(value, axis), [amounts.known_length(s, pad) for s in (before, after)]
    start, end = (amounts.count_of(size, pad) for size in (before, after))
    count = pad.op("Add", pad.op("Add", own.count, start), end)
    if not own.is_padded and all(width and not width.is_padded for width in widths):
        length = pad.plain(count)
    else:
        most = [amounts.most_of(size, pad) for size in (before, after)]
        is_known = all(each is not None for each in most)
        room = pad.op("Add", pad.op("Add", *most), own.room) if is_known else None
        length = amounts.bounded(count, room, pad)
    places = pad.op("Sub", pad.arange(length.room), start)
    mode, last = node.attrs.get("mode", "constant"), pad.op("Sub", own.count, 1)
    if mode == "reflect":
        places = pad.op("Sub", last, pad.op("Abs", pad.op("Sub", last, pad.op("Abs", places))))
    elif mode == "wrap":
        places = pad.op("Mod", places, pad.op("Max", own.count, 1))
    elif mode not in ("constant", "edge"):
        raise Unbounded(f"its mode is {mode}")
    result = pad.take(value, axis, places, length)
    if mode != "constant":
        return result
    inside = pad.op("Equal", pad.clamp(places, 0, last), places)
    inside = pad.op("And", inside, pad.op("Greater", own.count, 0))
    inside = pad.unsqueeze(inside, *range(1, value.rank - axis))
    filler = 0 if query.operand(node, 2) is None else node.inputs[2]
    return Padded(pad.op("Where", inside, result.tensor, filler), result.axes)


RULES: dict[str, PaddedRule] = {"Slice": _slice, "Split": _split, "Concat": _concat, "Pad": _pad}
