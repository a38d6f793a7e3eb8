"""One method of one module: the place where an engine can stand."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from bridge.acceleration.reach import joined
from bridge.acceleration.reads import Mentions


@dataclass(eq=False)
class Site:
    module_path: str
    module: torch.nn.Module
    method: str

    @property
    def path(self) -> str:
        is_plain = self.method in ("forward", "generate")
        return self.module_path if is_plain else joined(self.module_path, self.method)

    @property
    def title(self) -> str:
        name = self.module_path or type(self.module).__name__
        return name if self.method == "forward" else f"{name}.{self.method}"

    @functools.cached_property
    def model(self) -> torch.nn.Module:
        """A module whose forward is this method. The hooks around the method stay outside it."""

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(self.module, self.method)(*args, **kwargs)

        own = inspect.signature(getattr(self.module, self.method))
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
        # Reports name a model after its class.
        model = type(type(self.module).__name__, (torch.nn.Module,), {"forward": forward})()
        model.module, model.method, model.training = self.module, self.method, False
        # Never called: it leads whatever examines the model's code to this method.
        model.code = getattr(type(self.module), self.method)
        return model

    @functools.cached_property
    def mentions(self) -> Mentions:
        return Mentions(self.model)

    @property
    def is_one_layer(self) -> bool:
        """One of torch's own, such as a Linear."""
        return type(self.module).__module__.startswith("torch.") and not self.has_parts

    @property
    def has_parts(self) -> bool:
        return self.method != "forward" or bool(self.module._modules)

    @property
    def generates(self) -> bool:
        """Whether it is transformers' `generate`."""
        return self.method == "generate" and hasattr(self.module, "generation_config")
