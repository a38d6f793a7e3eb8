"""Completes a bundle in a working folder, and puts it in its place."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import json
import os
import platform
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from bridge.bundle import folders, integrity, reference
from bridge.bundle.manifest import (
    GRAPH_FILE,
    MANIFEST_FILE,
    PAGE_FILE,
    REFERENCE_FILE,
    REPORT_FILE,
    STATE_FILE,
    Manifest,
    Verification,
)
from bridge.errors import BundleError, summary
from bridge.report import FAILED, NOT_RUN, PASSED, Report
from bridge.report.records import ON_THE_GPU
from bridge.runtime import bucket_files

if TYPE_CHECKING:
    from bridge.verify.cases import Case

_IN_EVERY_BUNDLE = {MANIFEST_FILE, GRAPH_FILE, REPORT_FILE, PAGE_FILE}
_CONVERTERS = ("torch", "transformers", "onnx", "onnxscript", "onnxruntime", "numpy")
# Not the user's: what a stopped writer leaves, and what a new volume comes with.
_HARMLESS = {folders.NEXT, folders.PARTIAL, "lost+found"}
_CHOOSE_ANOTHER = "Write the bundle to a new or empty folder."


def finish(folder: Path, manifest: Manifest, report: Report, cases: Sequence[Case] = ()) -> None:
    """Add reference cases, reports and the manifest. Every file in `folder` joins the bundle."""
    with writing(folder):
        if cases:
            manifest = replace(manifest, cases=reference.write_cases(folder, manifest, cases))
        manifest = replace(manifest, versions=_versions(), verified=verifications(manifest, report))
        seal(folder, manifest, report)


def keep_plugins(paths: Sequence[str | os.PathLike[str]], folder: Path) -> tuple[str, ...]:
    """Copies them into the bundle, and returns their names there."""
    names = tuple(f"plugin{index}.{Path(path).name}" for index, path in enumerate(paths))
    for path, name in zip(paths, names, strict=True):
        shutil.copyfile(Path(path).expanduser(), folder / name)
    return names


def seal(folder: Path, manifest: Manifest, report: Report, unchanged: Sequence[str] = ()) -> None:
    """Write the reports, and `manifest` with the checksums of all that `folder` now holds."""
    from bridge.report.page import render

    (folder / REPORT_FILE).write_text(json.dumps(report.to_json(), indent=2))
    (folder / PAGE_FILE).write_text(render(report), encoding="utf-8")
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    lasting = (path for path in paths if not path.name.startswith(bucket_files.PARSER_COPIES))
    names = sorted({path.as_posix() for path in lasting} - {MANIFEST_FILE})
    known = {name: manifest.files[name] for name in names if name in unchanged}
    files = known | integrity.checksums(folder, [name for name in names if name not in known])
    replace(manifest, files=dict(sorted(files.items()))).write(folder)


def verifications(manifest: Manifest, report: Report) -> tuple[Verification, ...]:
    """The report's checks, as made on this machine today."""
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    found = []
    for stage in dict.fromkeys(check.stage for check in report.checks):
        statuses = [check.status for check in report.checks if check.stage == stage]
        status = next(status for status in (FAILED, PASSED, NOT_RUN) if status in statuses)
        if status == NOT_RUN:
            device = library = None
        elif stage in ON_THE_GPU:
            device, library = report.gpu, f"{manifest.plans[0].library} {manifest.plans[0].version}"
        else:
            device, library = (
                "CPU",
                f"onnxruntime {importlib.import_module('onnxruntime').__version__}",
            )
        counts = statuses.count(PASSED), statuses.count(NOT_RUN)
        found.append(Verification(stage, status, device, library, *counts, today))
    return tuple(found)


def check_destination(folder: Path) -> None:
    """A bundle may replace an empty folder or an earlier bundle, and nothing else."""
    with writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise BundleError(f"{nearest} is a file.", _CHOOSE_ANOTHER)
        if not os.access(nearest, os.W_OK):
            raise BundleError(f"There is no permission to write to {nearest}.", _CHOOSE_ANOTHER)
        present = set(os.listdir(folder)) if folder.exists() else set()
        if others := sorted(present - _own_names(folder) - _HARMLESS):
            raise BundleError(
                f"{folder} holds files that are not a bundle's: {', '.join(others[:5])}.",
                _CHOOSE_ANOTHER,
            )


def publish(finished: Path, destination: Path, *, keep_others: bool = False) -> None:
    """Copy a finished bundle to `destination`, where it replaces an earlier one atomically.

    Files there that are not a bundle's are an error, or with `keep_others` stay as they are.
    """
    destination = destination.resolve()

    def old_names() -> set[str]:
        if not keep_others:
            check_destination(destination)
        return _own_names(destination)

    with writing(destination):
        names = [*Manifest.read(finished).files, MANIFEST_FILE]
        folders.replace(destination, lambda new: copy_files(finished, names, new), old_names)


def copy_files(source: Path, names: Iterable[str], destination: Path) -> None:
    for name in names:
        # Nothing relies on the page, and someone may have taken it out.
        if name != PAGE_FILE or ((source / name).is_file() and not (source / name).is_symlink()):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, destination / name)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BundleError(
            f"{folder} could not be written. {summary(error)}",
            "Free some space, or choose another folder. Nothing that was there is lost.",
        ) from error


def _own_names(folder: Path) -> set[str]:
    """The entries of `folder` that belong to a bundle, even a damaged or half-replaced one."""
    own = _own_names(folder / folders.NEXT) if (folder / folders.NEXT).is_dir() else set()
    try:
        listed = {MANIFEST_FILE, *Manifest.read(folder).files}
    except BundleError:
        plans = {path.name for path in folder.glob("*.plan*")}
        is_bundle = plans and all((folder / n).exists() for n in _IN_EVERY_BUNDLE - {MANIFEST_FILE})
        usual = {
            *_IN_EVERY_BUNDLE,
            f"{GRAPH_FILE}.data",
            REFERENCE_FILE,
            STATE_FILE,
            bucket_files.FOLDER,
            *plans,
        }
        return own | usual if is_bundle else own
    tops = {PurePosixPath(name).parts[0] for name in listed}
    inside = (path for top in tops for path in (folder / top).rglob("*") if path.is_file())
    strays = {path.relative_to(folder) for path in inside} - set(map(Path, listed))
    return own | (tops - {path.parts[0] for path in strays})


def _versions() -> dict[str, str]:
    used = {name: sys.modules.get(name) for name in _CONVERTERS}
    return {
        "onnx-bridge": sys.modules["bridge"].__version__,
        "python": platform.python_version(),
        **{name: str(module.__version__) for name, module in used.items() if module},
    }
