"""Replaces a folder's contents so that, wherever the writer is stopped, one version is whole.

The new version is written beside the folder, and the two trade places in one system call. That
cannot be done to a mount point, on NFS, or where files of the user's must stay. There the new
version is first completed inside the folder as `.next`, which readers prefer while it exists.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

NEXT, PARTIAL = ".next", ".partial"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def current(folder: Path) -> Path:
    """Where the whole version of `folder` lies."""
    return folder / NEXT if (folder / NEXT).is_dir() else folder


def replace(
    folder: Path, fill: Callable[[Path], object], old_names: Callable[[], Collection[str]]
) -> None:
    """`fill` writes the new version into an empty folder. Entries not in `old_names()` stay."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder.with_name(f".{folder.name}{PARTIAL}")
    with _locked(folder.parent):
        old = {*old_names(), NEXT, PARTIAL}
        staged = beside if not folder.exists() or _can_trade(folder, old) else folder / PARTIAL
        try:
            # Whoever left these was killed, or would hold the lock.
            _remove(beside)
            _remove(folder / PARTIAL)
            staged.mkdir()
            fill(staged)
            _flush(*staged.rglob("*"), staged)
            if not folder.exists():
                staged.rename(folder)
            elif staged != beside or not _trade(staged, folder):
                _replace_inside(folder, staged, old)
            _flush(folder.parent)
        finally:
            _remove(staged)


def _can_trade(folder: Path, old: Collection[str]) -> bool:
    holds_others = any(name not in old for name in os.listdir(folder))
    is_fixed = folder.is_mount() or not os.access(folder.parent, os.W_OK)
    # The user's shell would be left standing in the folder that is removed.
    return not (holds_others or is_fixed or folder.samefile("."))


def _trade(new: Path, old: Path) -> bool:
    shutil.copymode(old, new)
    return not ctypes.CDLL(None).renameat2(
        _AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE
    )


def _replace_inside(folder: Path, staged: Path, old: Collection[str]) -> None:
    if taken := (set(os.listdir(staged)) & set(os.listdir(folder))) - set(old):
        raise FileExistsError(f"{folder / min(taken)} is in the way")
    if (folder / NEXT).is_dir():
        _unpack_next(folder, old)
    if staged.parent != folder:
        shutil.move(staged, folder / PARTIAL)
        _flush(*(folder / PARTIAL).rglob("*"))
    (folder / PARTIAL).rename(folder / NEXT)
    _flush(folder)
    _unpack_next(folder, old)


def _unpack_next(folder: Path, old: Collection[str]) -> None:
    # The manifest goes last: if we are stopped, it tells the next writer what is ours to remove.
    for name in sorted(set(old) - {NEXT, PARTIAL}, key=lambda name: name == "manifest.json"):
        _remove(folder / name)
    for path in (folder / NEXT).iterdir():
        # Not hard links, through which ONNX refuses to read weights.
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
        _flush(*(folder / path.name).rglob("*"), folder / path.name)
    _flush(folder)
    # Renamed first, since a half-removed `.next` would be taken for the current version.
    spent = folder / PARTIAL / NEXT
    spent.parent.mkdir(exist_ok=True)
    (folder / NEXT).rename(spent)
    _remove(spent)
    with contextlib.suppress(OSError):  # It may hold the version that comes after.
        spent.parent.rmdir()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not unlock it if the process has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
