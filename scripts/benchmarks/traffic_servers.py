"""The ways to serve a stream that `traffic` compares."""

from __future__ import annotations

import bisect
import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

import benchmarks as suite
import torch
from contenders import halved, peer_compiled
from stock import StockEngine
from timing import captured

import bridge

REQUESTS = 1000
Tensors = tuple[torch.Tensor, ...]
# From a request to the call that is timed.
Server = Callable[[dict[str, int], Tensors], Callable[[], Any]]


@dataclass
class Stream:
    """Alike in every process."""

    name: str
    folder: Path

    @cached_property
    def case(self) -> Any:
        torch.manual_seed(0)
        return getattr(suite, self.model_name)()

    @property
    def model_name(self) -> str:
        return suite.STREAMS[self.name][0]

    def bundle(self, *, buckets: bool) -> Path:
        return self.folder / f"{self.model_name}-{'buckets' if buckets else 'exact'}"

    def requests(self) -> Iterator[tuple[dict[str, int], Tensors]]:
        draw, case = Random(1), self.case
        torch.manual_seed(1)
        for sizes in (suite.STREAMS[self.name][1](draw) for _ in range(REQUESTS)):
            yield sizes, self.inputs(sizes, case)

    def inputs(self, sizes: dict[str, int], case: Any) -> Tensors:
        with torch.device("cuda"):
            return case.inputs(**sizes)

    def in_half(self) -> tuple[torch.nn.Module, Tensors]:
        example = self.inputs(self.case.points()[0], self.case)
        return self.case.model.eval().half().cuda(), halved(example)


def _of_half(function: Callable[..., Any], example: Tensors) -> Server:
    function(*example)
    return lambda _, inputs: partial(function, *halved(inputs))


def loaded(stream: Stream, *, buckets: bool) -> Server:
    engine = bridge.load(stream.bundle(buckets=buckets))
    return lambda _, inputs: partial(engine, *inputs)


def eager(stream: Stream) -> Server:
    return _of_half(*stream.in_half())


def compiled(stream: Stream) -> Server:
    """It specialises a size of 1, so that is compiled ahead too."""
    model, example = stream.in_half()
    function = torch.compile(model, dynamic=True)
    if "batch" in stream.case.ranges:
        function(*(tensor[:1].clone() for tensor in example))
    return _of_half(function, example)


def hand_buckets(stream: Stream) -> Server | None:
    """A replay alone is timed: no padding, and no copy. Its result is not the request's."""
    (model, _), ranges = stream.in_half(), stream.case.ranges
    if not ranges.keys() <= suite.HAND_BUCKETS.keys():
        return None
    steps = {
        name: sorted({high, *(step for step in suite.HAND_BUCKETS[name] if step < high)})
        for name, (_, _, high) in ranges.items()
    }
    # The rival at its best: cuDNN picks its kernels by timing them, and images lie as it likes.
    torch.backends.cudnn.benchmark = True
    model.to(memory_format=torch.channels_last)
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    for room in reversed(list(itertools.product(*steps.values()))):
        inputs = halved(stream.inputs(dict(zip(steps, room, strict=True)), stream.case))
        inputs = tuple(
            x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs
        )
        graphs[room] = captured(partial(model, *inputs), pool), inputs

    def serve(sizes: dict[str, int], _: Tensors) -> Callable[[], Any]:
        sizes = stream.case.points()[0] | sizes
        return graphs[tuple(s[bisect.bisect_left(s, sizes[n])] for n, s in steps.items())][0]

    return serve


def stock(stream: Stream) -> Server:
    model, example = stream.in_half()
    with tempfile.TemporaryDirectory() as folder:
        engine = StockEngine(model, example, stream.case.axes, stream.case.ranges, Path(folder))
    model.cpu()
    return _of_half(engine.serving(), example)


def torch_tensorrt(stream: Stream) -> Server:
    model, example = stream.in_half()
    return _of_half(peer_compiled(model, example, stream.case), example)


RIVALS: dict[str, Callable[[Stream], Server | None]] = {
    "hand buckets": hand_buckets,
    "eager": eager,
    "torch.compile": compiled,
    "stock": stock,
    "Torch-TensorRT": torch_tensorrt,
}
