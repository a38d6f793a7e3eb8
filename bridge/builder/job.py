"""Starts the builder's process, and turns what it reports into a plan or a BuildError."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import graph_fixes
from bridge import trt
from bridge.builder import process
from bridge.builder.buckets.weights import WeightInputs, weights_as_inputs
from bridge.builder.engine_graph import EngineGraph
from bridge.builder.parser_copy import write_parser_copy
from bridge.errors import BuildError, Place, summary
from bridge.options import Options
from bridge.runtime import PlanFile
from bridge.signature import Signature
from graph_fixes import Origin, Target
from graph_fixes.quirks import Fault

# The parser wraps its reason in the node's index, name and operator, and its own source position.
_PARSER_PREAMBLE = re.compile(r"^.*?\(\w+\): \w+: ")
_WHOLE_LOG = "Options(verbose=True) shows TensorRT's whole log."


def settings(options: Options, target: Target) -> dict[str, Any]:
    """The part of a child's request that is the same for every plan."""
    return {
        "library": trt.choose(options.library),
        "target_gpu": options.target_gpu,
        "plugins": [os.path.abspath(os.path.expanduser(path)) for path in options.plugins],
        "tf32": target.quirks.has(Fault.ALWAYS_TF32),
        "device": options.device or 0,
        "verbose": options.verbose,
    }


class BuildJob:
    """Runs from construction until `result()`, so that the caller can verify meanwhile.

    A crash or hang inside TensorRT ends the child alone. Leaving the `with` block stops it.
    """

    def __init__(
        self,
        graph: EngineGraph,
        stored: Path,
        plan: Path,
        signature: Signature,
        indices: Sequence[int],
        options: Options,
        *,
        shares_weights: bool = False,
    ) -> None:
        """`stored` is the file that `graph` came from; `indices` number its profiles."""
        library = trt.library(trt.choose(options.library))
        model = graph_fixes.clone(graph.model) if shares_weights else graph.model
        weights = weights_as_inputs(model, stored) if shares_weights else WeightInputs()
        self._entry = PlanFile(
            plan.name, library.name, library.version, tuple(indices), weights.stored
        )
        # Beside the graph, because the parser looks for the weights there.
        self._parser_copy = stored.with_name(f"{plan.stem}.parser.onnx")
        self._outcome, self._log = plan.with_suffix(".outcome"), plan.with_suffix(".log")
        self._timeout = options.build_timeout
        self._process: subprocess.Popen[bytes] | None = None
        request = {
            **settings(options, graph.target),
            "graph": str(self._parser_copy.absolute()),
            "plan": str(plan.absolute()),
            "outcome": str(self._outcome.absolute()),
            "profiles": [signature.input_ranges(profile) for profile in graph.profiles],
            "channels_last": weights.channels_last,
        }
        try:
            self._origins = write_parser_copy(model, self._parser_copy, stored)
            self._process = process.start("bridge.builder.child", request, self._log)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise BuildError(f"TensorRT's builder could not start. {summary(error)}") from error
            raise
        self._deadline = time.monotonic() + self._timeout

    def result(self) -> PlanFile:
        assert self._process is not None
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            raise BuildError(
                f"TensorRT's builder did not finish within {self._timeout:g} seconds.",
                "If it was slow and not stuck, allow more with Options(build_timeout=...). "
                + _WHOLE_LOG,
            ) from None
        # Where the user's program ignores SIGCHLD, every status reads as 0.
        if status or not self._outcome.exists():
            raise self._crash(status)
        outcome = json.loads(self._outcome.read_text())
        if outcome["problems"]:
            raise self._error(outcome["stage"], outcome["problems"])
        return self._entry

    def __enter__(self) -> BuildJob:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            process.stop(self._process)
        new_weights = self._parser_copy.with_name(f"{self._parser_copy.name}.data")
        for path in (self._parser_copy, new_weights, self._outcome, self._log):
            path.unlink(missing_ok=True)

    def _crash(self, status: int) -> BuildError:
        how = (
            f"{signal.strsignal(-status)} (signal {-status})" if status < 0 else f"status {status}"
        )
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        killed = "The system kills a process in this way when memory runs out. "
        return BuildError(
            "\n".join([f"TensorRT's builder crashed: {how}.", *last_lines]),
            (killed if status == -signal.SIGKILL else "") + _WHOLE_LOG,
        )

    def _error(self, stage: str, problems: Sequence[Mapping[str, Any]]) -> BuildError:
        if stage == "disk":
            return BuildError(
                f"The plan could not be written to {self._outcome.parent}. {problems[0]['text']}",
                "Free some space, or point ONNX_BRIDGE_CACHE to a larger disk.",
            )
        places = []
        for problem in problems:
            why = " ".join(_PARSER_PREAMBLE.sub("", problem["text"]).split())[:400]
            origins = (
                [self._origins[problem["node"]]]
                if problem["node"] in self._origins
                else self._named_in(problem["text"])
            )
            places += [Place(origin, why) for origin in origins] or [Place(None, why)]
        return BuildError(
            f"TensorRT's {stage} refused the graph.",
            f"Replace what is named above with other operators. {_WHOLE_LOG}",
            places,
        )

    def _named_in(self, text: str) -> list[Origin]:
        """The builder has no field for the node at fault, but its text names layers and tensors."""
        words = re.findall(r"[\w./:]*\w", text)
        return list(
            dict.fromkeys(
                self._origins[word]
                for word in words
                if word in self._origins and not word.isalpha()
            )
        )[:2]
