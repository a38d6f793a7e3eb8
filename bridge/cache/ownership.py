"""Marks what we make in the cache folder, which may hold the user's own files too."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

MARK = ".onnx-bridge"


def mark(folder: Path, entries: Iterable[str]) -> None:
    """The mark names its folder, so that a copy under another name is the user's."""
    (folder / MARK).write_text(json.dumps({"folder": folder.name, "entries": sorted(entries)}))


def marked_entries(folder: Path) -> list[str] | None:
    """What we made in `folder`; None if it is not ours."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        found = json.loads((folder / MARK).read_bytes())
        if found["folder"] == folder.name and not folder.is_symlink():
            return list(found["entries"])
    return None


def remove(folder: Path, entries: Iterable[str]) -> None:
    """The folder itself goes only if nothing else lies in it."""
    ours = set(entries)
    with contextlib.suppress(OSError):
        for path in (path for path in folder.iterdir() if path.name in ours):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        (folder / MARK).unlink(missing_ok=True)
        folder.rmdir()
