"""Applies `dynamic_shapes`, `profiles` and `make_inputs`, which speak of the model's arguments."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from bridge.errors import ProfileError
from bridge.export.dynamic import Axes
from bridge.export.profiles import read_profiles
from bridge.shapes import Profile, Sizes
from bridge.torch_backend.settings import Settings
from bridge.torch_backend.sizes import evaluate
from bridge.torch_backend.values import Info, TensorInfo

# How dynamo names a local variable, or an item of one: L['state'][0].
_LOCAL = re.compile(r"L(?:\[(?:'\w+'|\d+)\])+")

Path = tuple[Any, ...]


class Arguments:
    """Which inputs of the graph that dynamo is compiling are its function's own arguments."""

    def __init__(self, placeholders: list[torch.fx.Node]) -> None:
        code = InstructionTranslator.current_tx().f_code
        self._names = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
        self.paths: dict[torch.fx.Node, Path] = {}
        # After a graph break, a variable may no longer hold what was passed.
        for node in () if code.co_name.startswith("torch_dynamo_resume") else placeholders:
            source = node.meta["grapharg"].source
            if source is not None and _LOCAL.fullmatch(source.name):
                path = tuple(map(ast.literal_eval, re.findall(r"\[(.+?)\]", source.name)))
                # *args and **kwargs are flat in what the user writes.
                self.paths[node] = path if path[0] in self._names or not path[1:] else path[1:]

    def pick(self, node: torch.fx.Node, call: Any) -> Any:
        """The part for `node` of something that is nested like the arguments, or None."""
        if node not in self.paths:
            return None
        first, *rest = self.paths[node]
        if first in self._names and not isinstance(call, Mapping):
            first = self._names.index(first)
        try:
            for key in (first, *rest):
                call = call[key]
        except (LookupError, TypeError):
            return None
        return call


class Declared:
    """The user's names for dynamo's sizes, and the ranges given to them."""

    def __init__(
        self, settings: Settings, arguments: Arguments, infos: Mapping[torch.fx.Node, Info]
    ) -> None:
        self._settings = settings
        self._arguments = arguments
        tensors = {n: i for n in arguments.paths if isinstance(i := infos[n], TensorInfo)}
        axes = Axes({node.name: [0] * len(info.shape) for node, info in tensors.items()})
        # The user's name -> dynamo's symbol, or the number that dynamo takes it to be.
        self._meanings: dict[str, sympy.Expr] = {}
        for node, info in tensors.items():
            spec = arguments.pick(node, settings.dynamic_shapes) or {}
            for axis, size in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
                axes.declare(node.name, axis, size)
            for dim, size in zip(axes.dims[node.name], info.shape, strict=True):
                if str(dim).isidentifier():
                    self._meanings.setdefault(str(dim), size)
        if settings.profiles and settings.dynamic_shapes is None:
            raise ProfileError(
                "profiles names sizes, but there is no dynamic_shapes to say which axes they are.",
                "Add dynamic_shapes to the options, or bound the axes with "
                "torch._dynamo.mark_dynamic(x, axis, min=..., max=...).",
            )
        self._axes = axes

    def profiles(self, guessed: Profile) -> list[dict[str, tuple[int, int, int]]]:
        """The user's profiles in dynamo's names; `guessed` serves for sizes that they leave out."""
        given = self._settings.profiles or {}
        found = []
        for entry in [given] if isinstance(given, Mapping) else given:
            ranges = dict(guessed.ranges)
            for name, size in self._meanings.items():
                if str(size) in ranges and (name in entry or self._is_bounded(name)):
                    axes = Axes({name: [name]}, self._axes.bounds)
                    own = {name: entry[name]} if name in entry else {}
                    (profile,) = read_profiles(own, axes, {name: ranges[str(size)][1]})
                    ranges[str(size)] = profile.ranges[name]
            found.append(ranges)
        return found

    def made_inputs(self, sizes: Sizes) -> dict[torch.fx.Node, torch.Tensor]:
        """What `make_inputs` gives for the graph's inputs."""
        if self._settings.make_inputs is None or not self._meanings:
            return {}
        made = self._settings.make_inputs(
            **{name: evaluate(size, sizes) for name, size in self._meanings.items()}
        )
        made = (made,) if isinstance(made, torch.Tensor) else made
        picked = {node: self._arguments.pick(node, made) for node in self._arguments.paths}
        return {node: value for node, value in picked.items() if isinstance(value, torch.Tensor)}

    def _is_bounded(self, name: str) -> bool:
        return self._axes.bounds.get(name, (None, None))[1] is not None
