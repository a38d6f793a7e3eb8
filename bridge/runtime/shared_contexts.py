"""Runs the shapes that have no CUDA graph, on one context for each profile.

docs/performance.md gives the faults of TensorRT-RTX 1.5 that the renewals here work around.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from bridge.runtime import cuda
from bridge.runtime.one_thread import OneThread
from bridge.runtime.plan import Context, Plan, Shape
from bridge.runtime.scratch import Scratch
from bridge.runtime.work import Allocate, Work

# The first shapes need the most kernels, so the first context compiles on every core.
_FIRST_LIFE = 8
# A kernel cache keeps 60 KB for each kind of product at each shape. A copy has the kernels alone.
_MOST_SHAPES = 4096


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
                addresses = [*inputs, *allocate(context.set_shapes(work.shapes))]
                context.set_addresses([a or self._spare(work, i) for i, a in enumerate(addresses)])
                if context.shape_changes == changes:
                    context.enqueue(stream)
                else:
                    held.shapes.add(work.shapes)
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

    @property
    def is_spent(self) -> bool:
        life = _FIRST_LIFE if self._generation == 1 else self._plan.context_life
        context = self.context
        return not context or context.shape_changes >= life or len(self.shapes) >= _MOST_SHAPES

    def renew(self, scratch: Scratch, stream: int) -> None:
        if self.context is not None:
            scratch.wait()
            self.context = None
        # The plan's own cache lives as long as the engine, so it must not be the one that grows.
        if self._generation == 1 or len(self.shapes) >= _MOST_SHAPES:
            self._kernels = self._plan.copy_of_kernels(self._kernels)
            self.shapes.clear()
        with _one_core() if self._generation else contextlib.nullcontext():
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
    """For the threads that a context starts, which race at a change of shape if run at once."""
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [allowed[os.getpid() % len(allowed)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
