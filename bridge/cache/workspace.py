"""Folders that hold a conversion's files while it runs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from bridge.errors import UsageError, summary

# A folder this new may not be locked yet.
_SETTLING_SECONDS = 60


def root() -> Path:
    chosen = os.environ.get("ONNX_BRIDGE_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onnx-bridge")
    return Path(chosen or default).expanduser().absolute()


class Workspace:
    """A folder that is removed with this object; after a kill, by the next process that makes one.

    It lies in the cache because the temporary folder is often in memory, and weights are large.
    """

    def __init__(self) -> None:
        parent = root() / "work"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(dir=parent))
        except OSError as error:
            raise UsageError(
                f"The cache folder {root()} cannot be written. {summary(error)}",
                "Set ONNX_BRIDGE_CACHE to a folder that can.",
            ) from error
        lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_SH)
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())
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
            if time.time() - folder.stat().st_mtime > _SETTLING_SECONDS:
                lock = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
