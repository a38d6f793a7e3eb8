"""Our engine as a Polygraphy runner."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.datatype import DataType

from bridge import bundle, shapes
from bridge.diagnose.tensor_files import Feed
from bridge.runtime import Engine, arrays
from bridge.signature import Input


class FlatRunner(BaseRunner):
    """Polygraphy's interface over a function from a list of arrays to arrays by name."""

    inputs: Sequence[Input]
    # A value for each size, at which Polygraphy's data loader makes its inputs.
    least: Mapping[str, int] | None = None

    def run(self, inputs: list[Any]) -> Feed:
        raise NotImplementedError

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for spec in self.inputs:
            least = [shapes.evaluate(d, self.least) for d in spec.shape] if self.least else None
            metadata.add(spec.name, getattr(DataType, spec.dtype.upper()), spec.shape, least)
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> Feed:
        inputs = [arrays.to_numpy(feed_dict[spec.name]) for spec in self.inputs]
        start = time.perf_counter()
        outputs = self.run(inputs)
        self.inference_time = time.perf_counter() - start
        return outputs


class EngineRunner(FlatRunner):
    """An engine, which stays open; or a bundle, which is open while the runner is active."""

    def __init__(
        self,
        engine: Engine | str | os.PathLike[str],
        backend: str = "tensorrt",
        name: str | None = None,
    ) -> None:
        super().__init__(name, prefix="onnx-bridge")
        self._source = engine
        self._backend = backend

    def activate_impl(self) -> None:
        source = self._source
        self._engine = source if isinstance(source, Engine) else bundle.load(source, self._backend)
        self.inputs = self._engine.signature.inputs
        self.least = {name: span[0] for name, span in self._engine.profiles[0].ranges.items()}

    def run(self, inputs: list[Any]) -> Feed:
        names = (spec.name for spec in self._engine.signature.outputs)
        return dict(zip(names, self._engine.run(inputs), strict=True))

    def deactivate_impl(self) -> None:
        if self._engine is not self._source:
            self._engine.close()
        del self._engine
