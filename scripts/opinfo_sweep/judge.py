"""Converts samples, many at a time, and compares what the graph or engine gives with PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import bridge
import graph_fixes
from bridge import cache, export, fix
from bridge.precision import has_bfloat16
from bridge.runtime import OnnxRuntimeBackend
from opinfo_sweep import values
from opinfo_sweep.comparison import difference
from opinfo_sweep.records import Job, Key, Result, Settings
from opinfo_sweep.samples import Sample, Together, index_at, samples_of

# How much of a result's largest entry its sums may lose. A GPU rounds the operands of products.
_ROUNDING = {"onnxruntime": 1e-5, "build": 1e-5, "gpu": 2e-3}
_BUILD_SECONDS = 40


class LostGpuError(Exception):
    """After a fault on the GPU, no later call of that process works."""


@dataclasses.dataclass
class Judge:
    settings: Settings
    # Told of the samples of each conversion before it starts.
    announce: Callable[[list[Key]], None]

    def results(self, job: Job) -> Iterator[Result]:
        batch: list[Sample] = []
        for unit in job.units:
            for sample in samples_of(*unit, self.settings):
                if sample.key in job.done:
                    continue
                if reason := _left_out(sample):
                    yield Result(sample.key, "left out", reason)
                elif sample.key in job.suspects:
                    yield from self._together([sample])
                else:
                    batch.append(sample)
                if len(batch) == self.settings.batch:
                    yield from self._together(batch)
                    batch = []
        yield from self._together(batch)

    def _together(self, batch: Sequence[Sample]) -> Iterator[Result]:
        while batch:
            self.announce([sample.key for sample in batch])
            try:
                with self._converted(batch) as engine:
                    found = self._compared(batch, engine)
            except Exception as error:
                if any(word in str(error).lower() for word in ("illegal", "misaligned", "launch_")):
                    raise LostGpuError(str(error)) from error
                if len(batch) == 1:
                    yield _failure(batch[0], error)
                elif blamed := _blamed(error):
                    yield from (_failure(batch[index], error, why) for index, why in blamed.items())
                    batch = [sample for index, sample in enumerate(batch) if index not in blamed]
                    continue
                else:
                    yield from self._together(batch[: len(batch) // 2])
                    yield from self._together(batch[len(batch) // 2 :])
            else:
                yield from (result for result in found if result.outcome == "right")
                pairs = zip(batch, found, strict=True)
                yield from (self._verified(*pair) for pair in pairs if pair[1].outcome != "right")
            return

    def _verified(self, sample: Sample, result: Result) -> Result:
        """On a GPU the product's own check decides what a user would get."""
        if self.settings.stage != "gpu":
            return result
        self.announce([sample.key])
        try:
            with self._converted([sample], verify=True) as engine:
                alone = self._compared([sample], engine)[0].outcome
        except bridge.VerificationError:
            return Result(sample.key, "refused", f"VerificationError: {result.detail}")
        except bridge.BridgeError as error:
            alone = type(error).__name__
        return dataclasses.replace(result, detail=f"Alone: {alone}. {result.detail}")

    @contextlib.contextmanager
    def _converted(self, batch: Sequence[Sample], *, verify: bool = False) -> Iterator[Any]:
        model, example = Together(batch).eval(), tuple(sample.tensors for sample in batch)
        options = bridge.Options(
            backend="tensorrt" if self.settings.stage == "gpu" else "onnxruntime",
            verify=verify,
            cache=False,
            buckets=False,
            max_cuda_graphs=0,
            build_timeout=_BUILD_SECONDS,
        )
        if self.settings.stage != "onnxruntime":
            with bridge.export_and_build(model, example, options=options) as engine:
                yield engine
            return
        exported = export.export(model, export.Request(example))
        fixed = fix.fix(exported, fix.chosen_passes(options), options)
        with cache.Workspace() as folder:
            graph_fixes.save(fixed.model, folder / "model.onnx")
            runner = OnnxRuntimeBackend(
                folder / "model.onnx", fixed.signature, has_bfloat16=has_bfloat16(fixed.model)
            )
            yield bridge.Engine(fixed.signature, exported.profiles, runner, bridge.Report(""))

    def _compared(self, batch: Sequence[Sample], engine: Any) -> list[Result]:
        own = [sample.tensors for sample in batch]
        results = []
        for sample, actual in zip(batch, _as_tensors(engine(*own)), strict=True):
            found = difference(sample, sample.tensors, actual, sample.eager(sample.tensors))
            results.append(Result(sample.key, "wrong" if found else "right", found or ""))
        for kind in values.KINDS:
            right = (i for i, result in enumerate(results) if result.outcome == "right")
            cases = {i: case for i in right if (case := values.varied(batch[i], kind))}
            if not cases:
                continue
            try:
                outputs = engine(*(cases[i][0] if i in cases else x for i, x in enumerate(own)))
            except bridge.RunError as error:
                if len(batch) > 1:
                    raise
                results[0].other_values[kind] = str(error)
                continue
            rounding = _ROUNDING[self.settings.stage]
            for index, (tensors, expected) in cases.items():
                if found := difference(batch[index], tensors, outputs[index], expected, rounding):
                    results[index].other_values[kind] = found
        return results


def _as_tensors(results: Any) -> Any:
    """An engine with no inputs answers with arrays."""
    return pytree.tree_map_only(np.ndarray, torch.from_numpy, results)


def _left_out(sample: Sample) -> str | None:
    results = sample.eager(sample.tensors)
    if results is None:
        return "PyTorch raises"
    again = sample.eager(sample.tensors)
    if difference(sample, sample.tensors, again, results):
        return "PyTorch gives another result each time"
    return "sparse" if any(torch.is_tensor(x) and x.is_sparse for x in results) else None


def _blamed(error: Exception) -> dict[int, str]:
    """TensorRT's builder only hints at a line, so its refusals are narrowed down by halving."""
    places = error.places if isinstance(error, bridge.ExportError | bridge.FixError) else ()
    return {index: p.why for p in places if (index := index_at(p.origin)) is not None}


def _failure(sample: Sample, error: Exception, why: str | None = None) -> Result:
    if isinstance(error, bridge.BridgeError):
        why = why or " ".join([*(place.why for place in error.places), error.cause])
    is_refusal = isinstance(error, bridge.BridgeError) and not isinstance(error, bridge.RunError)
    detail = " ".join(f"{type(error).__name__}: {why or error}".split())[:600]
    return Result(sample.key, "refused" if is_refusal else "crashed", detail)
