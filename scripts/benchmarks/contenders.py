"""The ways to run a model that `speed` compares. Each prepares, and then offers calls to time."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import benchmarks as suite
import torch
from stock import StockEngine
from timing import captured

Call = Callable[[], Any]
# (column, index of the point, what makes the call). It is made just before it is timed.
Offers = Iterator[tuple[str, int, Callable[[], Call]]]


@dataclass
class Subject:
    """One model of the suite, alike in every process."""

    name: str

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.case = getattr(suite, self.name)()
        self.model = self.case.model.eval().cuda()
        self.points = suite.TIMED_AT[self.name]
        self.inputs = [self._on_gpu(sizes) for sizes in self.points]
        self.example = self._on_gpu(self.case.points()[0])

    def in_half(
        self,
    ) -> tuple[torch.nn.Module, list[tuple[torch.Tensor, ...]], tuple[torch.Tensor, ...]]:
        """The model, the timed inputs and the example, for contenders that do not convert them."""
        model = copy.deepcopy(self.model).half()
        return model, list(map(halved, self.inputs)), halved(self.example)

    def convert(self, profiles: Sequence[Any], **options: Any) -> Any:
        import bridge

        return bridge.export_and_build(
            self.model,
            self.example,
            dynamic_shapes=self.case.axes,
            profiles=list(profiles),
            precision="fp16",
            options=bridge.Options(**options),
        )

    def stock(self) -> tuple[StockEngine, list[tuple[torch.Tensor, ...]]]:
        model, inputs, example = self.in_half()
        with tempfile.TemporaryDirectory() as folder:
            return StockEngine(
                model, example, self.case.axes, self.case.ranges, Path(folder)
            ), inputs

    def _on_gpu(self, sizes: dict[str, int]) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.cuda() for tensor in self.case.inputs(**sizes))


def halved(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.half() if tensor.is_floating_point() else tensor for tensor in tensors)


def _warm(
    column: str, function: Callable[..., Any], inputs: Sequence[Sequence[torch.Tensor]]
) -> Offers:
    for index, tensors in enumerate(inputs):
        call = partial(function, *tensors)
        for _ in range(4):
            call()
        yield column, index, lambda call=call: call


def pytorch(subject: Subject) -> Offers:
    model, inputs, _ = subject.in_half()
    yield from _warm("eager", model, inputs)
    yield from _warm(
        "torch.compile", torch.compile(model, mode="reduce-overhead", dynamic=False), inputs
    )
    for index, tensors in enumerate(inputs):
        yield "eager + graph", index, partial(captured, partial(model, *tensors))


def stock(subject: Subject) -> Offers:
    engine, inputs = subject.stock()
    calls = [engine.bind(tensors) for tensors in inputs]
    engine.settle()
    for index, call in enumerate(calls):
        yield "stock", index, lambda call=call: call
    # An engine with a loop cannot be captured.
    for index, call in enumerate(() if isinstance(subject.model, torch.nn.RNNBase) else calls):
        yield "stock + graph", index, partial(captured, call)


def peer_compiled(model: torch.nn.Module, example: tuple[torch.Tensor, ...], case: Any) -> Any:
    import torch_tensorrt as peer

    ranges, axes = case.ranges, case.axes
    dims = {
        name: torch.export.Dim(name, min=low, max=high) for name, (low, _, high) in ranges.items()
    }
    dynamic = tuple({axis: dims[name] for axis, name in own.items()} for own in axes)
    specs = []
    for tensor, own in zip(example, axes, strict=True):
        spans = [ranges[own[a]] if a in own else (n,) * 3 for a, n in enumerate(tensor.shape)]
        low, opt, high = zip(*spans, strict=True)
        specs.append(peer.Input(min_shape=low, opt_shape=opt, max_shape=high, dtype=tensor.dtype))
    program = torch.export.export(
        model, example, dynamic_shapes=dynamic, prefer_deferred_runtime_asserts_over_guards=True
    )
    return peer.dynamo.compile(program, arg_inputs=specs, min_block_size=1)


def torch_tensorrt(subject: Subject) -> Offers:
    """`speed` keeps the better of the two times offered for each point."""
    import torch_tensorrt as peer

    model, inputs, example = subject.in_half()
    compiled = peer_compiled(model, example, subject.case)
    yield from _warm("Torch-TensorRT", compiled, inputs)

    def with_graphs(tensors: Sequence[torch.Tensor]) -> Call:
        # Never left: these come last, and the process ends after them.
        return partial(peer.runtime.enable_cudagraphs(compiled).__enter__(), *tensors)

    for index, tensors in enumerate(inputs):
        yield "Torch-TensorRT", index, partial(with_graphs, tensors)


def ours(subject: Subject) -> Offers:
    engine = subject.convert([subject.case.ranges, *subject.points], cache=False, buckets=False)
    print(engine.report, flush=True)
    yield from _warm("onnx-bridge", engine, subject.inputs)


def ours_unpinned(subject: Subject) -> Offers:
    engine = subject.convert([subject.case.ranges], cache=False, verify=False)
    yield from _warm("onnx-bridge, no pins", engine, subject.inputs)


CONTENDERS = {each.__name__: each for each in (ours, pytorch, stock, torch_tensorrt, ours_unpinned)}
