"""A call whose shapes and addresses never change, and which can therefore be a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence

from cuda.bindings import driver

from bridge.runtime import cuda
from bridge.runtime.plan import Context

_CAPTURE_TRIES = 8


class BoundCall:
    """The first launch is a plain one, after which it is captured; later ones replay that.

    A graph freezes the state of its context, so the context serves this call alone.
    """

    def __init__(
        self, context: Context, addresses: Sequence[int], own_stream: cuda.Stream, owned: object
    ) -> None:
        context.set_addresses(addresses)
        self.graph: cuda.Graph | None = None
        self._context = context
        self._own_stream = own_stream
        self._is_first = True
        # The memory behind the addresses.
        self._owned = owned

    def launch(self, stream: int | None = None) -> None:
        """Queue the call on a CUDA stream; by default on torch's current one."""
        with self._context.plan.gpu as gpu:
            if stream is None:
                import torch

                stream = torch.cuda.current_stream(gpu.index).cuda_stream
            self.enqueue(stream)

    def make_ready(self, *, with_graph: bool) -> None:
        """Run once and capture now, so that no later launch has anything left to prepare."""
        self._is_first = False
        self._context.enqueue(self._own_stream.handle)
        cuda.check(driver.cuStreamSynchronize(self._own_stream.handle))
        # Another thread spoils a capture by waiting for the whole GPU.
        for _ in range(_CAPTURE_TRIES if with_graph else 0):
            if self.graph is None and self._context.can_capture(self._own_stream.handle):
                self._capture()
        if self.graph is not None:
            # A graph's first launch uploads it, which takes milliseconds for a long loop.
            self.enqueue(self._own_stream.handle)
            cuda.check(driver.cuStreamSynchronize(self._own_stream.handle))

    def enqueue(self, stream: int) -> None:
        """As `launch`, for a thread that has made the GPU current."""
        if self.graph is not None:
            cuda.check(driver.cuGraphLaunch(self.graph.handle, stream))
            return
        self._context.enqueue(stream)
        if self._is_first:
            self._is_first = False
            # TensorRT does its one-time work in the first run, which a graph must not hold.
            cuda.check(driver.cuStreamSynchronize(stream))
            self._capture()

    def _capture(self) -> None:
        native, plan = self._context.native, self._context.plan
        with plan.library.lock:
            if self._context.can_capture(self._own_stream.handle):
                self.graph = cuda.capture(plan.gpu, self._own_stream, native.execute_async_v3)
            # Loops and conditionals cannot be captured; TensorRT's complaint is then no error.
            plan.library.take_errors()
