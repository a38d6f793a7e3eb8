"""Inputs and outputs on disk: NumPy's .npz, and Polygraphy's JSON files and folders."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.errors import BridgeError, UsageError, summary
from bridge.runtime import arrays

# The tensors of one call, by name.
Feed = dict[str, np.ndarray]
PathLike = str | os.PathLike[str]


def read_inputs(path: PathLike) -> list[Feed]:
    calls = [call for item in _contents(path) for call in (item if type(item) is list else [item])]
    if any(type(call).__name__ == "RunResults" for call in calls):
        raise UsageError(f"{path} holds Polygraphy's outputs, not inputs.")
    return _feeds(calls, path)


def read_outputs(path: PathLike) -> dict[str, list[Feed]]:
    """By the name of the runner that made them."""
    runs: dict[str, list[Any]] = {}
    for item in _contents(path):
        if type(item).__name__ == "RunResults":
            for runner, calls in item.items():
                runs.setdefault(runner, []).extend(dict(call.items()) for call in calls)
        else:
            runs.setdefault("", []).extend(item if type(item) is list else [item])
    return {runner: _feeds(calls, path) for runner, calls in (runs or {"": []}).items()}


def write_inputs(path: PathLike, feeds: Sequence[Feed]) -> None:
    with _writing(path) as file:
        if _is_npz(file):
            _write_npz(file, feeds)
        else:
            from polygraphy.json import to_json

            file.write_text(to_json([portable(feed) for feed in feeds]))


def write_outputs(path: PathLike, runs: Mapping[str, Sequence[Feed]]) -> None:
    """An .npz file holds the first runner's alone."""
    with _writing(path) as file:
        if _is_npz(file):
            _write_npz(file, next(iter(runs.values())))
        else:
            from polygraphy.comparator import RunResults

            results = RunResults()
            for runner, calls in runs.items():
                results.add([portable(call) for call in calls], runner_name=runner)
            file.write_text(results.to_json())


def require_distinct(written: Sequence[PathLike | None], read: Sequence[Any]) -> None:
    """Refuse to write over a file that is read, into a folder that is read, or twice."""
    taken = [Path(item).expanduser() for item in read if isinstance(item, str | os.PathLike)]
    for path in (Path(name).expanduser() for name in written if name is not None):
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} exists and is not a file; choose another name.")
        for other in taken:
            is_linked = path.exists() and other.exists() and path.samefile(other)
            if is_linked or path.resolve().is_relative_to(other.resolve()):
                raise UsageError(f"Writing {path} would change {other}; choose another name.")
        taken.append(path)


def portable(feed: Feed) -> Feed:
    """NumPy's files have no bfloat16 or float8; float32 holds their every value."""
    return {
        name: array if array.dtype.isbuiltin != 2 else array.astype(np.float32)
        for name, array in feed.items()
    }


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _contents(name: PathLike) -> Iterator[Any]:
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
        try:
            yield _read(file)
        except Exception as error:
            kind = "an .npz file" if _is_npz(file) else "one of Polygraphy's JSON files"
            raise UsageError(f"{file} is cut short, or is not {kind}. {summary(error)}") from error


def _read(path: Path) -> Any:
    if _is_npz(path):
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    from polygraphy.json import from_json

    return from_json(path.read_bytes())


def _feeds(calls: Sequence[Any], path: PathLike) -> list[Feed]:
    if not calls or not all(isinstance(call, Mapping) and call for call in calls):
        raise UsageError(f"{path} holds no tensors by name.")
    for name, value in (entry for call in calls for entry in call.items()):
        if not isinstance(value, np.ndarray) and not arrays.is_torch(value):
            raise UsageError(f"In {path}, {name} is not a tensor as NumPy or Polygraphy saves one.")
    return [{name: arrays.to_numpy(value) for name, value in call.items()} for call in calls]


def _write_npz(path: Path, feeds: Sequence[Feed]) -> None:
    if len(feeds) > 1:
        raise UsageError(f"{path} can hold one call, not {len(feeds)}; name a .json file.")
    # numpy.savez takes names as keywords, and so cannot hold a tensor called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in portable(feeds[0]).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


@contextlib.contextmanager
def _writing(name: PathLike) -> Iterator[Path]:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise BridgeError(f"{path} cannot be written: {error.strerror}.") from error
