"""Compares lists of detections or of queries, in which rounding may add, drop or swap rows.

A score near a threshold, two scores that nearly tie, or an overlap near the limit each change which
rows there are. So rows are paired by their values, and a copy of the graph whose last layers are
off by as much as rounding allows shows which may come and go. The others have no excuse.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import onnx_graphsurgeon as gs

import graph_fixes
from bridge.errors import RunError
from bridge.nesting import Tree
from bridge.options import Tolerance
from bridge.shapes import Profile
from bridge.signature import Input, Signature
from bridge.verify import metrics
from bridge.verify.cases import Case
from bridge.verify.graph_runner import running
from bridge.verify.queries import Queries
from graph_fixes import Model, floats, query
from graph_fixes.build import Builder

# The noise of each run is the sine of an element's position times one of these. Each has its
# opposite, so that a value near a limit is pushed both ways.
_FREQUENCIES = (1.7137, -1.7137, 2.3911, -2.3911, 0.8219, -0.8219)
# So few runs miss some rows that can change, and do not show the most that can.
_UNSEEN_SHARE, _MARGIN = 0.2, 2
# However unsteady the model is, a result with more rows changed than this shows nothing.
_MOST_SHARE, _FEW_ROWS = 0.5, 3
# How torch names a size that depends on the data.
_FROM_DATA = re.compile(r"\bu\d+\b")

Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class _Pairing:
    # For each expected row, the row found that equals it, or -1.
    partners: np.ndarray
    rows_found: int

    @property
    def lost(self) -> np.ndarray:
        return self.partners < 0

    @property
    def changed(self) -> int:
        return max(self.rows_found, len(self.partners)) - int(np.sum(~self.lost))

    @property
    def added(self) -> int:
        return self.rows_found - int(np.sum(~self.lost))

    @property
    def moves(self) -> np.ndarray:
        """How far each row is from its place, among those that are paired."""
        moves, ranks = (
            np.zeros(len(self.partners), int),
            self.partners[~self.lost].argsort().argsort(),
        )
        moves[~self.lost] = np.abs(ranks - np.arange(len(ranks)))
        return moves


class Detections:
    """Nothing is loaded or run until a list differs."""

    def __init__(
        self, load: Callable[[], Model], signature: Signature, profiles: Sequence[Profile]
    ) -> None:
        self._load, self._signature, self._profiles = load, signature, profiles
        self._remembered: list[tuple[Case, float, list[Outputs]]] = []

    def __call__(
        self, case: Case, outputs: Outputs, tolerance: Tolerance
    ) -> tuple[dict[str, np.ndarray], int]:
        """The lists that rounding accounts for, in the expected order; the rows changed."""
        aligned, changed = dict[str, np.ndarray](), 0
        for names in self._lists(self._signature.result, case, outputs):
            rows, count = self._aligned(case, outputs, tolerance, partial(_columns, names))
            aligned |= rows
            changed += count
        rows, count = self._aligned_queries(case, outputs, tolerance)
        return aligned | rows, changed + count

    def _aligned_queries(
        self, case: Case, outputs: Outputs, tolerance: Tolerance
    ) -> tuple[dict[str, np.ndarray], int]:
        """Each image's are a list of their own."""
        queries, expected = self._queries, case.expected
        # Of a large output a bundle keeps a flat sample.
        names = [n for n, axis in queries.axes.items() if n in expected and expected[n].ndim > axis]
        sides = {queries.as_rows(name, expected[name]).shape[:2] for name in names}
        if len(sides) != 1 or any(outputs[name].shape != expected[name].shape for name in names):
            return {}, 0

        def of_image(image: int, whole: Outputs) -> Outputs:
            return {name: queries.as_rows(name, whole[name])[image] for name in names}

        aligned, changed = {name: outputs[name].copy() for name in names}, 0
        for image in range(sides.pop()[0]):
            rows, count = self._aligned(case, outputs, tolerance, partial(of_image, image))
            for name in rows:
                of_image(image, aligned)[name][...] = rows[name]
            changed += count
        return aligned, changed

    def _aligned(
        self, case: Case, outputs: Outputs, tolerance: Tolerance, pick: Callable[[Outputs], Outputs]
    ) -> tuple[dict[str, np.ndarray], int]:
        """`pick` gives one list's columns. They are left out if rounding does not explain them."""
        expected, actual = pick(case.expected), pick(outputs)
        pair = partial(_paired, expected, tolerance=tolerance, typical=case.typical)
        found = pair(actual)
        if found.changed > max(_MOST_SHARE * len(found.partners), _FEW_ROWS):
            return {}, 0
        if found.changed or found.moves.any():
            runs = (pair(pick(run)) for run in self._runs(case, tolerance.ties))
            # More runs only excuse more, so the first few may do.
            if not any(_is_like(found, so_far) for so_far in accumulate([run] for run in runs)):
                return {}, 0
        aligned = {name: rows.copy() for name, rows in expected.items()}
        for name, rows in aligned.items():
            rows[~found.lost] = actual[name][found.partners[~found.lost]]
        return aligned, found.changed

    def is_column(self, name: str) -> bool:
        """Whether the output has a row for each detection."""
        shape = next(spec.shape for spec in self._signature.outputs if spec.name == name)
        is_counted = shape and (shape[0] is None or _FROM_DATA.search(str(shape[0])))
        return bool(is_counted and any(map(query.is_suppression, self._model.graph.nodes)))

    def has_rows(self, name: str) -> bool:
        """Whether the output is compared here, and not element by element."""
        return self.is_column(name) or name in self._queries.axes

    def _lists(self, result: Tree, case: Case, outputs: Outputs) -> Iterator[list[str]]:
        """Outputs that are returned side by side, with as many rows, are the columns of one."""
        lists: dict[tuple[int, int], list[str]] = {}
        for child in [result] if result.kind == "tensor" else result.children:
            if child.kind != "tensor":
                yield from self._lists(child, case, outputs)
            elif self.is_column(name := child.value):
                one, other = outputs[name], case.expected[name]
                if (one.shape[1:], one.dtype) == (other.shape[1:], other.dtype):
                    lists.setdefault((len(one), len(other)), []).append(name)
        yield from lists.values()

    def _runs(self, case: Case, reach: float) -> Iterator[Outputs]:
        known = (runs for own, by, runs in self._remembered if own is case and by == reach)
        if (runs := next(known, None)) is None:
            self._remembered.append((case, reach, runs := []))
        yield from list(runs)
        if frequencies := _FREQUENCIES[len(runs) :]:
            with contextlib.suppress(RunError), running(*self._probe, self._profiles) as run:
                for frequency in frequencies:
                    outputs = run([*case.inputs, np.array([frequency, reach], np.float32)])
                    runs.append(dict(zip(case.expected, outputs, strict=True)))
                    yield runs[-1]

    @functools.cached_property
    def _model(self) -> Model:
        return self._load()

    @functools.cached_property
    def _queries(self) -> Queries:
        return Queries.of(self._model)

    @functools.cached_property
    def _probe(self) -> tuple[Model, Signature]:
        """The graph with one more input: the frequency and the size of the noise."""
        model = graph_fixes.clone(self._model)
        floats.widen(model)
        setting = gs.Variable(model.fresh_name("noise"), floats.FLOAT32, [2])
        ends = [node for node in model.graph.nodes if query.is_suppression(node)]
        wanted = [t for node in ends for t in node.outputs] + (model.graph.outputs if ends else [])
        wanted += [node.outputs[1] for node in self._queries.choices]
        last, edit = _last_layers(model, wanted), Builder(model, None)
        for node in model.graph.nodes:
            edit.nodes.append(node)
            if node.name in last:
                _disturb(node, setting, edit)
        model.graph.nodes, model.graph.inputs = edit.nodes, [*model.graph.inputs, setting]
        more = Input(setting.name, "float32", "float32", (2,))
        return model, replace(self._signature, inputs=(*self._signature.inputs, more))


