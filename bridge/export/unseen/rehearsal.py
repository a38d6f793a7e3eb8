"""Eager calls of the model that are recorded, and that leave no trace in it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bridge import shapes
from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes
from bridge.export.resizing import resize
from bridge.export.scope import borrowed
from bridge.export.snapshot import Snapshot
from bridge.export.unseen.recording import Formula, Recording, combined
from bridge.nesting import Tree
from bridge.runtime import arrays
from bridge.shapes import Sizes

Tensors = Sequence[torch.Tensor]
# From a call's args and kwargs to others.
Edit = Callable[[list[Any], dict[str, Any]], tuple[list[Any], dict[str, Any]]]


@dataclass(frozen=True)
class Result:
    # By their place in the result: tensors and constants.
    values: dict[str, Any]
    # Of the values; and of those together with all that Python read of a tensor on the way.
    outputs: Formula
    formula: Formula


class Session:
    """Calls that follow one another, each finding the model as the last one left it."""

    def __init__(self, model: torch.nn.Module, example: ExampleCall) -> None:
        self.model = model
        self.start = self.snapshot()
        held = (holder.owner for holder in self.start.holders)
        self.recording = Recording(value for value in held if isinstance(value, torch.Tensor))
        self._example = example

    @classmethod
    @contextlib.contextmanager
    def of(cls, model: torch.nn.Module, example: ExampleCall) -> Iterator[Session]:
        with borrowed(model), torch.random.fork_rng(devices=[]):
            session = cls(model, example)
            try:
                yield session
            finally:
                session.recording.undo()
                session.start.restore()

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model, follows_code=True)

    def call(
        self,
        inputs: Tensors,
        around: contextlib.AbstractContextManager[Any] | None = None,
        edit: Edit | None = None,
    ) -> Result:
        tensors = [tensor.detach().clone() for tensor in inputs]
        args, kwargs = self._example.with_tensors(tensors)
        if edit is not None:
            args, kwargs = edit(args, kwargs)
        recording = self.recording
        recording.begin(tensors)
        torch.default_generator.manual_seed(0)
        supply = self._example.ports.supplied(self.model, tensors)
        with recording, supply as new_state, around or contextlib.nullcontext():
            result = self.model(*args, **kwargs)
            state = new_state()
        values = dict(sorted(_places(*self._example.flatten_result(result), ""))) | state
        outputs = combined(list(values), map(recording.formula, values.values()))
        kept = {at: v.clone() if isinstance(v, torch.Tensor) else v for at, v in values.items()}
        return Result(kept, outputs, combined("", [outputs, *recording.decisions]))


def _places(tree: Tree, leaves: Mapping[str, Any], place: str) -> Iterator[tuple[str, Any]]:
    if tree.kind in ("tensor", "constant"):
        yield place, leaves[tree.value] if tree.kind == "tensor" else tree.value
    for key, child in zip(tree.keys, tree.children, strict=True):
        yield from _places(child, leaves, f"{place}[{key!r}]")


class Rehearsal:
    """The model with the example, cut or tiled to `sizes`."""

    def __init__(
        self, model: torch.nn.Module, example: ExampleCall, axes: Axes, sizes: Sizes
    ) -> None:
        self.model, self.example, self.sizes, self._axes = model, example, sizes, axes
        self.inputs = self.inputs_at(sizes)
        pairs = zip(self.inputs, example.tensors.values(), strict=True)
        if any(made.shape != own.shape and not own.is_floating_point() for made, own in pairs):
            self._leave_gpu()

    def inputs_at(self, sizes: Sizes) -> list[torch.Tensor]:
        pairs = zip(self.example.tensors.values(), self._axes.dims.values(), strict=True)
        return [
            _resized(tensor, [shapes.evaluate(dim, sizes) for dim in dims])
            for tensor, dims in pairs
        ]

    def off_gpu(self) -> Rehearsal:
        """For inputs that may be invalid: on the GPU, a bad index ends all use of CUDA."""
        other = copy.copy(self)
        other._leave_gpu()
        return other

    def _leave_gpu(self) -> None:
        if any(tensor.is_cuda for tensor in self.inputs):
            self.inputs = [tensor.cpu() for tensor in self.inputs]
            vars(self).pop("plain", None)
            # A model that cannot be copied then fails on these inputs, and does no harm.
            with contextlib.suppress(Exception):
                self.model = copy.deepcopy(self.model).cpu()

    def session(self) -> contextlib.AbstractContextManager[Session]:
        return Session.of(self.model, self.example)

    def once(
        self,
        inputs: Tensors,
        around: contextlib.AbstractContextManager[Any] | None = None,
        edit: Edit | None = None,
    ) -> Result | None:
        """A first call; None if the model raises."""
        with self.session() as session, contextlib.suppress(Exception):
            return session.call(inputs, around, edit)
        return None

    @functools.cached_property
    def plain(self) -> Result | None:
        return self.once(self.inputs)


def rehearse(
    model: torch.nn.Module, call: ExampleCall, axes: Axes, tries: Sequence[Sizes]
) -> Rehearsal | None:
    """At the first of `tries` at which the model runs. If there is none, the checks will say so.

    They go from small sizes, which save time on a CPU, to those that were traced.
    """
    is_on_gpu = any(tensor.is_cuda for tensor in call.tensors.values())
    rehearsals = (Rehearsal(model, call, axes, sizes) for sizes in tries[-1 if is_on_gpu else 0 :])
    return next((rehearsal for rehearsal in rehearsals if rehearsal.plain), None)


def _resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    if list(tensor.shape) == shape:
        return tensor
    return arrays.to_torch(np.array(resize(arrays.to_numpy(tensor), shape)), tensor.device)
