"""Notices every write into a module's tensors, at a cost that each call can pay.

A version counter misses `weight.data += delta`, which is how a LoRA is merged. So each storage is
marked as copy-on-write, with no second owner: nothing is ever copied, and torch drops the mark when
anything asks to write. Some reads drop it too, and a checksum tells the two apart.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from bridge.export.snapshot import is_dense

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_address = torch._C._data_address  # type: ignore[attr-defined]
# Memory that torch did not allocate takes no mark. A buffer up to this size is read at each call.
_SMALL_BYTES = 1024

_lock = threading.RLock()
_all: weakref.WeakSet[Weights] = weakref.WeakSet()


@dataclass
class _Reading:
    tensor: torch.Tensor
    checksum: str
    place: tuple[int, tuple[int, ...]] | None = None


class Weights:
    def __init__(self) -> None:
        self._readings: dict[int, _Reading] = {}
        self._marked: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._strides: list[tuple[int, ...]] = []
        self._unmarked: list[_Reading] = []
        # Addresses that another reader has marked anew, perhaps after a write.
        self._doubted: set[int] = set()
        with _lock:
            _all.add(self)

    def are_untouched(self) -> bool:
        marked = self._marked
        return (
            all(map(_is_marked, marked))
            and not self._doubted
            and list(map(_address, marked)) == self._addresses
            and list(map(torch.Tensor.stride, marked)) == self._strides
            and all(_checksum(old.tensor) == old.checksum for old in self._unmarked)
        )

    def read(self, tensors: Iterable[torch.Tensor]) -> dict[int, str]:
        """Watches these from now on, and gives their checksums by id."""
        with _lock:
            given = {id(tensor): tensor for tensor in tensors}
            readings = {key: old for key in given if (old := self._trusted(key))}
            fresh = [tensor for key, tensor in given.items() if key not in readings]
            exposed = {_address(t) for t in fresh if _is_plain(t) and not _is_marked(t)}
            for other in _all:
                other._doubted |= exposed.intersection(other._addresses)
            readings |= {id(tensor): _Reading(tensor, _checksum(tensor)) for tensor in fresh}
            for reading in readings.values():
                reading.place = _place(reading.tensor) if _mark(reading.tensor) else None
            self._readings, self._doubted = readings, set()
            self._unmarked = [each for each in readings.values() if each.place is None]
            self._marked = [each.tensor for each in readings.values() if each.place]
            self._addresses = list(map(_address, self._marked))
            self._strides = [tensor.stride() for tensor in self._marked]
            return {key: reading.checksum for key, reading in readings.items()}

    def release(self) -> None:
        """Takes the marks off, but for those that another reader relies on."""
        with _lock:
            marked = self._marked
            self.read(())
            needed = {address for other in _all for address in other._addresses}
            for tensor in marked:
                if _address(tensor) not in needed:
                    tensor.data_ptr()

    def _trusted(self, key: int) -> _Reading | None:
        old = self._readings.get(key)
        if old is None or old.place is None or old.place[0] in self._doubted:
            return None
        return old if _is_marked(old.tensor) and _place(old.tensor) == old.place else None


def _place(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    return _address(tensor), tensor.stride()


def _is_plain(tensor: torch.Tensor) -> bool:
    is_subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_subclass and not torch.nn.parameter.is_lazy(tensor) and is_dense(tensor)


def _mark(tensor: torch.Tensor) -> bool:
    if not _is_plain(tensor) or not tensor.numel():
        return False
    if _is_marked(tensor):
        return True
    with torch.inference_mode(tensor.is_inference()):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            is_small = tensor.nbytes <= _SMALL_BYTES and not isinstance(tensor, torch.nn.Parameter)
            if is_small or tensor.is_shared():
                return False
            # A mapped file, as safetensors gives. Reading it at every call would cost too much.
            tensor.data = torch._lazy_clone(tensor.detach().clone())
    return _is_marked(tensor)


def _checksum(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "not made yet"
    form = f"{tensor.dtype} {list(tensor.shape)} {tensor.device.type}"
    if not _is_plain(tensor):
        return f"{form} {0 if tensor.is_inference() else tensor._version}"
    # A copy, since NumPy asks for the right to write.
    flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).reshape(-1)
    data = flat.view(torch.uint8).numpy().data if flat.numel() else b""
    return f"{form} {hashlib.sha256(data).hexdigest()}"
