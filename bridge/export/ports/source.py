"""A model's call as it is traced, and how it gains a seed or state."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes
from bridge.runtime.stream import new_seed
from bridge.shapes import Dim, Profile, Range


@dataclass(frozen=True)
class Source:
    module: torch.nn.Module
    call: ExampleCall
    axes: Axes
    profiles: list[Profile]
    # By input name, for state that the first call takes as it is.
    initial: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The sizes that only state has.
    state_sizes: tuple[str, ...] = ()

    def free_name(self, wanted: str) -> str:
        """For an input or a size."""
        name = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_")
        while name in self.call.tensors or name in self.profiles[0].ranges:
            name += "_"
        return name

    def with_input(
        self, name: str, example: torch.Tensor, dims: Sequence[Dim], ranges: Mapping[str, Range]
    ) -> Source:
        call = copy.copy(self.call)
        call.tensors = {**call.tensors, name: example}
        call.ports = replace(call.ports, names=(*call.ports.names, name))
        axes = Axes({**self.axes.dims, name: list(dims)}, self.axes.bounds)
        return replace(self, call=call, axes=axes).with_ranges(ranges)

    def with_ranges(self, ranges: Mapping[str, Range]) -> Source:
        return replace(self, profiles=[Profile({**p.ranges, **ranges}) for p in self.profiles])

    def with_ports(self, **changes: object) -> Source:
        call = copy.copy(self.call)
        call.ports = replace(call.ports, **changes)  # type: ignore[arg-type]
        return replace(self, call=call)

    def beside_inputs(self, tensor: torch.Tensor) -> torch.Tensor:
        tensors = self.call.tensors.values()
        return tensor.to(next((own.device for own in tensors if own.is_cuda), "cpu"))

    def seeded(self) -> Source:
        name, seed = self.free_name("seed"), torch.from_numpy(new_seed(np.random.default_rng(0)))
        return self.with_input(name, self.beside_inputs(seed), seed.shape, {}).with_ports(seed=name)
