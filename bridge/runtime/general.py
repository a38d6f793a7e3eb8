"""Runs the shapes that have no CUDA graph, on one context for each profile."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bridge.runtime import cuda
from bridge.runtime.one_thread import OneThread
from bridge.runtime.plan import Context, Plan
from bridge.runtime.scratch import Scratch
from bridge.runtime.work import Allocate, Work


class GeneralContexts:
    """All lanes share these, since each context costs host memory; see `Library.context_life`."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._contexts: dict[tuple[Plan, int], Context] = {}
        self._spares: dict[int, cuda.Buffer] = {}
        self._thread = OneThread()

    def run(self, work: Work, inputs: Sequence[int], allocate: Allocate, stream: int) -> None:
        key = work.plan, work.profile
        with self._scratch.lock:
            self._scratch.follow(stream)
            try:
                if key not in self._contexts or self._contexts[key].is_spent:
                    self._in_thread(work, lambda: self._renew(work, stream))
                context = self._contexts[key]
                changes = context.shape_changes
                addresses = [*inputs, *allocate(context.set_shapes(work.shapes))]
                context.set_addresses([a or self._spare(work, i) for i, a in enumerate(addresses)])
                if context.shape_changes == changes:
                    context.enqueue(stream)
                else:
                    self._in_thread(work, lambda: context.enqueue(stream))
            finally:
                self._scratch.mark(stream)

    def _renew(self, work: Work, stream: int) -> None:
        key = work.plan, work.profile
        if key in self._contexts:
            self._scratch.wait()
            del self._contexts[key]
        self._contexts[key] = Context(*key, self._scratch.buffer, stream, specialise=False)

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
