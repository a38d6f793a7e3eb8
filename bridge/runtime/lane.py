"""What one running call needs for itself: scratch memory, contexts, and CUDA graphs."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from cuda.bindings import driver

from bridge.runtime import cuda
from bridge.runtime.bound import BoundCall
from bridge.runtime.plan import Context, Shape, TensorRTError
from bridge.runtime.scratch import Scratch
from bridge.runtime.shared_contexts import SharedContexts
from bridge.runtime.sized_by_data import has_unknown_size
from bridge.runtime.work import Allocate, Work
from bridge.trt.gpus import OutOfMemoryError
from graph_fixes.quirks import Fault

# Counts are halved after this many calls that found no graph, so that old habits fade.
_AGEING = 1024
# To take a graph's place, a shape must come this many times as often. Capturing is slow, and
# shapes that are equally frequent must not keep replacing each other.
_TAKEOVER = 8
# A shape must come once more for every so many other shapes that are waiting for a graph.
_CROWD = 8


class _NoReplayError(Exception):
    """An output's size depends on the data, so no buffer can be made for it ahead."""


class Replay:
    """A bound call on buffers of its own. Callers' tensors move; a graph's addresses cannot."""

    def __init__(
        self, work: Work, scratch: cuda.Buffer, own_stream: cuda.Stream, stream: int
    ) -> None:
        context = Context(work.plan, work.profile, scratch, stream, specialise=True)
        self.uses = 0
        self._shapes = context.set_shapes(work.shapes)
        if has_unknown_size(self._shapes):
            raise _NoReplayError
        self._inputs = [cuda.Buffer(work.plan.gpu, size) for size in work.input_bytes]
        self._outputs = [
            cuda.Buffer(work.plan.gpu, size) for size in work.output_bytes(self._shapes)
        ]
        buffers = [*self._inputs, *self._outputs]
        self.call = BoundCall(context, [buffer.address for buffer in buffers], own_stream, buffers)

    def run(self, inputs: Sequence[int], allocate: Allocate, stream: int) -> None:
        self.uses += 1
        copy, check = driver.cuMemcpyDtoDAsync, cuda.check
        for buffer, address in zip(self._inputs, inputs, strict=True):
            check(copy(buffer.pointer, address, buffer.size, stream))
        self.call.enqueue(stream)
        # After the launch, so that the GPU works meanwhile.
        for buffer, address in zip(self._outputs, allocate(self._shapes), strict=True):
            check(copy(address, buffer.pointer, buffer.size, stream))


class Lane:
    """Its contexts share one scratch buffer, so its work runs strictly in order."""

    def __init__(
        self,
        gpu: cuda.Device,
        scratch_size: Callable[[], int],
        max_graphs: int,
        first: Lane | None = None,
    ) -> None:
        """Shapes with no graph run in the scratch memory of the engine's `first` lane."""
        self.own_stream = cuda.Stream(gpu)
        self.replays: dict[tuple[Shape, ...], Replay] = {}
        self._gpu = gpu
        self._max_graphs = max_graphs
        self._scratch = Scratch(gpu, scratch_size)
        self._shared: SharedContexts = first._shared if first else SharedContexts(self._scratch)
        self._sightings: collections.Counter[tuple[Shape, ...]] = collections.Counter()
        self._misses = 0
        self._staging: dict[int, cuda.Buffer] = {}

    def follow(self, stream: int) -> None:
        with self._scratch.lock:
            self._scratch.follow(stream)

    def run(self, work: Work, inputs: Sequence[int], allocate: Allocate, stream: int) -> None:
        scratch = self._scratch
        with scratch.lock:
            scratch.follow(stream)
            try:
                replay = self.replays.get(work.shapes) or self._new_replay(work, stream)
                if replay is None:
                    self._shared.run(work, inputs, allocate, stream)
                else:
                    replay.run(inputs, allocate, stream)
            except TensorRTError:
                if not work.plan.library.quirks.has(Fault.RACING_CONTEXTS):
                    raise
                self._run_afresh(work, inputs, allocate, stream)
            finally:
                scratch.mark(stream)

    def staging(self, slot: int, size: int) -> int:
        """The address of GPU memory for one tensor of a host caller."""
        if slot not in self._staging or self._staging[slot].size < size:
            self._staging[slot] = cuda.Buffer(self._gpu, size)
        return self._staging[slot].address

    def forget_shapes(self) -> None:
        self._sightings.clear()

    def wait(self) -> None:
        self._scratch.wait()

    def _run_afresh(
        self, work: Work, inputs: Sequence[int], allocate: Allocate, stream: int
    ) -> None:
        """Now and then a context fails at a new shape, and then at every later one."""
        self._scratch.mark(stream)
        self.wait()
        self.replays.pop(work.shapes, None)
        work.plan.restore_kernels()
        self._shared.forget(work.plan)
        self._shared.run(work, inputs, allocate, stream)

    def _new_replay(self, work: Work, stream: int) -> Replay | None:
        if not self._max_graphs:
            return None
        self._count_miss(work)
        seen = self._sightings[work.shapes]
        # Among very many shapes, some come twice by chance; compiling for those never pays.
        if seen < 2 + len(self._sightings) // _CROWD and not work.is_opt:
            return None
        if len(self.replays) >= self._max_graphs:
            rarest = min(self.replays, key=lambda shapes: self.replays[shapes].uses)
            if seen < _TAKEOVER * (self.replays[rarest].uses + 2):
                return None
            self.wait()
            del self.replays[rarest]
        try:
            replay = Replay(work, self._scratch.buffer, self.own_stream, stream)
        except (OutOfMemoryError, _NoReplayError):  # The shape can run without buffers of its own.
            self._max_graphs = len(self.replays)
            return None
        self.replays[work.shapes] = replay
        replay.uses = self._sightings.pop(work.shapes)
        return replay

    def _count_miss(self, work: Work) -> None:
        self._misses += 1
        if self._misses % _AGEING == 0:
            self._sightings = +collections.Counter(
                {key: n // 2 for key, n in self._sightings.items()}
            )
            for replay in self.replays.values():
                replay.uses //= 2
        self._sightings[work.shapes] += 1
