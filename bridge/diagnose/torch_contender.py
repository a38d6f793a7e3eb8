"""A PyTorch model as one side of a comparison."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from bridge import trt
from bridge.diagnose.contender import Contender, graph_feed
from bridge.diagnose.graph import ONNXRUNTIME, Graph
from bridge.diagnose.tensor_files import Feed
from bridge.diagnose.torch_runner import TorchRunner
from bridge.errors import UsageError
from bridge.export import Request, export, programs
from bridge.options import Options
from bridge.report.progress import quiet
from bridge.runtime import arrays

_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class TorchModel(Contender):
    runtime = "pytorch"

    def __init__(self, source: Any, options: Options) -> None:
        self._options = options
        self._files = [source] if isinstance(source, Path) else []
        self._call: tuple[Any, Any] | None = None
        if isinstance(source, TorchRunner):
            name, source, self._call = source.name, source.model, (source.args, source.kwargs)
        elif isinstance(source, Path):
            name, source = str(source), programs.load_program(source)
        else:
            name = type(source).__name__
        super().__init__(name)
        if isinstance(source, torch.export.ExportedProgram) and self._call is None:
            self._call = source.example_inputs
        self._source, self._module = source, programs.as_module(source)
        types = {parameter.dtype for parameter in self._module.parameters()}
        self.precision = next((_HALVES[dtype] for dtype in _HALVES if dtype in types), "fp32")
        if self._call is not None:
            self._take_example(*self._call)

    def _take_example(self, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        self._call = args, kwargs
        self._runner = TorchRunner(self._module, args, kwargs, self.name)
        self.inputs = self._runner.inputs

    def files(self) -> list[Path]:
        return self._files

    def examples(self) -> list[Feed]:
        return [] if self._runner is None else [self._runner.example]

    def fitted(self, feed: Feed) -> Feed:
        twin = self.twin and self.twin.signature
        if twin and twin.own_inputs != twin.inputs:
            raise UsageError(
                f"{self.name} keeps state or draws random numbers, so no two runs of it agree.",
                "Compare the bundle with BUNDLE@onnxruntime, or run onnx-bridge verify, which has "
                "PyTorch's results for the same state and noise.",
            )
        if self._call is None:
            self._take_example(*self._call_for(feed))
        return super().fitted(feed)

    def graph(self, feed: Feed) -> Graph:
        """Its export, with no pass. The twin's dynamic sizes give the tensors the twin's names."""
        feed = self.fitted(feed)
        args, kwargs = self._runner.call.with_tensors(list(map(self._tensor, feed.values())))
        dynamic = profiles = None
        twin = self.twin and self.twin.signature
        if self.twin and twin and [spec.name for spec in twin.inputs] == list(feed):
            axes = [dict(enumerate(spec.shape)) for spec in twin.inputs]
            positions = {name: index for index, name in enumerate(feed)}
            trees = twin.arguments.items()
            dynamic = {name: tree.builder(positions)(axes) for name, tree in trees if tree.names()}
            profiles = [dict(profile.ranges) for profile in self.twin.profiles]
        opset = trt.library(trt.choose(self._options.library)).opset
        with quiet():
            exported = export(self._source, Request(tuple(args), kwargs, dynamic, profiles, opset))
        return Graph(exported.model, ONNXRUNTIME, graph_feed(feed, exported.signature.inputs))

    def _call_for(self, feed: Feed) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Nested as the twin's call is; else by name if `forward` has these, and else in order."""
        tensors = {name: self._tensor(array) for name, array in feed.items()}
        if self.twin and (signature := self.twin.signature):
            flat = list(map(self._tensor, self.twin.fitted(feed).values()))
            positions = {spec.name: index for index, spec in enumerate(signature.inputs)}
            tensors = {n: tree.builder(positions)(flat) for n, tree in signature.arguments.items()}
        elif own := [p.dtype for p in self._module.parameters() if p.is_floating_point()]:
            tensors = {n: t.to(own[0]) if t.is_floating_point() else t for n, t in tensors.items()}
        parameters = list(inspect.signature(self._module.forward).parameters)
        is_named = set(tensors) <= set(parameters)
        return ((), tensors) if is_named else (tuple(tensors.values()), {})

    def _tensor(self, array: Any) -> torch.Tensor:
        device = next((parameter.device for parameter in self._module.parameters()), "cpu")
        return arrays.to_torch(array.copy(), device)
