"""A pass that only gains speed is left out if it crashes or makes the graph differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from bridge.errors import FixError, VerificationError
from bridge.options import Options
from graph_fixes.passes.speed import DISPENSABLE, left_out_note

_T = TypeVar("_T")


def without_failing_passes(work: Callable[[Options, list[str]], _T], options: Options) -> _T:
    """`work` starts from an untouched graph, and gets a note for each pass that is left out."""
    notes: list[str] = []
    while True:
        try:
            return work(options, list(notes))
        except (FixError, VerificationError) as error:
            name = error.stage.removeprefix("pass ")
            if name not in DISPENSABLE or name in options.skip_passes:
                raise
            notes.append(left_out_note(name, error.cause))
            options = replace(options, skip_passes=[*options.skip_passes, name])
