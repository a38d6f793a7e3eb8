"""The cached bundles on disk. Writing one is atomic, and the least recently used go first."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from bridge import bundle, cache
from bridge.errors import UsageError

_DEFAULT_GIGABYTES = "10"


def limit() -> int:
    """The most bytes that the cached bundles may take together."""
    text = os.environ.get("ONNX_BRIDGE_CACHE_GB") or _DEFAULT_GIGABYTES
    try:
        return max(int(float(text) * 1e9), 0)
    except (ValueError, OverflowError):
        raise UsageError(f"ONNX_BRIDGE_CACHE_GB is {text!r}, not a number such as 10.") from None


def has_any(prefix: str) -> bool:
    return any(_folder().glob(f"{prefix}-*"))


def fetch(key: str, destination: Path) -> None:
    """Raises if there is none. The caller checks the copy, since an eviction may cross it."""
    bundle.publish(bundle.locate(_folder() / key), destination)
    os.utime(_folder() / key)


def put(key: str, finished: Path) -> None:
    room = limit() - _size(finished)
    if room < 0:
        return
    bundle.publish(finished, _folder() / key)
    others = [path for path in _folder().glob("*-*") if path.name != key]
    # Another process may be evicting too.
    with contextlib.suppress(FileNotFoundError):
        for path in sorted(others, key=os.path.getmtime, reverse=True):
            room -= _size(path)
            if room < 0:
                shutil.rmtree(path, ignore_errors=True)


def _folder() -> Path:
    return cache.root() / "bundles"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
