"""Checks a model with state over calls in a row, against the model keeping that state itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from bridge import shapes
from bridge.errors import RunError
from bridge.export import Exported
from bridge.runtime.stream import Stream
from bridge.shapes import Sizes
from bridge.verify.cases import Case, Run, set_typical_magnitudes

CALLS = 8

Answered = tuple[Case, list[np.ndarray]]


def calls_in_a_row(
    exported: Exported,
    run: Run,
    points: Sequence[Sizes],
    inputs_at: Callable[[Sizes], list[np.ndarray]],
) -> list[Answered]:
    """At each of `points` in turn, but for the sizes that the state ties. With what `run` gave."""
    assert exported.stream is not None
    signature, count = exported.signature, len(exported.signature.own_inputs)
    tied = shapes.names_in(dim for spec in signature.inputs[count:] for dim in spec.shape)
    found: list[Answered] = []

    def recording(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = run(inputs)
        found.append((Case(signature.sizes([a.shape for a in inputs]), list(inputs)), outputs))
        return outputs

    stream = Stream(signature, exported.profiles, exported.initial_state)
    stream.generator = np.random.default_rng(0)
    for number, sizes in enumerate(itertools.islice(itertools.cycle(points), CALLS)):
        own = inputs_at(sizes | {name: points[0][name] for name in tied})[:count]
        # Equal calls would hide state that is a call late.
        own = [a if a.dtype.kind in "biu" or not a.ndim else np.roll(a, number, -1) for a in own]
        try:
            stream.call(recording, own)
        except RunError:  # The state has outgrown its room, or the model rejects these values.
            break
    expected = exported.stream([case.inputs for case, _ in found])
    for (case, outputs), own in zip(found, expected, strict=False):
        names = (spec.name for spec in signature.outputs)
        case.expected = dict(zip(names, [*own, *outputs[len(own) :]], strict=True))
    set_typical_magnitudes([case for case, _ in found])
    return found[: len(expected)]
