"""The plans that take the model's own inputs at any size of their profiles."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from bridge.runtime.plan import Plan, PlanBytes


class RangePlans:
    """They go to the GPU at their first use, which never comes where buckets serve every call."""

    def __init__(self, stored: Sequence[PlanBytes], load: Callable[[PlanBytes], Plan]) -> None:
        # `load` may hold weights on the GPU, and goes with the last of these.
        self._stored = [(each, load) for each in stored]
        self._lock = threading.Lock()
        # Engine profile -> the plan that holds it, and its index there.
        self.loaded: dict[int, tuple[Plan, int]] = {}

    def homes(self) -> dict[int, tuple[Plan, int]]:
        with self._lock:
            while self._stored:
                stored, load = self._stored[-1]
                plan, profiles = load(stored), stored.entry.profiles
                self._stored.pop()
                self.loaded.update({index: (plan, own) for own, index in enumerate(profiles)})
        return self.loaded

    def scratch_size(self) -> int:
        return max(plan.scratch_size for plan, _ in self.homes().values())

    def close(self) -> None:
        with self._lock:
            self._stored.clear()
            self.loaded.clear()
