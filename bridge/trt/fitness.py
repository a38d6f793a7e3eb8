"""Which library builds, and whether it can work with this machine's GPU and driver."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util

from bridge.errors import UsageError
from bridge.options import LIBRARIES, Options
from bridge.trt import gpus
from bridge.trt.adapter import Library, library, package_of
from graph_fixes import quirks

# The CUDA that a wheel was built for -> the oldest driver that runs it.
_DRIVERS = {13: 580, 12: 525}
_WITHOUT_GPU = 'CUDA_VISIBLE_DEVICES="" builds with no GPU, for another machine.'


@functools.cache
def choose(preferred: str | None = None) -> str:
    """The name of the module to build with: the first that imports and can build here."""
    *others, last = [preferred] if preferred else LIBRARIES
    for name in filter(importlib.util.find_spec, others):
        with contextlib.suppress(UsageError):
            return _able_to_build(library(name)).name
    return _able_to_build(library(last)).name


def for_building(options: Options) -> Library:
    """The library that these options ask for, with its plugins; or why nothing would come of it."""
    chosen = library(choose(options.library))
    chosen.load_plugins(options.plugins)
    if options.target_gpu:
        chosen.compute_capability(options.target_gpu)
    if gpus.count():
        try:
            require_fit(chosen, gpus.describe(options.device or 0))
        except UsageError as error:
            error.advice += f"\n{_WITHOUT_GPU}"
            raise
    return chosen


def cautions(options: Options) -> list[str]:
    """What a report should say of the library that built."""
    chosen, notes = library(choose(options.library)), []
    if not chosen.quirks.is_known:
        notes.append(f"onnx-bridge was not run with {chosen}, so every workaround is applied.")
    if options.plugins:
        notes.append("The plugins are loaded as NVIDIA documents it; onnx-bridge never ran one.")
    return notes


def require_fit(chosen: Library, gpu: gpus.Gpu) -> None:
    if gpu.capability in chosen.quirks.refused_gpus:
        raise UsageError(
            f"{chosen} does not run on {gpu.name}.",
            f"Run: pip install {quirks.RECOMMENDED}, and convert or rebuild again.",
        )
    needed = _cuda_of(chosen)
    if needed and gpu.newest_cuda < needed:
        raise UsageError(
            f"{chosen} is built for CUDA {needed}, which needs NVIDIA driver {_DRIVERS[needed]} "
            f"or later. This machine's driver runs up to CUDA {gpu.newest_cuda}.",
            "Update the driver.",
        )


def _able_to_build(chosen: Library) -> Library:
    if not chosen.quirks.compiles_on_load and not gpus.count():
        raise UsageError(
            f"{chosen} needs a GPU to build, and this machine has none.",
            f"TensorRT-RTX builds with no GPU. Run: pip install {quirks.RECOMMENDED}",
        )
    return chosen


def _cuda_of(chosen: Library) -> int | None:
    """By the wheel that holds its libraries. None where it was installed in another way."""
    for cuda in _DRIVERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.distribution(f"{package_of(chosen.name)}-cu{cuda}-libs")
            return cuda
    return None
