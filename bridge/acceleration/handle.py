"""What `accelerate` returns."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from bridge.acceleration import patches
from bridge.acceleration.freeing import Freed
from bridge.acceleration.swap import Swap, Tally
from bridge.report.application import ApplicationReport
from bridge.runtime import Engine


class Acceleration:
    """The swaps last until `restore()`, whether or not this object is kept."""

    report: ApplicationReport

    def __init__(self, swaps: Sequence[Swap], tally: Tally, freed: Freed | None) -> None:
        self._swaps, self._tally, self._freed = list(swaps), tally, freed
        # By module path. A method adds its name, and a second form of call "#2".
        self.engines: dict[str, Engine] = {}
        counts: collections.Counter[str] = collections.Counter()
        for swap in swaps:
            swap.owner = self
            for part, engine in (pair for each in swap.variants for pair in each.engines.items()):
                path = ".".join(filter(None, [swap.site.path, part]))
                counts[path] += 1
                self.engines[path if counts[path] == 1 else f"{path}#{counts[path]}"] = engine

    @property
    def calls(self) -> dict[str, int]:
        """Calls of swapped modules since `accelerate` returned, by where they ran."""
        return dict(self._tally.calls)

    def restore(self) -> None:
        """Put the application back as it was, and free the engines."""
        self.suspend()
        while self._swaps:
            swap = self._swaps.pop()
            swap.guard.release()
            for variant in swap.variants:
                variant.close()
        self._freed = None

    def suspend(self) -> None:
        """Run in PyTorch until `resume()`, and keep the engines."""
        if self._freed:
            self._freed.bring_back()
        patches.remove(self._swaps)

    def resume(self) -> None:
        patches.install(self._swaps)
        if self._freed:
            self._freed.free()

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def __repr__(self) -> str:
        return f"<Acceleration of {self.report.target}: {self.report.verdict}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
