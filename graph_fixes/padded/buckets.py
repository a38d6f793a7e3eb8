"""One graph of fixed shapes that serves every size up to a bucket's.

Its inputs are padded to the bucket, and one more input holds their true sizes. Every count is then
a formula of those, so two lengths are known to be equal before the graph runs.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import formulas, query, spans
from graph_fixes.build import Operand
from graph_fixes.driver import run_passes
from graph_fixes.entries import Entries, UnknownError, is_short, product
from graph_fixes.formulas import Formula, Tree
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.padded.padder import Length, Merged, Padded, Padder, Unbounded
from graph_fixes.padded.walk import walk
from graph_fixes.passes.tidy.fold_constants import fold_constants
from graph_fixes.sizes import Size, sizes
from graph_fixes.target import Dim, Target


class NotPaddedError(Exception):
    def __init__(self, why: str, origin: Origin | None = None) -> None:
        super().__init__(why)
        self.why, self.origin = why, origin


@dataclass(frozen=True)
class Padding:
    # What the entries of the input of true sizes are. Empty where the graph needs no such input.
    counts: tuple[Formula, ...]
    # The true shape of each output.
    outputs: tuple[tuple[Formula, ...], ...]


def pad_to_bucket(model: Model, target: Target, true_sizes: str = "true_sizes") -> Padding:
    """Edits `model`, so that it has room for the highest of `target.ranges` and serves them all.

    `true_sizes` names the new input.
    """
    if looping := next(filter(query.has_subgraphs, model.graph.nodes), None):
        raise NotPaddedError(f"{looping.op} has no padded form", model.origins.get(looping.name))
    target = replace(target, max_data_size=None)
    write_sizes(model, target)
    run_passes(model, target, [fold_constants])
    pad = _BucketPadder(model, target, true_sizes)
    inputs = [pad.padded_input(tensor) for tensor in model.graph.inputs]
    if pad.values:
        pad.true_sizes.shape = [len(pad.counts)]
        walk(pad)
    for node in model.graph.nodes:
        if why := model.blockers.get(node.name):
            raise NotPaddedError(f"{node.op}: {why}", model.origins.get(node.name))
    for old, new in zip(model.graph.inputs, inputs, strict=True):
        new.name = old.name
    model.graph.inputs = [*inputs, pad.true_sizes]
    model.remove_dead_nodes()
    if not (is_counting := bool(pad.true_sizes.outputs)):
        model.graph.inputs = inputs
    _infer_again(model, target)
    outputs = tuple(tuple(pad.outputs.get(t.name, t.shape)) for t in model.graph.outputs)
    return Padding(tuple(pad.counts) if is_counting else (), outputs)


def write_sizes(model: Model, target: Target) -> None:
    """Each dimension that has one value over the target's ranges becomes that number."""
    bounds = functools.cache(target.bounds)
    for graph in model.graphs():
        for tensor in graph.tensors().values():
            if tensor.shape is not None and not query.is_static(tensor.shape):
                found = [bounds(dim) or (None, dim) for dim in tensor.shape]
                pairs = zip(tensor.shape, found, strict=True)
                tensor.shape = [high if low == high else dim for dim, (low, high) in pairs]


def _infer_again(model: Model, target: Target) -> None:
    for tensor in (tensor for node in model.graph.nodes for tensor in node.outputs):
        if not query.is_static(tensor.shape):
            tensor.shape = None
    run_passes(model, target, [fold_constants])
    for tensor in model.graph.outputs:
        if not query.is_static(tensor.shape):
            origin = model.origins.get(tensor.inputs[0].name) if tensor.inputs else None
            raise NotPaddedError(f"the shape of {tensor.name} is not known ahead", origin)


