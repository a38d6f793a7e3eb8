"""Starts the builder's process, and turns what it reports into a plan or a BuildError."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bridge import trt
from bridge.build.parser_copy import write_parser_copy
from bridge.errors import BuildError, Place
from bridge.options import Options
from bridge.runtime import PlanFile
from bridge.shapes import Profile
from bridge.signature import Signature
from graph_fixes import Origin

# The parser wraps its reason in the node's index, name and operator, and its own source position.
_PARSER_PREAMBLE = re.compile(r"^.*?\(\w+\): \w+: ")


class BuildJob:
    """Runs from construction until `result()`, so that the caller can verify meanwhile.

    A crash inside TensorRT ends the child alone. Leaving the `with` block stops it.
    """

    def __init__(
        self,
        graph: Path,
        plan: Path,
        signature: Signature,
        profiles: Mapping[int, Profile],
        options: Options,
    ) -> None:
        """`profiles` are those that the plan is to hold, by their index in the engine."""
        library = trt.library(trt.choose(options.library))
        self._entry = PlanFile(plan.name, library.name, library.version, tuple(profiles))
        # Beside the graph, because the parser looks for the weights there.
        self._parser_copy = graph.with_name(f"{plan.stem}.parser.onnx")
        self._outcome, self._log = plan.with_suffix(".outcome"), plan.with_suffix(".log")
        self._origins = write_parser_copy(graph, self._parser_copy)
        request = {
            "library": library.name,
            "graph": str(self._parser_copy.absolute()),
            "plan": str(plan.absolute()),
            "outcome": str(self._outcome.absolute()),
            "profiles": [_input_ranges(signature, profile) for profile in profiles.values()],
            "target_gpu": options.target_gpu,
            "device": options.device or 0,
            "verbose": options.verbose,
        }
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "bridge.build_child"],
                stdin=subprocess.PIPE,
                stdout=None if options.verbose else log,
                stderr=None if options.verbose else log,
                cwd=graph.parent,
                env={**os.environ, "PYTHONPATH": search_path},
                text=True,
            )
        assert self._process.stdin is not None
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def result(self) -> PlanFile:
        status = self._process.wait()
        if not self._outcome.exists():
            last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
            raise BuildError(
                "\n".join([f"TensorRT's builder crashed with status {status}.", *last_lines]),
                "Options(verbose=True) shows its whole log.",
            )
        outcome = json.loads(self._outcome.read_text())
        if outcome["problems"]:
            raise self._error(outcome["stage"], outcome["problems"])
        return self._entry

    def __enter__(self) -> BuildJob:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()
        for path in (self._parser_copy, self._outcome, self._log):
            path.unlink(missing_ok=True)

    def _error(self, stage: str, problems: Sequence[Mapping[str, Any]]) -> BuildError:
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
            "Rewrite the lines above with other operators. Options(verbose=True) shows TensorRT's whole log.",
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


def _input_ranges(signature: Signature, profile: Profile) -> dict[str, list[list[int]]]:
    """Input name -> its min, opt and max shapes."""
    ranges = {}
    for spec in signature.inputs:
        dims = [*spec.shape, 2] if spec.dtype.startswith("complex") else spec.shape
        spans = [profile.range_of(dim) for dim in dims]
        ranges[spec.name] = [[span[which] for span in spans] for which in range(3)]
    return ranges
