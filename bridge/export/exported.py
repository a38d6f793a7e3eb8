"""What goes into the export stage, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bridge.options import Options
from bridge.shapes import Profile, Sizes
from bridge.signature import Signature
from graph_fixes import Model, Origin, formulas


@dataclass(frozen=True)
class Request:
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    profiles: Any = None
    opset: int = 23
    options: Options = field(default_factory=Options)


class Reference(Protocol):
    def __call__(
        self, inputs: Sequence[np.ndarray], *, may_be_invalid: bool = False
    ) -> list[np.ndarray]:
        """The right outputs, flat and in the user's types. Raises what the model itself raises."""


@dataclass(frozen=True)
class Side:
    """A part of the range that has a trace of its own."""

    # Where it is taken, as a formula of the sizes such as "seq > 8".
    condition: str
    # The lines that branch.
    origins: tuple[Origin, ...]

    def holds(self, sizes: Sizes) -> bool:
        return bool(formulas.value_of(formulas.parse(self.condition), sizes))

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.origins))
        return f"{self.condition} ({lines})" if lines else self.condition


@dataclass
class Exported:
    name: str
    model: Model
    signature: Signature
    profiles: list[Profile]
    example: list[np.ndarray]
    reference: Reference
    reference_name: str
    # The GPU that the example lives on.
    device: int | None = None
    # Empty where one trace holds over the whole range.
    sides: list[Side] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # By input name. State that the model makes in its first call has none.
    initial_state: dict[str, np.ndarray] = field(default_factory=dict)
    # For a model with state: its own results for calls in a row, as far as it runs.
    stream: Callable[[Sequence[Sequence[np.ndarray]]], list[list[np.ndarray]]] | None = None
    # The names of the modules that transformers would not load in float16.
    wide_modules: frozenset[str] = frozenset()
