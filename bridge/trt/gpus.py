"""What the driver says of this machine's GPUs. Asking takes none of their memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver

from bridge.errors import RunError

SUCCESS = driver.CUresult.CUDA_SUCCESS


class OutOfMemoryError(RunError):
    """The GPU has no room left. The engine stays usable once there is some."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "Free some GPU memory, or build with smaller ranges.")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    # The major version, which follows from the driver's.
    newest_cuda: int
    memory: int = 0


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if result[0] != SUCCESS:
        is_full = result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfMemoryError if is_full else RunError)(
            f"A CUDA call failed with {result[0].name}."
        )
    return result[1] if len(result) > 1 else None


@functools.cache
def count() -> int:
    try:
        return check(driver.cuDeviceGetCount()) if driver.cuInit(0)[0] == SUCCESS else 0
    except RuntimeError:  # No driver is installed.
        return 0


@functools.cache
def describe(index: int) -> Gpu:
    if not 0 <= index < count():
        raise RunError(f"There is no GPU {index}: this machine has {count()}.")
    handle, attributes = check(driver.cuDeviceGet(index)), driver.CUdevice_attribute
    major, minor = (
        check(driver.cuDeviceGetAttribute(attribute, handle))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = check(driver.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
    newest_cuda = check(driver.cuDriverGetVersion()) // 1000
    return Gpu(name, (major, minor), newest_cuda, check(driver.cuDeviceTotalMem(handle)))
