"""Every failure is a BridgeError that gives the cause, the user's line, and what to do next."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graph_fixes.origin import Origin

# So that a message fits on a screen. The error's `places` holds them all.
_MOST_PLACES = 8


@dataclass(frozen=True)
class Place:
    """One spot in the user's model that a failure is traced to."""

    origin: Origin | None
    why: str = ""
    advice: str = ""

    def __str__(self) -> str:
        lines = [str(self.origin or "unknown line")]
        if self.origin and self.origin.text:
            lines.append(f"    {self.origin.text}")
        if self.why:
            lines.append(f"  {self.why}")
        if self.advice:
            lines.append(f"  Instead: {self.advice}")
        return "\n".join(lines)


class BridgeError(Exception):
    def __init__(self, cause: str, advice: str = "", places: Sequence[Place] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.advice = advice
        self.places = [place for place in dict.fromkeys(places) if place.origin or place.why]

    def __str__(self) -> str:
        shown = [textwrap.indent(str(place), "  ") for place in self.places[:_MOST_PLACES]]
        if rest := self.places[_MOST_PLACES:]:
            others = dict.fromkeys(str(place.origin or place.why) for place in rest)
            shown.append(f"  Also: {'; '.join(others)}")
        return "\n".join(filter(None, [self.cause, *shown, self.advice]))


class UsageError(BridgeError, ValueError):
    """An argument makes no sense."""


class ProfileError(UsageError):
    """The dynamic sizes and their ranges are incomplete or contradict each other."""


class ExportError(BridgeError):
    """The model could not be turned into an ONNX graph."""

    # Where just one side of a branch on sizes is refused: ranges that stay off that side.
    other_sizes: Mapping[str, tuple[int, int, int]] | None = None


class FixError(BridgeError):
    """The graph holds something that TensorRT cannot take and no pass mends."""

    # "pass <name>", where a pass itself failed.
    stage = ""


class PrecisionError(BridgeError):
    """The graph could not be converted to the precision that was asked for."""


class BuildError(BridgeError):
    """TensorRT's parser or builder failed."""


class VerificationError(BridgeError):
    """A result differs from the reference.

    `stage` is "export", "pass <name>", "precision" or "engine".
    """

    stage = ""
    # The arrays that it failed on, in the order of the signature's inputs.
    inputs: Sequence[Any] | None = None


class BundleError(BridgeError):
    """A bundle cannot be written or loaded."""


class RunError(BridgeError):
    """An engine could not run."""


class CallError(RunError, ValueError):
    """The arguments of a call do not fit the engine, which stays usable."""


def summary(error: BaseException, width: int = 300) -> str:
    """The first line of a library's error; the rest stays reachable as our error's cause."""
    first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return textwrap.shorten(f"{type(error).__name__}: {first}", width, placeholder=" ...")
