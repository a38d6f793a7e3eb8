"""Runs the shapes that have no CUDA graph, on one context for each profile.

docs/workarounds.md gives the faults that the renewals here work around.
"""

from __future__ import annotations

import contextlib
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence

from bridge.runtime import cuda, sized_by_data
from bridge.runtime.one_thread import OneThread
from bridge.runtime.plan import Context, Plan, Shape
from bridge.runtime.scratch import Scratch
from bridge.runtime.work import Allocate, Work
from graph_fixes.quirks import Fault

# The first shapes need the most kernels, so the first context compiles on every core.
_FIRST_LIFE = 8
# A kernel cache keeps 60 KB for each kind of product at each shape. A copy has the kernels alone.
_MOST_SHAPES = 4096
# A context keeps about 0.5 KB of host memory for each layer and change of shape until it ends. And
# some 0.5 MB of each context is never returned, so lives are long.
_LONGEST_LIFE = 8000
_MOST_LAYER_CHANGES = 500_000


class SharedContexts:
    """All lanes share these, since each context costs host memory."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._by_profile: dict[tuple[Plan, int], _ProfileContext] = {}
        self._spares: dict[int, cuda.Buffer] = {}
        self._thread = OneThread()

    def run(self, work: Work, inputs: Sequence[int], allocate: Allocate, stream: int) -> None:
        key = work.plan, work.profile
        with self._scratch.lock:
            self._scratch.follow(stream)
            try:
                if key not in self._by_profile:
                    self._by_profile[key] = _ProfileContext(*key)
                held = self._by_profile[key]
                if held.is_spent:
                    self._in_thread(work, lambda: held.renew(self._scratch, stream))
                context = held.context
                assert context is not None
                changes = context.shape_changes
                shapes = context.set_shapes(work.shapes)
                if sized_by_data.has_unknown_size(shapes):
                    inputs = [a or self._spare(work, i) for i, a in enumerate(inputs)]
                    return sized_by_data.run(context, work, inputs, allocate, stream)
                addresses = [*inputs, *allocate(shapes)]
                context.set_addresses([a or self._spare(work, i) for i, a in enumerate(addresses)])
                if context.shape_changes == changes:
                    context.enqueue(stream)
                else:
                    held.note(work.shapes)
                    self._in_thread(work, lambda: context.enqueue(stream))
            finally:
                self._scratch.mark(stream)

    def forget(self, plan: Plan) -> None:
        with self._scratch.lock:
            self._scratch.wait()
            self._by_profile = {
                key: held for key, held in self._by_profile.items() if key[0] is not plan
            }

    def _in_thread(self, work: Work, step: Callable[[], None]) -> None:
        def on_gpu() -> None:
            with work.plan.gpu:
                step()

        self._thread.run(on_gpu)

    def _spare(self, work: Work, slot: int) -> int:
        """torch gives an empty tensor no address, and TensorRT wants one."""
        if slot not in self._spares:
            self._spares[slot] = cuda.Buffer(work.plan.gpu, 0)
        return self._spares[slot].address


class _ProfileContext:
    """One profile's contexts, each of which takes over the kernels of the one before."""

    def __init__(self, plan: Plan, profile: int) -> None:
        self.context: Context | None = None
        # Those that the kernel cache has seen.
        self.shapes: set[tuple[Shape, ...]] = set()
        self._plan, self._profile = plan, profile
        self._kernels = plan.kernel_cache
        self._generation = 0
        self._races = plan.library.quirks.has(Fault.RACING_CONTEXTS)
        self._grows = plan.library.quirks.has(Fault.GROWING_CONTEXTS)
        layers = max(plan.engine.num_layers // plan.engine.num_optimization_profiles, 1)
        self._life = min(_LONGEST_LIFE, _MOST_LAYER_CHANGES // layers) if self._grows else math.inf

    @property
    def is_spent(self) -> bool:
        is_first = self._generation == 1 and (self._races or self._grows)
        life, context = _FIRST_LIFE if is_first else self._life, self.context
        return not context or context.shape_changes >= life or len(self.shapes) >= _MOST_SHAPES

    def note(self, shapes: tuple[Shape, ...]) -> None:
        if self._grows:
            self.shapes.add(shapes)

    def renew(self, scratch: Scratch, stream: int) -> None:
        if self.context is not None:
            scratch.wait()
            self.context = None
        # The plan's own cache lives as long as the engine, so it must not be the one that grows.
        if self._generation == 1 or len(self.shapes) >= _MOST_SHAPES:
            self._kernels = self._plan.copy_of_kernels(self._kernels)
            self.shapes.clear()
        with _one_core() if self._generation and self._races else contextlib.nullcontext():
            self.context = Context(
                self._plan,
                self._profile,
                scratch.buffer,
                stream,
                specialise=False,
                kernels=self._kernels,
            )
        self._generation += 1


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    """For the threads that a context starts, which race at a change of shape if run at once.

    The core is drawn by lot: a process id is the same in every container of a host.
    """
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [random.SystemRandom().choice(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
