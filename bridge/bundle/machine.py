"""Whether this machine can run a bundle's plans, and the way out if it cannot."""

from __future__ import annotations

from pathlib import Path

from bridge import trt
from bridge.bundle.manifest import Manifest
from bridge.errors import BundleError, UsageError
from bridge.runtime import cuda
from bridge.trt import gpus

ON_THE_CPU = 'bridge.load(..., backend="onnxruntime") runs its graph on the CPU.'


def gpu_target(library: str, asked: str | None, device: int) -> str | None:
    """What a plan that is built here is for. TensorRT builds for the GPU that it finds."""
    finds_gpu = (
        not trt.library(library).quirks.compiles_on_load or (asked or "").lower() == "current"
    )
    if finds_gpu and cuda.device_count():
        return "sm{}{}".format(*cuda.device(device).capability)
    return asked


def require_libraries(folder: Path, manifest: Manifest) -> None:
    """A plan loads with the very release that built it."""
    for plan in manifest.plans:
        try:
            found = trt.library(plan.library).version
        except UsageError:
            found = None
        if found != plan.version:
            package = trt.package_of(plan.library)
            here = f"this machine has {found}" if found else "it is not installed here"
            raise BundleError(
                f"{folder / plan.file} was built with {package} {plan.version}, but {here}.",
                f"Run `pip install {package}=={plan.version}`, "
                f"or make a plan for this machine with `onnx-bridge rebuild {folder}`.\n"
                + ON_THE_CPU,
            )


def make_ready(folder: Path, manifest: Manifest, device: int) -> None:
    """Loads the bundle's plugins, and says so if its library cannot run on this GPU."""
    library = trt.library(manifest.plans[0].library)
    try:
        if cuda.device_count():
            trt.require_fit(library, gpus.describe(device))
            library.load_plugins(folder / name for name in manifest.plugins)
    except UsageError as error:
        raise BundleError(error.cause, f"{error.advice}\n{ON_THE_CPU}") from error


def refusal(folder: Path, manifest: Manifest, device: int, error: BundleError) -> BundleError:
    """TensorRT's refusal of a plan, with what it was built for."""
    gpu = cuda.device(device)
    target = manifest.target_gpu or "TensorRT-RTX's default GPUs"
    return BundleError(
        "{} It was built for {}, and this GPU is sm{}{}.".format(
            error.cause, target, *gpu.capability
        ),
        f"Make a plan for this GPU with `onnx-bridge rebuild {folder}`.\n{ON_THE_CPU}",
    )
