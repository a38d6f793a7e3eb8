"""Folders that hold a conversion's files while it runs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from bridge.cache import ownership
from bridge.errors import UsageError, summary

_FILES = "files"
# Where a bundle is put together before it takes the place of `_FILES`.
_STAGED = f".{_FILES}.partial"


def root() -> Path:
    chosen = os.environ.get("ONNX_BRIDGE_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onnx-bridge")
    return Path(chosen or default).expanduser().absolute()


class Workspace:
    """A folder that is removed with this object; after a kill, by the next process that makes one.

    It lies in the cache because the temporary folder is often in memory, and weights are large.
    """

    def __init__(self) -> None:
        # Not "work", which a process of the first release would clear while we use it.
        parent = root() / "workspaces"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            # The mark and its lock lie one level up, so that `path` may be replaced as a whole.
            outer = Path(tempfile.mkdtemp(dir=parent))
            lock = os.open(outer / ownership.MARK, os.O_RDONLY | os.O_CREAT, 0o600)
            self.remove = weakref.finalize(self, _remove, outer, lock, os.getpid())
            fcntl.flock(lock, fcntl.LOCK_SH)
            ownership.mark(outer, [_FILES, _STAGED])
            self.path = outer / _FILES
            self.path.mkdir(0o700)
        except OSError as error:
            raise UsageError(
                f"The cache folder {root()} cannot be written. {summary(error)}",
                "Set ONNX_BRIDGE_CACHE to a folder that can.",
            ) from error
        _remove_abandoned(parent)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked worker.
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.iterdir():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if entries := ownership.marked_entries(folder):
                lock = os.open(folder / ownership.MARK, os.O_RDONLY)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ownership.remove(folder, entries)
