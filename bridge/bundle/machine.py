"""Whether this machine can run a bundle's plans, and the way out if it cannot."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from bridge import trt
from bridge.bundle.manifest import Manifest
from bridge.errors import BundleError
from bridge.runtime import cuda

ON_THE_CPU = 'bridge.load(..., backend="onnxruntime") runs its graph on the CPU.'


def gpu_target(library: str, asked: str | None, device: int) -> str | None:
    """What a plan that is built here is for. TensorRT builds for the GPU that it finds."""
    finds_gpu = library != trt.RTX or (asked or "").lower() == "current"
    if finds_gpu and cuda.device_count():
        return "sm{}{}".format(*cuda.device(device).capability)
    return asked


def require_libraries(folder: Path, manifest: Manifest) -> None:
    """A plan loads with the very release that built it."""
    for plan in manifest.plans:
        is_installed = importlib.util.find_spec(plan.library) is not None
        found = trt.library(plan.library).version if is_installed else None
        if found != plan.version:
            package = plan.library.replace("_", "-")
            here = f"this machine has {found}" if found else "it is not installed here"
            raise BundleError(
                f"{folder / plan.file} was built with {package} {plan.version}, but {here}.",
                f"Run `pip install {package}=={plan.version}`, "
                f"or make a plan for this machine with `onnx-bridge rebuild {folder}`.\n"
                + ON_THE_CPU,
            )


def refusal(folder: Path, manifest: Manifest, device: int, error: BundleError) -> BundleError:
    """TensorRT's refusal of a plan, with what it was built for."""
    gpu, plan = cuda.device(device), manifest.plans[0]
    target = manifest.target_gpu or "TensorRT-RTX's default GPUs"
    return BundleError(
        "{} It was built for {}, and this GPU is sm{}{}.".format(
            error.cause, target, *gpu.capability
        ),
        trt.install_advice(plan.library, plan.version, gpu.capability)
        or f"Make a plan for this GPU with `onnx-bridge rebuild {folder}`.\n{ON_THE_CPU}",
    )
