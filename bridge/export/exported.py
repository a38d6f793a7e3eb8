"""What goes into the export stage, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bridge.shapes import Profile, Sizes
from bridge.signature import Signature
from graph_fixes import Model, Origin


@dataclass(frozen=True)
class Request:
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    profiles: Any = None
    opset: int = 23


class Reference(Protocol):
    def __call__(
        self, inputs: Sequence[np.ndarray], *, may_be_invalid: bool = False
    ) -> list[np.ndarray]:
        """The right outputs, flat and in the user's types. Raises what the model itself raises."""


@dataclass(frozen=True)
class Assumption:
    """Something about the sizes that was true while the model was traced, such as `seq > 8`."""

    text: str
    origin: Origin | None
    holds: Callable[[Sizes], bool]
    # Values of each size at which it might change.
    edges: Mapping[str, Sequence[int]]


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
    assumptions: list[Assumption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
