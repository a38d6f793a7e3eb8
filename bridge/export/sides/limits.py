"""What a graph needs of the sizes that tracing never asked: a position within its table, say."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from bridge.export.guards import Condition
from graph_fixes import Model, formulas, query, spans
from graph_fixes.entries import Entries, Index, UnknownError
from graph_fixes.formulas import Tree, make

_WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "Resize")
_NEED_AN_ENTRY = ("ArgMax", "ArgMin", "ReduceMax", "ReduceMin")


def limits(model: Model, ranges: spans.Ranges, known: Mapping[str, Tree]) -> list[Condition]:
    """Where one fails PyTorch is likely to raise, which the caller must try."""
    entries = _Unpadded(ranges, known)
    found: dict[Tree, Condition] = {}
    for node in model.graph.nodes:
        with contextlib.suppress(UnknownError):
            for needed in _needs(node, entries):
                if needed not in found:
                    found[needed] = Condition(entries.plain(needed), model.origins.get(node.name))
    return [limit for limit in found.values() if formulas.names_in(limit.formula)]


def _needs(node: gs.Node, entries: Entries) -> Iterator[Tree]:
    if node.op in ("Gather", "GatherElements", "GatherND"):
        yield from _lookups(node, entries)
    elif node.op in _WINDOWED:
        yield from (make("ge", dim, 1) for dim in entries.shape(node.outputs[0])[2:])
    elif node.op in _NEED_AN_ENTRY:
        axes = [node.attrs.get("axis", 0)] if "Arg" in node.op else query.reduced_axes(node)
        if node.inputs[0].dtype in query.FLOAT_TYPES and node.inputs[0].shape:
            yield from (make("ge", entries.dim(node.inputs[0], axis), 1) for axis in axes or ())
    elif node.op == "TopK":
        length = entries.dim(node.inputs[0], node.attrs.get("axis", -1))
        yield make("le", entries.vector(node.inputs[1])[0], length)
    elif node.op == "Pad":
        shape, pads = entries.shape(node.inputs[0]), entries.vector(node.inputs[1])
        if len(pads) == 2 * len(shape):
            for dim, before, after in zip(shape, pads, pads[len(shape) :], strict=False):
                yield make(
                    "ge",
                    make("add", dim, make("add", make("min", before, 0), make("min", after, 0))),
                    0,
                )
                if node.attrs.get("mode") == "reflect" and (before, after) != (0, 0):
                    yield make("lt", make("max", before, after), dim)


def _lookups(node: gs.Node, entries: Entries) -> Iterator[Tree]:
    """Positions rise or fall along each axis, so the corners of the indices decide."""
    data, places = node.inputs
    shape = entries.shape(places)
    ends = [list(dict.fromkeys([0, make("sub", dim, 1)])) for dim in shape]
    if node.op == "GatherND" and isinstance(shape[-1], int):
        ends[-1] = list(range(shape[-1]))
    is_empty = make("or", *(make("eq", dim, 0) for dim in shape))
    for corner in itertools.product(*ends):
        axis = node.attrs.get("axis", 0)
        if node.op == "GatherND":
            axis = node.attrs.get("batch_dims", 0) + corner[-1]
        place, length = entries.at(places, corner), entries.dim(data, axis)
        is_inside = make("and", make("lt", place, length), make("ge", place, make("neg", length)))
        yield make("or", is_empty, is_inside)


class _Unpadded(Entries):
    """Takes every mask to be all ones, so that positions counted along one reach their highest."""

    def __init__(self, ranges: spans.Ranges, known: Mapping[str, Tree]) -> None:
        super().__init__(ranges, known)
        self._strict = Entries(ranges, known)

    def computed(self, node: gs.Node, index: Index) -> Tree:
        if node.op == "CumSum" and not self._is_known(node.inputs[0]):
            if (axis := query.scalar(node.inputs[1])) is None:
                raise UnknownError
            return make("add", index[int(axis)], 1)
        if node.op == "Mul":
            factors = [tensor for tensor in node.inputs if self._counts(tensor)]
            if len(factors) == 1 and query.same_shape(factors[0].shape, node.outputs[0].shape):
                return self.at(factors[0], index)
        if node.op == "Cast" and self._counts(node.inputs[0]):
            return self.at(node.inputs[0], index)
        return super().computed(node, index)

    def _is_known(self, tensor: gs.Tensor) -> bool:
        try:
            self._strict.at(tensor, self._strict.indices(tensor)[0])
        except UnknownError:
            return False
        return True

    def _counts(self, tensor: gs.Tensor) -> bool:
        """Whether it is the running sum of a mask, perhaps shifted."""
        while node := query.producer(tensor, "Add", "Cast", "Identity"):
            tensor = node.inputs[0]
        node = query.producer(tensor, "CumSum")
        is_count = node is not None and tensor.dtype in (np.int32, np.int64)
        return is_count and node is not None and not self._is_known(node.inputs[0])
