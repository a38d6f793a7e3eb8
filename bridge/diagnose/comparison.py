"""Runs two or more models on the same inputs, and says how far their outputs lie apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bridge.diagnose import tensor_files
from bridge.diagnose.calls import choose_calls
from bridge.diagnose.contenders import (
    Contender,
    Saved,
    open_contenders,
    with_counterpart,
)
from bridge.diagnose.differences import TensorDifference, ToleranceCompareFunc
from bridge.diagnose.graph import TENSORRT
from bridge.diagnose.locate import Location, locate, locate_against
from bridge.diagnose.pair import Pair
from bridge.diagnose.tensor_files import Feed, PathLike
from bridge.errors import UsageError
from bridge.options import Options, Tolerance
from bridge.report import table
from bridge.verify import metrics


@dataclass(frozen=True)
class Match:
    """One model against the reference, on one call."""

    reference: str
    other: str
    call: int
    tolerance: Tolerance
    outputs: list[TensorDifference]

    def __bool__(self) -> bool:
        return all(self.outputs)


@dataclass
class Comparison:
    """True if everything matches."""

    # The first is the reference.
    models: list[str]
    inputs: list[Feed] = field(repr=False)
    # By model: its outputs for each call.
    outputs: dict[str, list[Feed]] = field(repr=False)
    matches: list[Match] = field(default_factory=list)
    # With `per_layer`: where the first model that differs parts from the reference.
    location: Location | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return all(self.matches) and self.location is None

    @property
    def first_difference(self) -> str | None:
        """The name of the first tensor that differs; without `per_layer`, of the first output."""
        if self.location:
            return self.location.difference.name
        return next((o.name for match in self.matches for o in match.outputs if o.problem), None)

    def to_json(self) -> dict[str, Any]:
        return {
            "matches": bool(self),
            "first_difference": self.first_difference,
            "location": self.location and self.location.to_json(),
            "models": self.models,
            "inputs": [{name: a.shape for name, a in feed.items()} for feed in self.inputs],
            "comparisons": [
                {**asdict(match), "outputs": [output.to_json() for output in match.outputs]}
                for match in self.matches
            ],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = []
        for other in self.models[1:]:
            own = [match for match in self.matches if match.other == other]
            limits = f"rtol {own[0].tolerance.rtol:g}, atol {own[0].tolerance.atol:g}"
            verdict = "matches" if all(own) else "DIFFERS from"
            rows = [_row(output) for match in own for output in match.outputs]
            problems = (f"{o.name} {o.problem}." for m in own for o in m.outputs if o.problem)
            lines += [f"{other} {verdict} {self.models[0]} ({limits}).", ""]
            lines += [*table([_HEADINGS, *rows]), *problems, ""]
        lines += [str(self.location)] if self.location else []
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)]).strip()


def compare(
    *models: Any,
    inputs: Any = None,
    sizes: Mapping[str, Any] | None = None,
    per_layer: bool = False,
    tolerance: Tolerance | None = None,
    save_inputs: PathLike | None = None,
    save_outputs: PathLike | None = None,
    options: Options | None = None,
) -> Comparison:
    """Compare each model with the first. The result is true if they all match.

    Args:
        models: PyTorch models, engines, Polygraphy runners, and paths: of an ONNX file (run on
            onnxruntime, or on TensorRT as "model.onnx@tensorrt"), a bundle (on TensorRT, or as
            "bundle@onnxruntime"), a .pt2 file, or saved outputs. A lone bundle or ONNX file is
            compared between the two runtimes.
        inputs: A tuple of tensors, a dict by name, a list of either, or the path of an .npz file
            or of Polygraphy's inputs. By default a model's own examples, and else random ones.
        sizes: Size name to an integer, or to the `(min, opt, max)` that TensorRT builds for.
        per_layer: Also find the first tensor, in graph order, that differs.
        tolerance: By default that of the coarsest precision and runtime.
        save_inputs: Where to write the inputs: an .npz file, or else Polygraphy's JSON.
        save_outputs: Likewise. With this, a lone model is only run.
        options: How TensorRT builds, and on which GPU it runs.
    """
    options = options or Options()
    if not models:
        raise UsageError("There is nothing to compare.")
    contenders = open_contenders(models, options)
    if not save_outputs:
        contenders = with_counterpart(contenders, options)
    read = [inputs, *(path for contender in contenders for path in contender.files())]
    tensor_files.require_distinct([save_inputs, save_outputs], read)
    notes: list[str] = []
    calls = choose_calls(contenders, inputs, sizes, notes)
    if save_inputs:
        tensor_files.write_inputs(save_inputs, calls)
    outputs = {contender.name: contender.run(calls) for contender in contenders}
    if save_outputs:
        tensor_files.write_outputs(save_outputs, outputs)
    result = Comparison(list(outputs), calls, outputs, notes=notes)
    if len(contenders) == 1:
        notes.append(f"{contenders[0].name} was run, and compared with nothing.")
    reference = contenders[0]
    for other in contenders[1:]:
        limit = tolerance or options.tolerance or default_tolerance(reference, other)
        matches = _matches(reference, other, outputs, limit)
        result.matches += matches
        if per_layer and result.location is None:
            result.location = _locate(reference, other, calls, matches, notes)
    return result


def default_tolerance(*contenders: Contender) -> Tolerance:
    coarsest = max(
        (contender.precision for contender in contenders), key=list(metrics.TOLERANCES).index
    )
    runtimes = {contender.runtime for contender in contenders}
    if coarsest == "fp32" and runtimes.isdisjoint((TENSORRT, None)):
        return metrics.GRAPH_TOLERANCE
    own = (contender.tolerance for contender in contenders if contender.precision == coarsest)
    return next(filter(None, own), metrics.TOLERANCES[coarsest])


def _matches(
    reference: Contender, other: Contender, outputs: Mapping[str, list[Feed]], tolerance: Tolerance
) -> list[Match]:
    right, found = outputs[reference.name], outputs[other.name]
    if len(right) != len(found):
        raise UsageError(f"{reference.name} holds {len(right)} calls, {other.name} {len(found)}.")
    matches = []
    for call, (expected, actual) in enumerate(zip(right, found, strict=True)):
        differences = list(ToleranceCompareFunc(tolerance)(expected, actual).values())
        # A saved file may hold inner tensors as well, or only some of the outputs.
        may_vary = isinstance(reference, Saved) or isinstance(other, Saved)
        if not differences or (len(differences) < len(expected) and not may_vary):
            differences += [
                TensorDifference(name, f"is not an output of {other.name}", (array.shape,))
                for name, array in expected.items()
                if name not in actual
            ]
        matches.append(Match(reference.name, other.name, call, tolerance, differences))
    return matches


def _locate(
    reference: Contender,
    other: Contender,
    calls: Sequence[Feed],
    matches: Sequence[Match],
    notes: list[str],
) -> Location | None:
    match = next((match for match in matches if not match), matches[-1])
    feed = calls[match.call] if calls else {}
    for saved, live in ((reference, other), (other, reference)):
        if isinstance(saved, Saved):
            return locate_against(saved.outputs[match.call], live.graph(feed), match.tolerance)
    pair = Pair(reference.graph(feed), other.graph(feed), match.tolerance)
    if len(pair.shared) < len(pair.tensors):
        notes.append(f"{len(pair.shared)} of {len(pair.tensors)} tensors have a counterpart.")
    location = locate(pair, outputs_differ=not match)
    if location is None and not match:
        notes.append(
            "The graphs agree layer by layer, so the fault lies outside them: "
            "in the export from PyTorch, or in a plan that a new build does not reproduce."
        )
    return location


_HEADINGS = ("output", "shape", "max abs", "max rel", "cosine", "NaN", "inf", "result")


def _row(output: TensorDifference) -> Sequence[str]:
    errors = (output.max_abs_error, output.max_rel_error)
    return (
        output.name,
        str(list(output.shapes[-1])),
        *("-" if error is None else f"{error:.2e}" for error in errors),
        "-" if output.cosine_similarity is None else f"{output.cosine_similarity:.6f}",
        *("/".join(map(str, counts)) for counts in (output.nan, output.inf)),
        "differs" if output.problem else "ok",
    )
