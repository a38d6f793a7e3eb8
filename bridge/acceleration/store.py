"""`output_dir`: a bundle for each engine, and a record of what was decided, to start again from."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from bridge import bundle
from bridge.bundle.write import writing
from bridge.errors import BundleError, UsageError

RECORD_FILE, PAGE_FILE = "accelerate.json", "report.html"
_FORMAT = 1
_KEY = re.compile(r"\w*-[0-9a-f]{24}")


class Store:
    """With no folder it keeps nothing."""

    def __init__(self, folder: Any) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise UsageError(f"output_dir is {folder!r}; give a folder's path.")
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.seconds: Any = None
        self.has_news = False
        self._decisions: dict[str, Any] = {}
        self._used: set[str] = set()
        if self.folder is not None and (self.folder / RECORD_FILE).is_file():
            self._read(self.folder / RECORD_FILE)
        elif self.folder is not None:
            bundle.check_destination(self.folder)
            if (self.folder / PAGE_FILE).exists():
                raise BundleError(f"{self.folder} holds a bundle.", "Choose a new or empty folder.")

    @property
    def is_empty(self) -> bool:
        return not self._decisions

    def key(self, title: str, digest: str) -> str:
        """Also the name of the bundle's folder."""
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', title)[-60:]}-{digest}"

    def path(self, key: str) -> Path | None:
        return self.folder and self.folder / key

    def find(self, key: str) -> Any:
        self._used.add(key)
        return self._decisions.get(key)

    def put(self, key: str, decision: Any) -> None:
        """At once, so that a conversion which is interrupted goes on from here."""
        self._decisions[key], self.has_news = decision, True
        self._write()

    def finish(self, seconds: Any, page: str) -> None:
        """Removes the bundles of other models, and of engines that were not kept."""
        if self.folder is None or not self.has_news:
            return
        kept = {key: self._decisions[key] for key in self._used & self._decisions.keys()}
        spent = [key for key in self._decisions if key not in kept or "refusal" in kept[key]]
        self._decisions, self.seconds = kept, seconds
        self._write()
        with writing(self.folder):
            (self.folder / PAGE_FILE).write_text(page, encoding="utf-8")
        for key in filter(_KEY.fullmatch, spent):
            shutil.rmtree(self.folder / key, ignore_errors=True)

    def _read(self, path: Path) -> None:
        """A record that is damaged, or of another release, only costs a conversion."""
        try:
            record = json.loads(path.read_bytes())
            if record["format"] == _FORMAT:
                decisions = {key: dict(value) for key, value in record["decisions"].items()}
                self._decisions, self.seconds = decisions, record["seconds"]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            pass

    def _write(self) -> None:
        if self.folder is None:
            return
        record = {"format": _FORMAT, "seconds": self.seconds, "decisions": self._decisions}
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = self.folder / f".{RECORD_FILE}.{os.getpid()}"
            partial.write_text(json.dumps(record, indent=2, sort_keys=True))
            partial.replace(self.folder / RECORD_FILE)
