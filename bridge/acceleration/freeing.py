"""Moves the weights that only engines need off their device, and brings them back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from bridge.acceleration import patches
from bridge.acceleration.swap import FREED, Swap
from bridge.errors import RunError

# Each would use the placeholders.
_REFUSED = ("forward", "_save_to_state_dict", "_load_from_state_dict")


class Freed:
    """A freed parameter keeps its shape, type and device, which applications read, on one NaN."""

    def __init__(
        self,
        swaps: Sequence[Swap],
        modules: Mapping[str, torch.nn.Module],
        running: Collection[torch.nn.Module],
    ) -> None:
        """`running` holds the modules that have calls in PyTorch."""
        self._swaps = [swap for swap in swaps if swap.module not in running]
        inside = {part for swap in self._swaps for part in swap.module.modules()} - set(running)
        outside = (module for module in modules.values() if module not in inside)
        needed = {id(weight) for module in outside for weight in module.parameters(recurse=False)}
        self._weights: dict[torch.nn.Parameter, None] = {}
        self._emptied = []
        for path, module in modules.items():
            own = module.parameters(recurse=False) if module in inside else ()
            if freed := [w for w in own if id(w) not in needed and w.is_floating_point()]:
                self._weights |= dict.fromkeys(freed)
                self._emptied.append((path, module))
        self._copies: list[tuple[torch.nn.Parameter, torch.Tensor]] = []
        self._refusals: list[patches.Patch] = []

    def free(self) -> None:
        for path, module in self._emptied:
            names = [name for name in _REFUSED if not isinstance(vars(module).get(name), Swap)]
            self._refusals += [_Refusal(path, module, name) for name in names]
        patches.install(self._refusals)
        for weight in self._weights:
            self._copies.append((weight, weight.detach().cpu()))
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        for swap in self._swaps:
            swap.is_freed = True
            swap.guard.accept()
        torch.cuda.empty_cache()

    def bring_back(self) -> None:
        patches.remove(self._refusals)
        for weight, copy in self._copies:
            with torch.inference_mode(weight.is_inference()):
                weight.data = copy.to(weight.device, weight.dtype)
        for swap in self._swaps:
            if swap.is_freed:
                swap.is_freed = False
                swap.guard.accept()
        self._copies, self._refusals = [], []


class _Refusal(patches.Patch):
    def __init__(self, path: str, module: torch.nn.Module, name: str) -> None:
        super().__init__(module, name)
        self._path = path or type(module).__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_installed:
            raise RunError(f"The weights of {self._path} were freed.", FREED)
        return self.original(*args, **kwargs)
