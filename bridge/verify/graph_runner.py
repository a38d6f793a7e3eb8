"""Runs a graph that is still in memory on onnxruntime, as an engine would be called."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernel

import graph_fixes
from bridge import cache
from bridge.errors import RunError
from bridge.report import Report
from bridge.runtime import Engine, OnnxRuntimeBackend
from bridge.shapes import Profile
from bridge.signature import Signature
from bridge.verify.cases import Run
from graph_fixes import Model, Target, floats, query
from graph_fixes.pages import release_pages
from graph_fixes.passes.lower.deform_conv import deform_conv
from graph_fixes.passes.lower.roi_align import roi_align


@contextlib.contextmanager
def running(model: Model, signature: Signature, profiles: Sequence[Profile]) -> Iterator[Run]:
    """If the graph fails to load, each run says why."""
    with contextlib.ExitStack() as stack:
        try:
            backend = stack.enter_context(backend_of(model, signature))
        except RunError as error:
            yield _failing(error)
        else:
            yield Engine(signature, profiles, backend, Report("")).run


@contextlib.contextmanager
def backend_of(model: Model, signature: Signature) -> Iterator[OnnxRuntimeBackend]:
    """Half-precision values are really rounded."""
    if any(node.op in ("DeformConv", "RoiAlign") for node in model.nodes()):
        # onnxruntime lacks these at some opsets.
        model = graph_fixes.clone(model)
        graph_fixes.run_passes(model, Target(), [roi_align, deform_conv])
    if floats.float_types(model) & set(query.HALF_TYPES):
        model = graph_fixes.clone(model)
        floats.widen(model, rounding=True)
    with cache.Workspace() as folder:
        graph_fixes.save(model, folder / "model.onnx")
        release_pages(model)
        with contextlib.closing(OnnxRuntimeBackend(folder / "model.onnx", signature)) as backend:
            yield backend


def lacks_kernel(error: RunError | None) -> bool:
    """onnxruntime lacks some operators for some types, which says nothing of the graph."""
    return error is not None and isinstance(error.__cause__, MissingKernel)


def _failing(error: RunError) -> Run:
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise error

    return run
