"""The cached bundles on disk. Writing one is atomic, and the least recently used go first."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from bridge import bundle, cache
from bridge.bundle.manifest import MANIFEST_FILE
from bridge.cache import ownership
from bridge.errors import BundleError, UsageError

_DEFAULT_GIGABYTES = "10"
_KEY = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}")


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
    bundle.publish(finished, _folder() / key, keep_others=True)
    ownership.mark(_folder() / key, os.listdir(finished))
    others = {path: _own_entries(path) for path in _folder().iterdir() if path.name != key}
    # Another process may be evicting too.
    with contextlib.suppress(FileNotFoundError):
        for path in sorted(filter(others.get, others), key=os.path.getmtime, reverse=True):
            room -= _size(path)
            if room < 0:
                ownership.remove(path, others[path])


def _own_entries(folder: Path) -> list[str]:
    """By our mark. Earlier releases left none, and their bundles are known by name and manifest."""
    entries = ownership.marked_entries(folder)
    if entries is None and _KEY.fullmatch(folder.name) and not folder.is_symlink():
        with contextlib.suppress(BundleError):
            return [*bundle.Manifest.read(folder).files, MANIFEST_FILE]
    return entries or []


def _folder() -> Path:
    return cache.root() / "bundles"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
