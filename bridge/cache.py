"""The user's cache folder, and the working folders inside it."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path


def root() -> Path:
    chosen = os.environ.get("ONNX_BRIDGE_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onnx-bridge")
    return Path(chosen or default).expanduser().absolute()


class Workspace:
    """A folder that is removed with this object.

    It lies in the cache because the temporary folder is often held in memory, and weights are large.
    """

    def __init__(self) -> None:
        parent = root() / "work"
        parent.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(dir=parent))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()
