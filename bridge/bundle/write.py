"""Completes a bundle in a working folder, and puts it in its place."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path

from bridge.bundle.manifest import GRAPH_FILE, MANIFEST_FILE, PAGE_FILE, REPORT_FILE, Manifest
from bridge.errors import BundleError, summary
from bridge.report import Report
from bridge.report_page import render

_OUR_FILES = (MANIFEST_FILE, GRAPH_FILE, f"{GRAPH_FILE}.data", REPORT_FILE, PAGE_FILE)


def check_destination(folder: Path) -> None:
    """A bundle may replace an empty folder or an earlier bundle, and nothing else."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise BundleError(f"{folder} is a file.", "Give output_dir a new or empty folder.")
    is_bundle = (folder / MANIFEST_FILE).exists()
    ours = (
        {*_OUR_FILES, *(plan.file for plan in Manifest.read(folder).plans)} if is_bundle else set()
    )
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise BundleError(
            f"{folder} holds files that are not a bundle's: {', '.join(others[:5])}.",
            "Give output_dir a new or empty folder.",
        )


def finish(folder: Path, manifest: Manifest, report: Report) -> None:
    """Add the manifest and the reports to a folder that holds the graph and the plans."""
    manifest.write(folder)
    (folder / REPORT_FILE).write_text(json.dumps(report.to_json(), indent=2))
    (folder / PAGE_FILE).write_text(render(report), encoding="utf-8")


def publish(finished: Path, destination: Path) -> None:
    """Copy a finished bundle to `destination`. An earlier one goes only once the new one is whole."""
    destination = destination.resolve()
    check_destination(destination)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=f".{destination.name}.", dir=destination.parent
        ) as beside:
            new = shutil.copytree(finished, Path(beside, "new"))
            if destination.exists():
                destination.rename(Path(beside, "old"))
            new.rename(destination)
    except OSError as error:
        raise BundleError(
            f"The bundle could not be written to {destination}. {summary(error)}"
        ) from error