class _BucketPadder(Padder):
    """Lengths with one formula are one object, and every room is a number."""

    sorts_nan_last = False

    def __init__(self, model: Model, target: Target, true_sizes: str) -> None:
        super().__init__(model, target)
        self.true_sizes = gs.Variable(true_sizes, np.dtype(np.int64))
        self.counts: list[Formula] = []
        self.outputs: dict[str, list[Formula]] = {}
        # The formulas of counts, by their tensors' names.
        self._known: dict[str, Tree] = {}
        self._entries = Entries(target.ranges, self._known)
        self._lengths: list[tuple[Tree, Length]] = []
        self._merged: dict[tuple[Any, ...], Merged] = {}

    def padded_input(self, old: gs.Tensor) -> gs.Tensor:
        if query.is_static(old.shape):
            return old
        if any(old is output for output in self.model.graph.outputs):
            raise NotPaddedError(f"the input {old.name} is also an output")
        try:
            lengths = [self._interned(tree, None) for tree in self._entries.shape(old)]
        except UnknownError:
            raise NotPaddedError(f"a size of {old.name} has no formula") from None
        rooms = [query.scalar(length.room) for length in lengths]
        new = gs.Variable(self.model.fresh_name(old.name), old.dtype, rooms)
        self.values[old.name] = Padded.of(new, lengths)
        return new

    def ops(self, op: str, count: int, /, *inputs: Operand, **attrs: Any) -> list[gs.Tensor]:
        """Arithmetic on rooms gives numbers at once, so that the next node's shape is known."""
        results = super().ops(op, count, *inputs, **attrs)
        if count == 1 and op != "Identity" and is_short(results[0]):
            known = sizes(results[0]) or []
            numbers = [size.number for size in known if size.number is not None]
            if known and len(numbers) == len(known):
                return [self.const(np.reshape(numbers, results[0].shape), results[0].dtype)]
        return results

    def tightened(self, length: Length) -> Length:
        tree = self._formula(length) if length.is_padded else None
        return length if tree is None else self._interned(tree, length.count)

    def computed_length(self, size: Size) -> Length | None:
        with contextlib.suppress(UnknownError):
            tree = self._entries.vector(size.source)[size.index]
            low, high = self._entries.span(tree)
            if low >= 0 and high < 2**31:
                return self._interned(tree, self.vector(size))
        return None

    def declared_length(self, own: Length, dim: Dim) -> Length:
        if isinstance(own, Merged):
            return own
        if self._formula(own) is None and self.target.bounds(dim):
            return self._interned(formulas.parse(dim or 0), own.count)
        return self.tightened(own)

    def describe(self, old: gs.Tensor, value: Padded) -> None:
        """A file's graph has no formulas for most sizes, and later nodes may read them."""
        if old.is_empty() or not query.is_static(value.tensor.shape):
            return
        trees = [self._formula(length) for length in self.lengths(value)]
        old.shape = [None if tree is None else formulas.spelled(tree) for tree in trees]

    def as_output(self, value: Padded, name: str) -> gs.Tensor:
        trees = [self._formula(length) for length in self.lengths(value)]
        if None in trees:
            raise Unbounded("the size of its result has no formula")
        self.outputs[name] = list(map(formulas.spelled, trees))
        return self.op("Identity", value.tensor)

    def regrouped(self, own: Sequence[Length], wanted: Sequence[Length]) -> list[Length] | None:
        """Splits both shapes into runs of axes with as many entries, and matches those."""
        left = [part for length in own for part in length.parts if length.dim != 1]
        if any(self._formula(length) is None for length in (*left, *wanted)):
            return None
        found: list[Length] = []
        while len(found) < len(wanted):
            rest = wanted[len(found) :]
            runs = ((i, j) for j in range(1, len(rest) + 1) for i in range(len(left) + 1))
            run = next((r for r in runs if self._hold_as_many(left[: r[0]], rest[: r[1]])), None)
            if run is None or (group := self._group(left[: run[0]], rest[: run[1]])) is None:
                return None
            found, left = [*found, *group], left[run[0] :]
        return found if all(length.dim == 1 for length in left) else None

    def _group(self, before: Sequence[Length], after: Sequence[Length]) -> Sequence[Length] | None:
        rooms = [math.prod(query.scalar(n.room) or 0 for n in each) for each in (before, after)]
        is_in_order = not any(length.is_padded for length in (*before[1:], *after[1:]))
        if is_in_order:
            return after if rooms[0] == rooms[1] else None
        if len(after) > 1:
            return None
        key = tuple(length.dim or length for length in before)
        return [self._merged.setdefault(key, Merged(before, after[0], self.vector(int(rooms[0]))))]

    def _hold_as_many(self, first: Sequence[Length], second: Sequence[Length]) -> bool:
        totals = (product([self._formula(length) for length in each]) for each in (first, second))
        return self._is_same(*totals)

    def _is_same(self, first: Tree, second: Tree) -> bool:
        if first == second:
            return True
        is_possible = self._entries.span(first) == self._entries.span(second)
        return is_possible and spans.never(formulas.make("ne", first, second), self.target.ranges)

    def _formula(self, length: Length) -> Tree | None:
        with contextlib.suppress(UnknownError):
            tree = self._entries.vector(length.whole.count)[0]
            self._entries.span(tree)
            return tree
        return None

    def _interned(self, tree: Tree, count: gs.Tensor | None) -> Length:
        """With no `count`, it becomes an entry of the true sizes."""
        low, high = self._entries.span(tree)
        if low == high:
            return self.plain(high)
        for known, length in self._lengths:
            if self._is_same(tree, known):
                return length
        if count is None:
            count = self.op("Gather", self.true_sizes, [len(self.counts)], axis=0)
            count.dtype, count.shape = np.dtype(np.int64), [1]
            self.counts.append(formulas.spelled(tree))
        self._known[count.name] = tree
        self._lengths.append((tree, Length(count, self.vector(high))))
        return self._lengths[-1][1]
