"""Eager PyTorch as the reference that graphs and engines are checked against."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from bridge.export.call import ExampleCall
from bridge.export.conflicts import watching_writes
from bridge.export.scope import borrowed
from bridge.export.unseen.rehearsal import Session
from bridge.nesting import Tree
from bridge.runtime import arrays
from bridge.signature import Signature
from bridge.turns import TURN


class EagerReference:
    def __init__(self, model: torch.nn.Module, call: ExampleCall, signature: Signature) -> None:
        self._model = model
        self._call = call
        self._signature = signature

    def __call__(
        self, inputs: Sequence[np.ndarray], *, may_be_invalid: bool = False
    ) -> list[np.ndarray]:
        model, devices = self._model, [tensor.device for tensor in self._call.tensors.values()]
        if may_be_invalid and any(device.type == "cuda" for device in devices):
            # On the GPU, an index out of range ends the process's use of CUDA.
            with TURN:
                model, devices = copy.deepcopy(model).cpu(), [torch.device("cpu")] * len(devices)
        # Copies, since the model may write into its inputs.
        tensors = [
            arrays.to_torch(array.copy(), device)
            for array, device in zip(inputs, devices, strict=True)
        ]
        args, kwargs = self._call.with_tensors(tensors)
        writes = watching_writes(list(self._call.tensors.values()), tensors)
        supply = self._call.ports.supplied(model, tensors)
        with borrowed(model), _full_float32(), _StableOrder(), writes, supply as new_state:
            result = model(*args, **kwargs)
            return self._arrays(result, new_state().values())

    def stream(self, calls: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        """Calls in a row, up to one that fails, in which the model keeps its state itself."""
        ports = replace(self._call.ports, held=(), call_number=None)
        devices = [tensor.device for tensor in self._call.tensors.values()]
        results = []
        with Session.of(self._model, self._call) as session, contextlib.suppress(Exception):
            for inputs in calls:
                tensors = list(map(arrays.to_torch, (array.copy() for array in inputs), devices))
                args, kwargs = self._call.with_tensors(tensors)
                supply = ports.supplied(self._model, tensors)
                # The recording undoes what is written in place.
                with session.recording, _full_float32(), _StableOrder(), supply:
                    result = self._model(*args, **kwargs)
                results.append(self._arrays(result, ()))
        return results

    def _arrays(self, result: Any, state: Iterable[torch.Tensor]) -> list[np.ndarray]:
        leaves = [*_leaves(self._signature.result, result), *state]
        return [
            np.array(arrays.to_numpy(leaf))
            if isinstance(leaf, torch.Tensor)
            else np.array(leaf, spec.dtype)
            for leaf, spec in zip(leaves, self._signature.outputs, strict=False)
        ]


def _leaves(tree: Tree, value: Any) -> list[Any]:
    if tree.kind in ("tensor", "number", "constant"):
        return [] if tree.kind == "constant" else [value]
    items = tree.items_of(value, "The model's result")
    return [
        leaf
        for child, item in zip(tree.children, items, strict=True)
        for leaf in _leaves(child, item)
    ]


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """On a GPU, PyTorch may round to TF32, which would hide faults of that size."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, value in zip(settings, before, strict=True):
            setting.fp32_precision = value


class _StableOrder(TorchFunctionMode):
    """PyTorch leaves the order of equal elements open, and ONNX takes the first one first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or "out" in kwargs:
            return func(*args, **kwargs)
        if func in (torch.sort, torch.Tensor.sort, torch.argsort, torch.Tensor.argsort):
            named = dict(zip(("dim", "descending"), args[1:], strict=False))
            return func(*args[:1], **{**named, **kwargs, "stable": True})
        if func in (torch.topk, torch.Tensor.topk):
            return _stable_topk(*args, **kwargs)
        return func(*args, **kwargs)


def _stable_topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if input.dim() == 0:
        return torch.topk(input, k, dim, largest, sorted)
    ordered = torch.sort(input, dim=dim, descending=largest, stable=True)
    return torch.return_types.topk(
        (ordered.values.narrow(dim, 0, k), ordered.indices.narrow(dim, 0, k))
    )
