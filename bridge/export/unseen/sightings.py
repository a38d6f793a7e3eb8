"""Watches one traced call for signs of what it cannot record, and undoes what it changes."""

from __future__ import annotations

import contextlib
import io
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from bridge.errors import ExportError
from bridge.export import code, holders
from bridge.export.operators.rules import UnsupportedError
from bridge.export.snapshot import Slot, Snapshot
from bridge.export.unseen import flags, lines, randomness, state
from graph_fixes import Origin

_READS_OUTSIDE = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.tolist)


@dataclass
class Sightings:
    # The names of what the model holds or names, and wrote or may have written.
    changes: set[str] = field(default_factory=set)
    # The names of the registered buffers that were written in place.
    written_buffers: list[str] = field(default_factory=list)
    draws: bool = False
    # The model's code mentions `is_compiling` or its like.
    has_flags: bool = False
    # A function that caught tracing's complaint about a value -> the line that wanted the value.
    swallowed: dict[CodeType, Origin] = field(default_factory=dict)


@contextlib.contextmanager
def watching(model: torch.nn.Module, seen: Sightings) -> Iterator[None]:
    """Around the model's call, inside the trace."""
    before = Snapshot(model, follows_code=True, is_tracing=True)
    shared = random.getstate(), _numpy_state()
    refusals: list[ExportError] = []
    watch = _Watch()
    before.substitute(lambda slot, value: _tripwire(slot, value, refusals))
    tripwires = before.changes()
    try:
        with watch, _noting_complaints(watch.complaints), _noting_entropy(refusals):
            yield
        changes = [slot for slot in before.changes() if slot not in tripwires]
    except Exception as error:
        if not refusals or error is refusals[0]:
            raise
        raise refusals[0] from error
    finally:
        before.restore()
    if refusals:
        raise refusals[0]
    held = (value for _, value in before.slots())
    seen.draws = shared != (random.getstate(), _numpy_state()) or any(map(randomness.draws, held))
    seen.changes = {slot.name for slot in changes if not state.is_torchs(slot)}
    seen.changes |= {".data"} if watch.uses_data else set()
    buffers = {id(buffer) for buffer in model.buffers()}
    seen.written_buffers = [slot.name for slot in changes if id(slot.holder.owner) in buffers]
    seen.has_flags = any(map(flags.NAME.fullmatch, before.words))
    for complaint in watch.complaints:
        # A traceback begins at the frame that caught it.
        frames = [
            (frame.f_code, line) for frame, line in traceback.walk_tb(complaint.__traceback__)
        ]
        own = [(f.co_filename, line) for f, line in frames if code.is_examined(f.co_filename)]
        if frames and code.is_examined(frames[0][0].co_filename):
            seen.swallowed.setdefault(frames[0][0], lines.origin_at(*own[-1]))


def _numpy_state() -> tuple[Any, ...]:
    return tuple(np.asarray(part).tobytes() for part in np.random.get_state())


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.complaints: list[BaseException] = []
        # A write through `.data` leaves no mark on the tensor.
        self.uses_data = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is torch.Tensor.data:
            self.uses_data = True
            if func.__name__ == "__set__":
                func = _assign_data
            elif hasattr(args[0], "fake_mode"):  # torch would lose track of the result.
                func = torch.Tensor.detach
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            if func in _READS_OUTSIDE or isinstance(error, DataDependentOutputException):
                self.complaints.append(error)
            raise


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`tensor.data = value` is not traced, and would leave the model a tensor with no values."""
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise UnsupportedError("It gives .data another shape or type.", "assign a new tensor.")
    tensor.detach().copy_(value)


def _noting_complaints(noted: list[BaseException]) -> contextlib.AbstractContextManager[Any]:
    """A branch on `x.item()` raises outside any torch function."""
    make = GuardOnDataDependentSymNode.__init__

    def note(error: Any, *args: Any, **kwargs: Any) -> None:
        noted.append(error)
        make(error, *args, **kwargs)

    return mock.patch.object(GuardOnDataDependentSymNode, "__init__", note)


@contextlib.contextmanager
def _noting_entropy(refusals: list[ExportError]) -> Iterator[None]:
    """A generator that is made with no seed, and so starts elsewhere in every call."""
    thread = threading.get_ident()

    def noting(real: Callable[..., Any], is_unseeded: Callable[..., bool]) -> Callable[..., Any]:
        def note(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and is_unseeded(*args, **kwargs) and _is_asked():
                refusals.append(randomness.refusal(lines.here()))
            return real(*args, **kwargs)

        return note

    seed = noting(random.Random.seed, lambda _, a=None, version=2: a is None)
    # NumPy's generators, too, get their entropy through this name.
    entropy = noting(vars(random)["_urandom"], lambda size: True)
    with mock.patch.object(random.Random, "seed", seed), mock.patch("random._urandom", entropy):
        yield


def _is_asked() -> bool:
    """Whether the model's code wants it, and not torch, a temporary file or an import."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (
        str(frame.f_globals.get("__name__")).partition(".")[0]
        in ("random", "secrets", "numpy", "contextlib")
    ):
        frame = frame.f_back
    if frame is None or not code.is_examined(frame.f_code.co_filename):
        return False
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
        if frame is not None and not code.is_user_file(frame.f_code.co_filename):
            return True
    return False


def _tripwire(slot: Slot, value: Any, refusals: list[ExportError]) -> Iterator[Any] | None:
    """An iterator cannot be put back, so the trace is kept from advancing it."""
    kind = type(value)
    is_built_in = kind.__module__ in ("builtins", "itertools")
    if not is_built_in or not hasattr(kind, "__next__") or issubclass(kind, io.IOBase):
        return None

    def trip() -> Any:
        refusals.append(state.refusal({slot.name: lines.here()}))
        raise refusals[-1]

    return iter(trip, holders.ABSENT)
