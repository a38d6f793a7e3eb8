"""One side of a comparison, whatever runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from polygraphy.backend.base import BaseRunner

from bridge.diagnose import feeds
from bridge.diagnose.graph import Graph
from bridge.diagnose.tensor_files import Feed
from bridge.errors import BridgeError, RunError, UsageError, summary
from bridge.options import Tolerance
from bridge.runtime import arrays
from bridge.shapes import Profile
from bridge.signature import Input, Signature


class Contender:
    """One side of a comparison. By itself, any Polygraphy runner."""

    # None where the inputs are whatever it is given.
    inputs: Sequence[Input] | None = None
    # How the inputs are nested, where that is known.
    signature: Signature | None = None
    profiles: Sequence[Profile] = ()
    # None where it is not known, and may be TensorRT.
    runtime: str | None = None
    precision = "fp32"
    tolerance: Tolerance | None = None
    # A bundle among the other sides, which tells a PyTorch model how it is called.
    twin: Contender | None = None

    def __init__(self, name: str, runner: BaseRunner | None = None) -> None:
        self.name = name
        self._runner: Any = runner

    def examples(self) -> list[Feed]:
        """Inputs that are known to be valid."""
        return []

    def files(self) -> list[Path]:
        return []

    def runner(self, calls: Sequence[Feed]) -> BaseRunner:
        return self._runner

    def graph(self, feed: Feed) -> Graph:
        raise UsageError(f"{self.name} has no graph to look into; use an ONNX file or a bundle.")

    def fitted(self, feed: Feed) -> Feed:
        return feed if self.inputs is None else feeds.fitted(feed, self.inputs, self.name)

    def run(self, calls: Sequence[Feed]) -> list[Feed]:
        calls = [self.fitted(feed) for feed in calls]
        try:
            with self.runner(calls) as runner:
                return [_flat(runner.infer(feed, check_inputs=False)) for feed in calls]
        except BridgeError as error:
            error.cause = f"{self.name}: {error.cause}"
            raise
        except Exception as error:
            raise RunError(f"{self.name} could not run. {summary(error)}") from error


def graph_feed(feed: Feed, inputs: Sequence[Input]) -> Feed:
    return {spec.name: arrays.to_graph(feed[spec.name], spec) for spec in inputs}


def _flat(outputs: Mapping[str, Any]) -> Feed:
    """Copies, since a runner may use its buffers again. A sequence gives a tensor an item."""
    flat = {}
    for name, value in outputs.items():
        is_sequence = isinstance(value, list)
        for index, item in enumerate(value if is_sequence else [value]):
            flat[f"{name}[{index}]" if is_sequence else name] = arrays.to_numpy(item).copy()
    return flat
