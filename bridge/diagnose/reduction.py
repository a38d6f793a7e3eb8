"""Shrinks a failing build or a mismatch to the few nodes that still show it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bridge.diagnose import pieces, reproducer
from bridge.diagnose.calls import choose_calls
from bridge.diagnose.comparison import default_tolerance
from bridge.diagnose.contenders import open_contenders, with_counterpart
from bridge.diagnose.graph import TENSORRT, Graph
from bridge.diagnose.locate import first_exposed, lone_culprit
from bridge.diagnose.pair import Pair, first_failing
from bridge.diagnose.tensor_files import Feed, PathLike
from bridge.errors import BridgeError, BuildError, Place, RunError, UsageError
from bridge.options import Options, Tolerance
from bridge.runtime import cuda
from graph_fixes import Origin

MISMATCH = "mismatch"
# Above this many tensors, trying to drop each one takes more builds than it is worth.
_MOST_TRIED_SINGLY = 24
# Names, numbers and lists of fused layers, which differ between a graph and its pieces.
_PARTICULARS = re.compile(r"\{.*\}|\[.*\]|\S*[\d_/]\S*")


@dataclass(frozen=True)
class Reduction:
    # "build", "run" or "mismatch"; and what the reduced graph shows, in words.
    kind: str
    failure: str
    nodes_before: int
    # Operator, name and origin of each node that is left.
    nodes: list[tuple[str, str, Origin | None]]
    files: reproducer.Files
    # Whether the script was seen to show the failure, in a process of its own.
    script_confirmed: bool

    def __str__(self) -> str:
        places = [Place(origin, f"{op} node {name}") for op, name, origin in self.nodes]
        heading = f"Reduced {self.nodes_before} nodes to {len(self.nodes)}. {self.failure}"
        seen = "shows the failure" if self.script_confirmed else "did NOT show the failure here"
        written = ", ".join(str(path) for path in self.files.written())
        return str(BridgeError(heading, f"Wrote {written}.\nThe script {seen}.", places))

    def to_json(self) -> dict[str, Any]:
        nodes = [{"op": op, "name": name, "origin": o and asdict(o)} for op, name, o in self.nodes]
        files = {key: str(path) for key, path in asdict(self.files).items() if path.exists()}
        return {**asdict(self), "nodes": nodes, "nodes_after": len(nodes), "files": files}


def reduce(
    *models: Any,
    output: PathLike,
    inputs: Any = None,
    sizes: Mapping[str, Any] | None = None,
    tolerance: Tolerance | None = None,
    options: Options | None = None,
) -> Reduction:
    """Write a small ONNX file, its inputs and a script, which show the failure by themselves.

    One model stands for its graph on TensorRT against onnxruntime. Of two, the first is the
    reference. `output` is a folder, or the name of the .onnx file. The rest is as for `compare`.
    """
    options = options or Options()
    contenders = open_contenders(models, options)
    if len(contenders) not in (1, 2):
        raise UsageError("reduce takes one model, or a reference and a model.")
    reference, other = contenders = with_counterpart(contenders, options)
    files = reproducer.files_for(output, [inputs, *reference.files(), *other.files()])
    tolerance = tolerance or options.tolerance or default_tolerance(reference, other)
    for feed in choose_calls(contenders, inputs, sizes, []):
        search = _Search(Pair(reference.graph(feed), other.graph(feed), tolerance))
        if search.failure:
            return search.reduce(files)
    outcome = "builds. Without a GPU it cannot be run" if _only_builds(search.pair.other) else ""
    outcome = outcome or f"matches {reference.name}"
    raise BridgeError(f"There is nothing to reduce: the graph of {other.name} {outcome}.")


@dataclass(frozen=True)
class _Failure:
    kind: str
    text: str
    # What an error says, without its particulars. A piece must fail for one of the same reasons.
    reasons: frozenset[str] = frozenset([MISMATCH])
    origins: tuple[Origin | None, ...] = ()


class _Search:
    """A piece is named by its outputs, and by the tensors whose values it is given."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.failure = self._trial(pair.outputs, {})

    def reduce(self, files: reproducer.Files) -> Reduction:
        before = len(self.pair.other.model.graph.nodes)
        self._pin_sizes()
        outputs = self._fewest_outputs()
        given = self.pair.given(outputs, self._most_stops(outputs))
        reference, other = (g.piece(outputs, given) for g in (self.pair.reference, self.pair.other))
        assert self.failure is not None
        kind, model = self.failure.kind, other.model
        confirmed = reproducer.write(
            files, reference if kind == MISMATCH else None, other, self.pair.tolerance
        )
        nodes = [(n.op, n.name, model.origins.get(n.name)) for n in model.graph.nodes]
        return Reduction(kind, self.failure.text, before, nodes, files, confirmed)

    def _pin_sizes(self) -> None:
        """Fixed shapes make for a smaller piece, unless the failure needs dynamic ones."""
        dynamic = self.pair
        if dynamic.other.ranges:
            self.pair = Pair(dynamic.reference.pinned(), dynamic.other.pinned(), dynamic.tolerance)
            if not self._fails(self.pair.outputs):
                self.pair = dynamic

    def _fewest_outputs(self) -> list[str]:
        pair, total = self.pair, len(self.pair.exposable)
        suspect = self._suspect()
        if suspect is not None and self._fails([suspect]):
            return [suspect]
        fails = functools.cache(lambda count: self._fails(pair.frontier(count)))
        count = first_failing(fails, total)
        outputs = pair.frontier(count) if fails(count) else pair.outputs
        if len(outputs) > 1 and self._fails(outputs[-1:]):
            return outputs[-1:]
        for name in outputs[:_MOST_TRIED_SINGLY]:
            if len(outputs) > 1 and self._fails(fewer := [n for n in outputs if n != name]):
                outputs = fewer
        return outputs

    def _suspect(self) -> str | None:
        assert self.failure is not None
        if self.failure.kind == MISMATCH:
            if (first := first_exposed(self.pair)) is None:
                return None
            culprit = None
            if self.pair.differs_alone(first.name) is False:
                culprit = lone_culprit(self.pair, but=first.name)
            return first.name if culprit is None else culprit.name
        # One line of source may have made several nodes, and the last of them needs the others.
        known, blamed = self.pair.other.model.origins, self.failure.origins[0]
        makers = {name: tensor.inputs[0].name for name, tensor in self.pair.tensors.items()}
        named = [
            n for n in self.pair.shared if known.get(makers[n], Origin(node=makers[n])) == blamed
        ]
        return named[-1] if named else None

    def _most_stops(self, outputs: Sequence[str]) -> list[str]:
        """Cut as near to the outputs as the failure allows; then at each tensor that is left."""
        pair = self.pair
        _, used = pieces.needs(pair.other.model, outputs)
        # A shape that is frozen would not fit the other sizes of a dynamic input.
        usable = pieces.data_tensors(pair.other.model) if pair.other.ranges else used
        names = [n for n in pair.shared if n in used and n in usable and n not in outputs]
        # A count keeps one tensor less than itself, and the last count cuts nothing.
        kept = first_failing(
            functools.cache(lambda count: self._fails(outputs, names[: len(names) + 1 - count])),
            len(names) + 1,
            guess=1,
        )
        stops = names[: len(names) + 1 - kept]
        left = names[len(stops) :]
        for name in reversed(left[1:][-_MOST_TRIED_SINGLY:]):
            is_needed = name in pieces.needs(pair.other.model, outputs, set(stops))[1]
            if is_needed and self._fails(outputs, [*stops, name]):
                stops.append(name)
        return stops

    def _fails(self, outputs: Sequence[str], stops: Sequence[str] = ()) -> bool:
        """Whether a piece fails as the whole does. If so, its failure is the one to tell of."""
        assert self.failure is not None
        # The reference itself may be unable to run this piece, or to compute its inputs.
        with contextlib.suppress(BuildError, RunError):
            found = self._trial(outputs, self.pair.given(outputs, stops))
            if found and found.kind == self.failure.kind and found.reasons & self.failure.reasons:
                self.failure = found
                return True
        return False

    def _trial(self, outputs: Sequence[str], given: Feed) -> _Failure | None:
        piece = self.pair.other.piece(outputs, given)
        try:
            if _only_builds(piece):
                piece.build()
                return None
            actual = piece.run()
        except (BuildError, RunError) as error:
            whys = [place.why for place in error.places] or [error.cause]
            return _Failure(
                "build" if isinstance(error, BuildError) else "run",
                " ".join(dict.fromkeys([error.cause, whys[0]])),
                frozenset(" ".join(_PARTICULARS.sub("", why).split()[:12]) for why in whys),
                (*(place.origin for place in error.places), None),
            )
        wrong = [d for d in self.pair.measured(outputs, given, actual) if d.problem]
        return _Failure(MISMATCH, f"{wrong[0].name} {wrong[0].problem}.") if wrong else None


def _only_builds(graph: Graph) -> bool:
    return graph.runtime == TENSORRT and not cuda.device_count()
