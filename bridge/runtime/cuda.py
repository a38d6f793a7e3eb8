"""The few CUDA driver calls that the runtime makes, with errors raised and resources owned."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from bridge.trt import gpus
from bridge.trt.gpus import SUCCESS, check

device_count = gpus.count
# The null, legacy and per-thread default streams.
DEFAULT_STREAMS = (0, 1, 2)


def describe(index: int) -> str:
    """The GPU's name. Unlike `device`, this takes none of its memory."""
    return gpus.describe(index).name


@functools.cache
def device(index: int) -> Device:
    return Device(index)


class Device:
    """A GPU's primary context, which torch shares. `with device:` makes it the thread's own."""

    def __init__(self, index: int) -> None:
        described = gpus.describe(index)
        self.index, self.name, self.capability = index, described.name, described.capability
        self.context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))

    def __enter__(self) -> Device:
        check(driver.cuCtxPushCurrent(self.context))
        return self

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def own(self, owner: object, destroy: Callable[[Any], Any], handle: Any) -> None:
        """Destroy `handle` when `owner` is collected. At exit the driver frees everything."""

        def release() -> None:
            with self:
                destroy(handle)

        weakref.finalize(owner, release).atexit = False


class Buffer:
    """GPU memory. Freeing it waits for the work that is already queued."""

    def __init__(self, gpu: Device, size: int) -> None:
        self.size = size
        # TensorRT wants an address even for an empty tensor.
        self.pointer = check(driver.cuMemAlloc(max(size, 1)))
        self.address = int(self.pointer)
        gpu.own(self, driver.cuMemFree, self.pointer)


class Stream:
    """A stream of our own, which does not wait for the default stream."""

    def __init__(self, gpu: Device) -> None:
        handle = check(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.handle = int(handle)
        gpu.own(self, driver.cuStreamDestroy, handle)


class Event:
    def __init__(self, gpu: Device) -> None:
        self.handle = check(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        gpu.own(self, driver.cuEventDestroy, self.handle)


class Detour:
    """Runs work on a stream of our own, in its place in the order of another."""

    def __init__(self, gpu: Device) -> None:
        self._stream, self._event = Stream(gpu), Event(gpu)

    def run(self, stream: int, enqueue: Callable[[int], bool]) -> bool:
        self._join(stream, self._stream.handle)
        try:
            return enqueue(self._stream.handle)
        finally:
            self._join(self._stream.handle, stream)

    def _join(self, first: int, then: int) -> None:
        check(driver.cuEventRecord(self._event.handle, first))
        check(driver.cuStreamWaitEvent(then, self._event.handle, 0))


class Graph:
    def __init__(self, gpu: Device, executable: Any) -> None:
        self.handle = executable
        gpu.own(self, driver.cuGraphExecDestroy, executable)


def capture(gpu: Device, stream: Stream, enqueue: Callable[[int], bool]) -> Graph | None:
    """What `enqueue` puts on `stream`, as a graph; None if it cannot be captured. Nothing runs."""
    # Relaxed, so that other threads, and the garbage collector in this one, may allocate and free.
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    check(driver.cuStreamBeginCapture(stream.handle, mode))
    try:
        was_enqueued = enqueue(stream.handle)
    finally:
        status, graph = driver.cuStreamEndCapture(stream.handle)
    if status != SUCCESS:
        return None
    status, executable = driver.cuGraphInstantiate(graph, 0) if was_enqueued else (None, None)
    driver.cuGraphDestroy(graph)
    return Graph(gpu, executable) if status == SUCCESS else None
