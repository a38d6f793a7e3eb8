"""Keeps in the user's cache the kernels that loading had to compile, for the next load."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from bridge import cache

_SUFFIX = ".onnx-bridge-kernels"
_MOST_BYTES = 2**30


def place_of(plan: bytes, gpu: str) -> Path:
    digest = hashlib.sha256(plan)
    digest.update(gpu.encode())
    return cache.root() / "kernels" / f"{digest.hexdigest()}{_SUFFIX}"


def fetch(place: Path) -> bytes:
    with contextlib.suppress(OSError):
        kernels = place.read_bytes()
        with contextlib.suppress(OSError):
            os.utime(place)
        return kernels
    return b""


def put(place: Path, kernels: bytes) -> None:
    """A cache that cannot be written costs only the next load's time."""
    with contextlib.suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=place.parent, suffix=_SUFFIX, delete=False) as draft:
            draft.write(kernels)
        os.replace(draft.name, place)
        room = _MOST_BYTES
        for path in sorted(place.parent.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
            room -= path.stat().st_size
            if room < 0:
                path.unlink()
