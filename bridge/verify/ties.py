"""Shows which elements of a result hang on a near tie in an argmax, sort or top-k.

A copy of the graph runs in which each score is moved up or down by as much as rounding could move
it, going by one bit of its position. Any two positions differ in some bit, so every near tie is
tipped both ways in some run. What those runs leave unchanged has no excuse.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.errors import RunError
from bridge.options import Tolerance
from bridge.shapes import Profile
from bridge.signature import Input, Signature
from bridge.verify import metrics, noise
from bridge.verify.cases import Case
from bridge.verify.detections import Detections
from bridge.verify.graph_runner import running
from graph_fixes import Model, floats, query
from graph_fixes.build import Builder

# Where several ties bear on one element, the runs show that it moves, but not every value that it
# can take. This share of an output may be excused on that ground.
_CROWDED_SHARE = 0.05
# For an axis whose length is not a number.
_POSITION_BITS = 17
# A search over precisions asks about one case many times.
_REMEMBERED_BYTES = 256 << 20

Outputs = list[np.ndarray]


class NearTies:
    """Nothing is loaded or run until a result differs. `view` picks the elements compared."""

    def __init__(
        self,
        load: Callable[[], Model],
        signature: Signature,
        profiles: Sequence[Profile],
        view: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self._load = load
        self._signature = signature
        self._profiles = profiles
        self._view = view
        self._detections = Detections(load, signature, profiles)
        self._remembered: tuple[Case, float, list[Outputs]] | None = None

    def lists(
        self, case: Case, outputs: Mapping[str, np.ndarray], tolerance: Tolerance
    ) -> tuple[Mapping[str, np.ndarray], int]:
        return self._detections(case, outputs, tolerance)

    def __call__(
        self, case: Case, differing: Mapping[str, np.ndarray], tolerance: Tolerance
    ) -> dict[str, np.ndarray]:
        """The outputs in `differing`, less what near ties account for."""
        if all(map(self._detections.has_rows, differing)):
            return dict(differing)
        runs = self._runs(case, tolerance.ties)
        try:
            plain = dict(zip(case.expected, next(runs), strict=True))
            evidence = {
                name: _Evidence(
                    actual, case.expected[name], plain[name], tolerance, case.typical[name]
                )
                for name, actual in differing.items()
            }
            for outputs in runs:
                for name, tipped in zip(case.expected, outputs, strict=True):
                    if name in evidence:
                        evidence[name].add(tipped)
        except RunError:
            return dict(differing)
        return {name: found.excused() for name, found in evidence.items()}

    def _runs(self, case: Case, reach: float) -> Iterator[Outputs]:
        """The outputs with no score moved, and then those of each way to move them."""
        if self._remembered and self._remembered[0] is case and self._remembered[1] == reach:
            yield from self._remembered[2]
            return
        model, signature, bits = self._probe
        moves = [(1, 0.0), *((1 << bit, by) for bit in range(bits) for by in (reach, -reach))]
        size = sum(array.nbytes for array in case.expected.values()) * len(moves)
        kept = []
        with running(model, signature, self._profiles) as run:
            for stride, by in moves:
                found = run([*case.inputs, np.array(stride, np.int64), np.array(by, np.float32)])
                outputs = list(map(self._view, found))
                kept += [outputs] if size <= _REMEMBERED_BYTES else []
                yield outputs
        if kept:
            self._remembered = case, reach, kept

    @functools.cached_property
    def _probe(self) -> tuple[Model, Signature, int]:
        """The graph with two more inputs that say how to move the scores; the bits to go by."""
        model = graph_fixes.clone(self._load())
        floats.widen(model)
        stride = gs.Variable(model.fresh_name("stride"), np.dtype(np.int64), [])
        by = gs.Variable(model.fresh_name("by"), floats.FLOAT32, [])
        choices = {node.name for node in noise.rounded_choices(model)}
        bits = 0
        for graph in list(model.graphs()):
            edit = Builder(model, None)
            for node in graph.nodes:
                if node.name in choices and query.rank(node.inputs[0]):
                    bits = max(bits, _tip(node, stride, by, edit))
                else:
                    edit.nodes.append(node)
            graph.nodes = edit.nodes
        model.graph.inputs = [*model.graph.inputs, stride, by]
        more = (Input(t.name, t.dtype.name, t.dtype.name, ()) for t in (stride, by))
        return model, replace(self._signature, inputs=(*self._signature.inputs, *more)), bits


def _tip(node: gs.Node, stride: gs.Tensor, by: gs.Tensor, edit: Builder) -> int:
    """Lets `node` choose on moved scores. Returns the bits that its positions have."""
    scores = node.inputs[0]
    rank, dtype = len(scores.shape), scores.dtype
    axis = node.attrs.get("axis", -1 if node.op == "TopK" else 0) % rank
    # Masked scores neither move nor set the scale for the others.
    counts = edit.op("Less", edit.op("Abs", scores), metrics.SENTINEL)
    sizes = edit.op("Where", counts, edit.op("Abs", scores), edit.const(0, dtype))
    squares = edit.reduce("ReduceSumSquare", sizes, [axis], keepdims=True)
    count = edit.reduce("ReduceSum", edit.cast(counts, dtype), [axis], keepdims=True)
    typical = edit.op("Sqrt", edit.op("Div", squares, edit.op("Max", count, 1)))
    positions = edit.positions(edit.size(scores, axis), axis, rank)
    bit = edit.cast(edit.op("Mod", edit.op("Div", positions, stride), 2), dtype)
    share = edit.op("Mul", edit.op("Sub", edit.op("Mul", bit, 2), 1), edit.cast(by, dtype))
    node.inputs[0] = edit.op("Add", scores, edit.op("Mul", edit.op("Max", sizes, typical), share))
    edit.nodes.append(node)
    if node.op == "TopK":  # Its values stay the true ones.
        values = node.outputs[0]
        node.outputs[0] = gs.Variable(edit.model.fresh_name(values.name), dtype, values.shape)
        operands = [scores, node.outputs[1]]
        edit.nodes.append(
            edit.model.new_node("GatherElements", operands, [values], {"axis": axis}, like=node)
        )
    length = scores.shape[axis]
    return (length - 1).bit_length() if isinstance(length, int) else _POSITION_BITS


class _Evidence:
    """What the runs show about each element of one output."""

    def __init__(
        self,
        actual: np.ndarray,
        expected: np.ndarray,
        plain: np.ndarray,
        tolerance: Tolerance,
        typical: float,
    ) -> None:
        self._is_close = functools.partial(metrics.close, tolerance=tolerance, typical=typical)
        self._actual, self._expected = actual, expected
        # The graph, too, may have tipped a tie, so the expected value has to be found as well.
        self._plain = self._other = plain if plain.shape == expected.shape else expected
        self._found_actual = self._is_close(actual, self._plain)
        self._found_expected = self._is_close(expected, self._plain)
        self._moves = np.zeros(actual.shape, bool)
        self._is_crowded = np.zeros(actual.shape, bool)
        self._spread = np.zeros(actual.shape, np.float32)

    def add(self, tipped: np.ndarray) -> None:
        if tipped.shape != self._plain.shape:
            return
        moves = ~self._is_close(tipped, self._plain)
        self._is_crowded |= moves & self._moves & ~self._is_close(tipped, self._other)
        self._other = np.where(moves, tipped, self._other)
        self._moves |= moves
        self._found_actual |= self._is_close(self._actual, tipped)
        self._found_expected |= self._is_close(self._expected, tipped)
        if not metrics.is_exact(tipped):
            self._spread = np.fmax(self._spread, metrics.distance(tipped, self._plain))

    def excused(self) -> np.ndarray:
        actual, expected = self._actual, self._expected
        is_right = self._is_close(actual, expected)
        is_excused = self._moves & self._found_actual & self._found_expected
        if metrics.is_exact(actual):
            is_loose = self._is_crowded
        else:
            errors = metrics.distance(actual, expected)
            # Small moves add up in the error of the output as a whole.
            is_excused |= is_right & (errors <= self._spread)
            # A move within the tolerance, and rounding, may together be outside it.
            moved = expected + np.clip(actual - expected, -self._spread, self._spread)
            is_excused |= ~is_right & self._found_actual & self._is_close(actual, moved)
            is_loose = self._moves & (errors <= 2 * self._spread)
        if np.count_nonzero(is_loose & ~is_excused & ~is_right) <= _CROWDED_SHARE * actual.size:
            is_excused |= is_loose
        return np.where(is_excused, expected, actual)
