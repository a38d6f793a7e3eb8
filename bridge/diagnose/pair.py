"""Two graphs that should agree, and the tensors that they have in common."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.diagnose import pieces
from bridge.diagnose.differences import TensorDifference, measure, paired
from bridge.diagnose.graph import TENSORRT, Graph
from bridge.diagnose.tensor_files import Feed
from bridge.errors import BuildError, RunError
from bridge.options import Tolerance
from graph_fixes import Model, Origin

# Tensors exposed at a time. All of a large model's would not fit in memory.
_WINDOW = 512


class Pair:
    def __init__(self, reference: Graph, other: Graph, tolerance: Tolerance) -> None:
        twins = _by_wiring(reference.model, other.model)
        self.reference = _renamed(reference, twins or _by_boundary(reference.model, other.model))
        self.other = other
        self.tolerance = tolerance
        # Equal nodes on equal inputs then give equal bits.
        self.is_repeatable = bool(twins) and reference.runtime == other.runtime != TENSORRT
        self._windows: dict[int, list[TensorDifference]] = {}
        theirs, self.tensors = (pieces.computed(g.model) for g in (self.reference, other))
        outputs = [tensor.name for tensor in other.model.graph.outputs]
        # In the graph order of `other`. A sequence is no tensor, and has a type of its own.
        self.shared = [
            name
            for name, tensor in self.tensors.items()
            if name in theirs and not isinstance(tensor.type, tuple)
            if twins or name in outputs or self._is_alike(name, theirs)
        ]
        self.outputs = [name for name in outputs if name in self.shared]
        # The passes pad tensors whose size depends on the data; outputs then come with a count.
        has_counts = len(outputs) > len(reference.model.graph.outputs)
        self._paddable = set() if twins else set(self.shared) - set(() if has_counts else outputs)
        built = [graph.model for graph in (self.reference, other) if graph.runtime == TENSORRT]
        allowed = set(self.shared).intersection(*map(pieces.exposable_on_tensorrt, built))
        # Those that can be made outputs.
        self.exposable = [name for name in self.shared if name in allowed]

    def origin(self, name: str) -> Origin | None:
        """A node that was edited by hand may have lost the origin that its twin still has."""
        twin = pieces.computed(self.reference.model)[name].inputs[0]
        own = self.other.model.origins.get(self.tensors[name].inputs[0].name)
        return own or self.reference.model.origins.get(twin.name)

    def frontier(self, count: int) -> list[str]:
        """Of the first `count` exposable tensors, the last, and those that later nodes read.

        With these as its outputs, that part of the graph is fused nearly as the whole is.
        """
        done = self.exposable[:count]
        _, used = pieces.needs(self.other.model, self.outputs, set(done))
        return [name for name in done if name in used or name == done[-1]]

    def given(self, outputs: Sequence[str], stops: Collection[str]) -> Feed:
        """The reference's values for those of `stops` that either graph's piece starts from."""
        models = (graph.model for graph in (self.reference, self.other))
        used = set().union(*(pieces.needs(model, outputs, set(stops))[1] for model in models))
        names = [name for name in self.shared if name in stops and name in used]
        return self.reference.piece(names).run() if names else {}

    def measured(
        self, outputs: Sequence[str], given: Feed | None = None, actual: Feed | None = None
    ) -> list[TensorDifference]:
        """Run a piece of both graphs; of the reference alone, if the other's result is at hand."""
        expected = self.reference.piece(outputs, given).run()
        actual = actual or self.other.piece(outputs, given).run()
        actual = {
            n: _trimmed(a, expected[n]) if n in self._paddable else a for n, a in actual.items()
        }
        return [measure(name, expected[name], actual[name], self.tolerance) for name in outputs]

    def exposed(self) -> Iterator[TensorDifference]:
        """Every tensor in graph order, from runs that have many outputs.

        Ends early if TensorRT refuses such a graph.
        """
        for start in range(0, len(self.exposable), _WINDOW):
            try:
                if start not in self._windows:
                    self._windows[start] = self.measured(self.exposable[start : start + _WINDOW])
            except (BuildError, RunError):
                return
            yield from self._windows[start]

    def differs_alone(self, name: str) -> bool | None:
        """Whether a tensor's node differs on the reference's inputs; None if that cannot be run."""
        try:
            return not self.measured([name], self.given([name], set(self.shared) - {name}))[0]
        except (BuildError, RunError):
            return None

    def _is_alike(self, name: str, theirs: dict) -> bool:
        """Two exports number their tensors alike, so one name may stand for two things."""
        first = self.reference.model.origins.get(theirs[name].inputs[0].name)
        second = self.other.model.origins.get(self.tensors[name].inputs[0].name)
        return first is None or second is None or first.module == second.module


def first_failing(fails: Callable[[int], bool], total: int, guess: int | None = None) -> int:
    """A count from 1 to `total` that fails while one less does not, given that `total` fails.

    A right guess is confirmed with two trials, and any other costs about log2(total) more.
    """
    low, high = 0, total
    for count in () if guess is None else (guess, guess - 1):
        if low < count < high:
            low, high = (low, count) if fails(count) else (count, high)
    return bisect.bisect_left(range(total), True, low + 1, high, key=fails)


def _trimmed(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.asarray(array[tuple(map(slice, like.shape))]) if array.ndim == like.ndim else array


def _by_boundary(first: Model, second: Model) -> dict[str, str]:
    """From the first graph's names for its inputs and outputs to the second's."""
    sides = (first.graph.inputs, second.graph.inputs), (first.graph.outputs, second.graph.outputs)
    named = ([[tensor.name for tensor in tensors] for tensors in side] for side in sides)
    return {old: new for own, wanted in named for old, new in paired(own, wanted).items()}


def _by_wiring(first: Model, second: Model) -> dict[str, str] | None:
    """Likewise for every tensor, if the two graphs are wired alike, node for node.

    Exports number their tensors by operator, so one changed operator shifts the names after it.
    """
    if len(first.graph.nodes) != len(second.graph.nodes):
        return None
    names = _by_boundary(first, second)
    for one, other in zip(first.graph.nodes, second.graph.nodes, strict=True):
        own, wanted = (_variables(node.inputs) for node in (one, other))
        results = _variables(one.outputs), _variables(other.outputs)
        if [names.get(name) for name in own] != wanted or len(results[0]) != len(results[1]):
            return None
        if any(names.setdefault(old, new) != new for old, new in zip(*results, strict=True)):
            return None
    return names if len(set(names.values())) == len(names) else None


def _variables(tensors: Sequence[gs.Tensor]) -> list[str]:
    return [t.name for t in tensors if not t.is_empty() and not isinstance(t, gs.Constant)]


def _renamed(graph: Graph, names: dict[str, str]) -> Graph:
    if all(old == new for old, new in names.items()):
        return graph
    model, taken = graph_fixes.clone(graph.model), set(names.values())
    tensors = {id(t): t for inner in model.graphs() for t in inner.tensors().values()}
    for tensor in tensors.values():
        if tensor.name in names or tensor.name in taken:
            tensor.name = names.get(tensor.name) or model.fresh_name(f"{tensor.name}_reference")
    return replace(graph, model=model, feed={names.get(n, n): v for n, v in graph.feed.items()})