def _columns(names: Sequence[str], outputs: Outputs) -> Outputs:
    return {name: outputs[name] for name in names}


def _is_like(found: _Pairing, runs: Sequence[_Pairing]) -> bool:
    may_go = np.any([run.lost for run in runs], axis=0)
    may_move = np.any([run.lost | (run.moves > 0) for run in runs], axis=0)
    return bool(
        _is_within(found.lost, may_go)
        and _is_within(found.moves > 0, may_move)
        and found.added <= _MARGIN * max(run.added for run in runs)
        and found.moves.max(initial=0) <= _MARGIN * max(run.moves.max(initial=0) for run in runs)
    )


def _is_within(rows: np.ndarray, shown: np.ndarray) -> bool:
    return bool(np.sum(rows & ~shown) <= _UNSEEN_SHARE * np.sum(shown))


def _paired(
    expected: Outputs, found: Outputs, tolerance: Tolerance, typical: Mapping[str, float]
) -> _Pairing:
    """Each row takes the nearest that is free. The narrow columns rule out most."""
    names = sorted(expected, key=lambda name: expected[name].size)
    is_free = np.ones(min(len(found[name]) for name in names), bool)
    partners = np.full(len(expected[names[0]]), -1)
    for row in range(len(partners)):
        candidates = np.flatnonzero(is_free)
        distances = np.zeros(len(candidates))
        for name in names:
            others, own = found[name][candidates], expected[name][row : row + 1]
            axes = tuple(range(1, own.ndim))
            is_close = metrics.close(others, own, tolerance, typical[name]).all(axes)
            apart = np.nan_to_num(metrics.distance(others, own)).sum(axes) / (typical[name] or 1)
            candidates, distances = candidates[is_close], (distances + apart)[is_close]
        if len(candidates):
            partners[row] = candidates[np.argmin(distances)]
            is_free[partners[row]] = False
    return _Pairing(partners, len(is_free))


def _last_layers(model: Model, ends: Sequence[gs.Tensor]) -> set[str]:
    """Those whose results reach one of `ends` by way of no other layer."""
    wanted, found = {tensor.name for tensor in ends}, set()
    for node in reversed(model.graph.nodes):
        is_read = any(tensor.name in wanted for tensor in node.outputs)
        if is_read and node.op in ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"):
            found.add(node.name)
        elif is_read and node.op not in query.READS_NO_VALUES:
            wanted.update(t.name for t in (*query.operands(node), *query.captured(node)))
    return found


def _disturb(layer: gs.Node, setting: gs.Tensor, edit: Builder) -> None:
    result = layer.outputs[0]
    if result.dtype != floats.FLOAT32:
        return
    plain = layer.outputs[0] = gs.Variable(
        edit.model.fresh_name("plain"), result.dtype, result.shape
    )
    frequency, reach = (edit.op("Gather", setting, index) for index in (0, 1))
    places = edit.cast(
        edit.op("Range", 1, edit.op("Add", edit.op("Size", plain), 1), 1), np.float32
    )
    wave = edit.op("Sin", edit.op("Mul", places, frequency))
    wave = edit.op("Reshape", wave, edit.op("Shape", plain))
    typical = edit.op("Sqrt", edit.op("ReduceMean", edit.op("Mul", plain, plain), keepdims=0))
    size = edit.op("Mul", edit.op("Max", edit.op("Abs", plain), typical), reach)
    noise = edit.op("Mul", wave, size)
    edit.nodes.append(edit.model.new_node("Add", [plain, noise], [result], {}, like=layer))
