"""Checksums of a bundle's files, and the rule that nothing in a bundle points outside it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from bridge.errors import BundleError, summary

COPY_AGAIN = "Copy or build the bundle again."

# Fields of an ONNX file that hold no tensors, and most of its messages.
_NO_TENSORS = frozenset({"input", "output", "value_info", "metadata_props"})


@dataclass(frozen=True)
class Checksum:
    size: int
    sha256: str


def checksums(folder: Path, names: Collection[str]) -> dict[str, Checksum]:
    def of(name: str) -> Checksum:
        with (folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return Checksum(file.tell(), digest)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(of, names), strict=True))


def require_relative(folder: Path, name: str, named_by: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise BundleError(
            f"{folder / named_by} names the file {name!r}, which lies outside the bundle.",
            "onnx-bridge writes no such path, so someone has changed this bundle. Do not use it.",
        )


def check_files(folder: Path, expected: Mapping[str, Checksum]) -> None:
    for name, checksum in expected.items():
        path = folder / name
        if not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise BundleError(
                f"{path} is a link to a file outside the bundle.",
                "Copy the bundle with the files themselves, as `cp -rL` does.",
            )
        if not path.is_file():
            raise BundleError(f"{folder} is damaged: {name} is missing.", COPY_AGAIN)
        if (size := path.stat().st_size) != checksum.size:
            raise _damaged(folder, name, f"has {size} bytes, not {checksum.size}")
    try:
        found = checksums(folder, expected)
    except OSError as error:
        raise BundleError(f"{folder} cannot be read. {summary(error)}") from error
    for name, checksum in expected.items():
        if found[name] != checksum:
            raise _damaged(folder, name, "does not match its checksum")


def check_external_data(graph: Path, own_files: Collection[str]) -> None:
    """The graph must read its weights from files that were checked, and from no others."""
    import onnx

    for location in set(_locations(onnx.load(graph, load_external_data=False))):
        require_relative(graph.parent, location, graph.name)
        if str(PurePosixPath(location)) not in own_files:
            raise BundleError(
                f"{graph} reads weights from {location!r}, which the manifest does not list.",
                COPY_AGAIN,
            )


def _locations(message: Any) -> Iterator[str]:
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.name not in _NO_TENSORS:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)


def _damaged(folder: Path, name: str, how: str) -> BundleError:
    can_rebuild = ".plan" in PurePosixPath(name).suffixes
    advice = f"Copy the bundle again, or run: onnx-bridge rebuild {folder}"
    return BundleError(f"{folder} is damaged: {name} {how}.", advice if can_rebuild else COPY_AGAIN)
