"""The stock route: torch.onnx.export with defaults, TensorRT's parser, one profile, plain calls."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bridge import trt
from bridge.report.progress import quiet

Axes = Sequence[Mapping[int, str]]
Ranges = Mapping[str, tuple[int, int, int]]

# TensorRT-RTX compiles kernels for a new shape in the background, which must not count against it.
_SETTLING_SECONDS = 5


class StockEngine:
    def __init__(
        self,
        model: torch.nn.Module,
        example: tuple[torch.Tensor, ...],
        axes: Axes,
        ranges: Ranges,
        folder: Path,
    ) -> None:
        path = folder / "stock.onnx"
        with quiet():
            _export(model, example, axes, path)
        library = trt.library(trt.choose())
        builder = library.api.Builder(library.logger)
        network = library.create_network(builder)
        parser = library.api.OnnxParser(network, library.logger)
        if not parser.parse_from_file(str(path)):
            raise RuntimeError(parser.get_error(0).desc())
        profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        for index, (tensor, names) in enumerate(zip(example, axes, strict=True)):
            spans = [
                ranges[names[a]] if a in names else (n,) * 3 for a, n in enumerate(tensor.shape)
            ]
            profile.set_shape(network.get_input(index).name, *zip(*spans, strict=True))
        config.add_optimization_profile(profile)
        self._engine = library.runtime.deserialize_cuda_engine(
            builder.build_serialized_network(network, config)
        )
        self._types = {library.api.float16: torch.float16, library.api.float32: torch.float32}
        self._stream = torch.cuda.Stream()
        self._calls: list[Callable[[], Any]] = []

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """A call on a context of its own, with shapes, addresses and outputs set beforehand."""
        context, names = self._engine.create_execution_context(), list(self._engine)
        for name, tensor in zip(names, inputs, strict=False):
            context.set_input_shape(name, tuple(tensor.shape))
        outputs = [
            torch.empty(
                tuple(context.get_tensor_shape(name)),
                dtype=self._types[self._engine.get_tensor_dtype(name)],
                device="cuda",
            )
            for name in names[len(inputs) :]
        ]
        for name, tensor in zip(names, [*inputs, *outputs], strict=True):
            context.set_tensor_address(name, tensor.data_ptr())
        own_stream = self._stream.cuda_stream
        torch.cuda.synchronize()

        def call(held: object = inputs) -> list[torch.Tensor]:
            # Never the default stream, on which TensorRT synchronises more.
            stream = torch._C._cuda_getCurrentRawStream(0) or own_stream
            if not context.execute_async_v3(stream):
                raise RuntimeError("TensorRT could not run the engine.")
            return outputs

        call()
        torch.cuda.synchronize()
        self._calls.append(call)
        return call

    def serving(self) -> Callable[..., list[torch.Tensor]]:
        """One context for any shapes, on a stream of its own that the caller must wait for."""
        context, names = self._engine.create_execution_context(), list(self._engine)
        types = [self._types.get(self._engine.get_tensor_dtype(name)) for name in names]

        def call(*inputs: torch.Tensor) -> list[torch.Tensor]:
            for name, tensor in zip(names, inputs, strict=False):
                context.set_input_shape(name, tuple(tensor.shape))
            outputs = [
                torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device="cuda")
                for name, dtype in list(zip(names, types, strict=True))[len(inputs) :]
            ]
            for name, tensor in zip(names, [*inputs, *outputs], strict=True):
                context.set_tensor_address(name, tensor.data_ptr())
            if not context.execute_async_v3(self._stream.cuda_stream):
                raise RuntimeError("TensorRT could not run the engine.")
            return outputs

        return call

    def settle(self) -> None:
        time.sleep(_SETTLING_SECONDS)
        for call in self._calls:
            call()
        torch.cuda.synchronize()


def _export(
    model: torch.nn.Module, example: tuple[torch.Tensor, ...], axes: Axes, path: Path
) -> None:
    if isinstance(model, torch.nn.RNNBase):  # The dynamo exporter fails on a dynamic length.
        names = [f"input_{index}" for index in range(len(example))]
        dynamic = dict(zip(names, axes, strict=True))
        torch.onnx.export(
            model, example, path, dynamo=False, input_names=names, dynamic_axes=dynamic
        )
    else:
        torch.onnx.export(
            model, example, path, dynamo=True, dynamic_shapes=tuple(axes), verbose=False
        )
