"""The `profiles` argument: ranges by size name, for every module or for one."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bridge.acceleration.axes import SIZE_NAME
from bridge.acceleration.ranges import Ranges
from bridge.acceleration.site import Site
from bridge.errors import ProfileError
from bridge.export.dynamic import Axes
from bridge.export.profiles import read_profile

_FORM = 'Write {"batch": (1, 8, 32)}, {"unet": {"batch": 2}} for one module, or a list of such.'


class Overrides:
    def __init__(self, given: Any, paths: Collection[str]) -> None:
        entries = [given or {}] if given is None or isinstance(given, Mapping) else given
        is_listed = isinstance(entries, list | tuple)
        if not is_listed or not all(isinstance(entry, Mapping) for entry in entries):
            raise ProfileError(f"profiles is {given!r}.", _FORM)
        # For each profile, by module path; None stands for every module.
        self._entries: list[dict[str | None, Ranges]] = []
        for entry in entries or [{}]:
            own = {path: spans for path, spans in entry.items() if isinstance(spans, Mapping)}
            if unknown := [path for path in own if path not in paths]:
                raise ProfileError(
                    f"profiles names {unknown[0]!r}, which is no module's path.", _FORM
                )
            shared = {name: span for name, span in entry.items() if name not in own}
            self._entries.append(
                {path: _read(spans) for path, spans in {None: shared, **own}.items()}
            )

    @property
    def names(self) -> set[str]:
        return {name for entry in self._entries for ranges in entry.values() for name in ranges}

    def of(self, site: Site) -> list[Ranges]:
        paths = dict.fromkeys([None, site.module_path, site.path])
        return [
            {name: span for path in paths for name, span in entry.get(path, {}).items()}
            for entry in self._entries
        ]


def overridden(inferred: Sequence[Ranges], given: Sequence[Ranges]) -> list[Ranges]:
    bases = inferred if len(given) == 1 else inferred[:1]
    found = [{name: own.get(name, base[name]) for name in base} for own in given for base in bases]
    if len(given) == 1:
        found = [a for a in found if not any(a != b and _lies_in(a, b) for b in found)] or found
    return [ranges for index, ranges in enumerate(found) if ranges not in found[:index]]


def _lies_in(inner: Ranges, outer: Ranges) -> bool:
    return all(outer[n][0] <= low and high <= outer[n][2] for n, (low, _, high) in inner.items())


def _read(spans: Mapping[Any, Any]) -> Ranges:
    if unknown := [name for name in spans if not SIZE_NAME.fullmatch(str(name))]:
        raise ProfileError(
            f"profiles names {unknown[0]!r}, but sizes are called batch, seq, height, width and "
            "depth, and a second of a kind seq_2.",
            _FORM,
        )
    return dict(read_profile(spans, Axes({"": list(spans)}), None).ranges)
