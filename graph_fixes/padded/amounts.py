"""From a size that the graph computes from data to a length: its value, and room for any value."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.padded.padder import Length, Padder, Unbounded
from graph_fixes.sizes import Size, sizes

# The result holds elements of the first input, or values no larger.
_SELECTING = frozenset(
    "Cast Ceil Expand Flatten Floor Gather GatherElements GatherND Identity ReduceMax ReduceMean "
    "ReduceMin Reshape Round Slice Split Squeeze Tile Transpose Unsqueeze".split()
)
_DEEPEST = 40
_TOO_LARGE = 2**31


@dataclass(frozen=True)
class Bound:
    # An int64 vector of one that follows from shapes; None where nothing bounds the value.
    most: gs.Tensor | None = None
    nonnegative: bool = False


def elements(tensor: gs.Tensor) -> list[Size]:
    if (known := sizes(tensor)) is None:
        raise Unbounded("the number of sizes that it is given is not known")
    return known


def known_length(size: Size, pad: Padder) -> Length | None:
    """The length that `size` is without more ado: a number, or the length of some axis."""
    if size.source is None:
        return pad.plain(pad.vector(size))
    if shape := query.producer(size.source, "Shape"):
        value = pad.value(shape.inputs[0])
        axes = range(value.rank)[shape.attrs.get("start", 0) : shape.attrs.get("end")]
        return pad.length(value, axes[size.index]).whole
    is_plain = size.source.name not in pad.from_data
    return pad.plain(pad.vector(size)) if is_plain else pad.computed_length(size)


def count_of(size: Size, pad: Padder) -> gs.Tensor:
    length = known_length(size, pad)
    return length.count if length else pad.vector(size)


def most_of(size: Size, pad: Padder) -> gs.Tensor | None:
    return _Bounder(pad).of_size(size, 0).most


def length_of(size: Size, pad: Padder) -> Length:
    if length := known_length(size, pad):
        return length
    assert size.source is not None
    key = size.source.name, size.index
    if key not in pad.read_lengths:
        pad.read_lengths[key] = bounded(pad.vector(size), most_of(size, pad), pad)
    return pad.read_lengths[key]


def bounded(wanted: gs.Tensor, most: gs.Tensor | None, pad: Padder) -> Length:
    """With no `most`, the target's bound is assumed, and checked whenever the graph runs."""
    if most is not None:
        room = pad.op("Max", most, 0)
        return pad.tightened(Length(pad.clamp(wanted, 0, room), room))
    if pad.target.max_data_size is None:
        raise Unbounded("no shape bounds it; Target(max_data_size=...) gives a bound")
    room = pad.vector(pad.target.max_data_size)
    excess = pad.op("Max", pad.op("Sub", wanted, room), 0)
    # Any excess is an index outside this vector of one, which stops the run.
    count = pad.op("Gather", pad.clamp(wanted, 0, room), excess, axis=0)
    pad.model.rename(pad.nodes[-1], query.LIMIT)
    return Length(count, room)


