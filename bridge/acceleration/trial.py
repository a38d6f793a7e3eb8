"""Calls of the original module at other sizes, which harm neither it nor the GPU."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from bridge.acceleration.site import Site
from bridge.acceleration.watch import Call
from bridge.export.call import ExampleCall
from bridge.export.resizing import resize
from bridge.export.scope import borrowed
from bridge.runtime import arrays

# A tensor's name, and one of its axes.
Axis = tuple[str, int]

# Writing an element takes about as long as this many multiplications and additions.
_WORK_OF_AN_ELEMENT = 16
_COPIES_OF_AN_OUTPUT = 8
_ALONG_AN_AXIS = ("gather", "index_add", "index_copy", "index_fill", "index_select", "scatter")


@dataclass(frozen=True)
class Outcome:
    # None if the model raised, or was stopped.
    work: float | None
    was_stopped: bool = False
    # A measure of its memory: of the largest tensor inside, or of the outputs and their copies.
    elements: int = 0


class _TooCostly(BaseException):
    """No handler in the model may take it for a failure of its own."""


class Trial:
    def __init__(self, site: Site, example: Call) -> None:
        self.model = site.model
        self.call = ExampleCall(site.model, example.args, example.kwargs)
        self._outcomes: dict[object, Outcome] = {}

    def tensors(self, sizes: Mapping[Axis, int]) -> list[torch.Tensor]:
        """The example's, cut or tiled along these axes."""
        tensors = self.call.tensors
        shorter = {
            tensors[name].shape[axis]: size
            for (name, axis), size in sizes.items()
            if axis and size < tensors[name].shape[axis]
        }
        found = []
        for name, tensor in tensors.items():
            shape = [sizes.get((name, axis), size) for axis, size in enumerate(tensor.shape)]
            values = arrays.to_numpy(tensor)
            # The lengths of padded rows must be cut with the rows.
            if values.ndim == 1 and values.dtype.kind == "i" and values.max(initial=0) in shorter:
                values = values.clip(max=shorter[values.max()])
            found.append(arrays.to_torch(resize(values, shape).copy(), tensor.device))
        return found

    def outputs(
        self, tensors: Sequence[torch.Tensor], meter: Meter, **more: Any
    ) -> list[torch.Tensor] | None:
        """None if the model raises."""
        args, kwargs = self.call.with_tensors(tensors)
        with contextlib.suppress(Exception):
            with borrowed(self.model), meter:
                result = self.model(*args, **kwargs | more)
            return list(self.call.flatten_result(result)[1].values())
        return None

    def at(self, sizes: Mapping[Axis, int], most_work: float = math.inf) -> Outcome:
        key = frozenset(sizes.items()), most_work
        if key not in self._outcomes:
            meter = Meter(most_work)
            try:
                outputs = self.outputs(self.tensors(sizes), meter)
                kept = _COPIES_OF_AN_OUTPUT * sum(t.numel() for t in tensors_in(outputs))
                work = None if outputs is None else max(meter.work, 1)
                self._outcomes[key] = Outcome(work, elements=max(meter.largest, kept))
            except _TooCostly:
                self._outcomes[key] = Outcome(None, was_stopped=True)
        return self._outcomes[key]


class Meter(TorchDispatchMode):
    """Counts the work, and checks indices: on a GPU a bad one ends the process's use of CUDA."""

    def __init__(self, most_work: float = math.inf) -> None:
        super().__init__()
        self.work, self.largest = 0.0, 0
        self._most_work = most_work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        for index, size in _indices(name, args):
            if index.is_cuda and index.numel() and not -size <= index.min() <= index.max() < size:
                raise IndexError(f"{name} has an index outside 0 to {size - 1}")
        is_attention = "scaled_dot_product" in name
        if is_attention:
            # The graph that is checked on the CPU holds all the scores.
            scores = args[0].shape[:-1].numel() * args[1].shape[-2]
            self.largest = max(self.largest, scores)
            self._add(4 * scores * args[0].shape[-1])
        result = func(*args, **kwargs)
        if func.overloadpacket in flop_registry and not is_attention:
            self._add(flop_registry[func.overloadpacket](*args, **kwargs, out_val=result))
        if not func.is_view:
            elements = sum(tensor.numel() for tensor in tensors_in(result))
            self.largest = max(self.largest, elements)
            self._add(_WORK_OF_AN_ELEMENT * elements)
        return result

    def _add(self, work: float) -> None:
        self.work += work
        if self.work > self._most_work:
            raise _TooCostly


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor of indices that an operator takes, with the length that it indexes."""
    if name.startswith(("embedding", "_embedding_bag")):
        yield args[1], len(args[0])
    elif name.startswith(_ALONG_AN_AXIS):
        yield args[2], args[0].shape[args[1]] if args[0].dim() else 1
    elif name == "take":
        yield args[1], args[0].numel()
    elif name.strip("_") in ("index", "index_put", "index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[axis]
            axis += index.dim() if is_mask else 1