class _Bounder:
    """Interval arithmetic over the original graph, written as arithmetic on shapes."""

    def __init__(self, pad: Padder) -> None:
        self._pad = pad
        self._seen: dict[tuple[str, int | None], Bound] = {}

    def of_size(self, size: Size, depth: int) -> Bound:
        if length := known_length(size, self._pad):
            is_endless = (size.number or 0) >= _TOO_LARGE
            return Bound(None if is_endless else length.room, size.nonnegative)
        assert size.source is not None
        return self._computed(size.source, size.index, depth)

    def _of(self, tensor: gs.Tensor, index: int | None, depth: int) -> Bound:
        """Of one element of a short vector, or else of all elements."""
        if known := sizes(tensor):
            chosen = known if index is None or len(known) == 1 else [known[index]]
            return self._largest([self.of_size(size, depth) for size in chosen])
        if (values := query.constant(tensor)) is not None:
            most = float(values.max(initial=0))
            vector = self._pad.vector(math.ceil(most)) if most < _TOO_LARGE else None
            return Bound(vector, bool(values.min(initial=0) >= 0))
        return self._computed(tensor, None, depth)

    def _computed(self, tensor: gs.Tensor, index: int | None, depth: int) -> Bound:
        if tensor.dtype in (np.bool_, np.uint8):
            return Bound(self._pad.vector(int(query.extreme(tensor.dtype, largest=True))), True)
        node = query.producer(tensor)
        if node is None or not node.inputs or depth > _DEEPEST:
            return Bound()
        if (key := (tensor.name, index)) not in self._seen:
            self._seen[key] = self._follow(node, tensor, index, depth + 1)
        return self._seen[key]

    def _follow(self, node: gs.Node, result: gs.Tensor, index: int | None, depth: int) -> Bound:
        pad, source = self._pad, node.inputs[0]
        if node.op in _SELECTING or (node.op == "TopK" and result is node.outputs[0]):
            return self._of(source, None, depth)
        if node.op in ("ArgMax", "ArgMin", "TopK") and source.shape:
            axis = node.attrs.get("axis", -1 if node.op == "TopK" else 0)
            return Bound(pad.length(pad.value(source), axis).room, True)
        if node.op in ("NonZero", "Size") and source.shape is not None:
            return Bound(pad.volume(pad.value(source).tensor), True)
        if node.op in ("ReduceSum", "CumSum") and source.shape is not None:
            axes = query.reduced_axes(node)
            terms = [pad.length(pad.value(source), axis).room for axis in axes or ()]
            each = self._largest([self._of(source, None, depth), Bound(pad.vector(0), True)])
            return (
                Bound() if axes is None else self._product([each, Bound(pad.product(*terms), True)])
            )
        if node.op == "ReduceProd" and (known := sizes(source)):
            return self._product([self.of_size(size, depth) for size in known])
        if node.op == "Range":
            return self._largest([self._of(tensor, None, depth) for tensor in node.inputs[:2]])
        if node.op == "Concat":
            return self._largest([self._of(tensor, None, depth) for tensor in node.inputs])
        if node.op not in query.ELEMENTWISE:
            return Bound()
        parts = [Bound() if t.is_empty() else self._of(t, index, depth) for t in node.inputs]
        return self._elementwise(node, parts)

    def _elementwise(self, node: gs.Node, parts: list[Bound]) -> Bound:
        first, last = parts[0], parts[-1]
        if node.op in ("Max", "Relu"):
            parts += [Bound(self._pad.vector(0), True)] * (node.op == "Relu")
            return Bound(self._largest(parts).most, any(part.nonnegative for part in parts))
        if node.op == "Where":
            return self._largest(parts[1:])
        if node.op == "Min":
            return self._smallest(parts)
        if node.op == "Clip":
            low = [parts[1]] if query.operand(node, 1) is not None else []
            raised = Bound(self._largest([first, *low]).most, any(p.nonnegative for p in parts[:2]))
            return raised if query.operand(node, 2) is None else self._smallest([raised, last])
        if node.op == "Add":
            return self._combined("Add", parts)
        if node.op == "Mul":
            return self._product(parts)
        if node.op == "Sub" and last.nonnegative:
            return Bound(first.most)
        if node.op == "Abs":
            return first if first.nonnegative else Bound(None, True)
        if node.op == "Div" and (query.scalar(node.inputs[1]) or 0) >= 1:
            return Bound(self._largest([first, Bound(self._pad.vector(0))]).most, first.nonnegative)
        if node.op == "Mod" and last.nonnegative:
            return Bound(last.most, first.nonnegative or not node.attrs.get("fmod"))
        return Bound()

    def _largest(self, parts: list[Bound]) -> Bound:
        return self._combined("Max", parts)

    def _smallest(self, parts: list[Bound]) -> Bound:
        known = [part for part in parts if part.most is not None]
        most = self._combined("Min", known).most if known else None
        return Bound(most, all(part.nonnegative for part in parts))

    def _product(self, parts: list[Bound]) -> Bound:
        # One factor may be negative: the product is then at most zero, and any room will do.
        is_safe = sum(not part.nonnegative for part in parts) <= 1
        product = self._combined("Mul", parts) if is_safe else Bound()
        return (
            product if product.nonnegative else self._largest([product, Bound(self._pad.vector(0))])
        )

    def _combined(self, op: str, parts: list[Bound]) -> Bound:
        nonnegative = all(part.nonnegative for part in parts)
        if any(part.most is None for part in parts):
            return Bound(None, nonnegative)
        most = functools.reduce(lambda a, b: self._pad.op(op, a, b), (part.most for part in parts))
        return Bound(most, nonnegative)
