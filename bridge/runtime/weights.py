"""The weights that plans take as inputs. Each goes to the GPU once, however many plans read it."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import driver

from bridge.runtime import arrays, cuda
from bridge.runtime.bucket_files import StoredWeight
from graph_fixes.copying import copy_into

_UPLOADERS = 4


class SharedWeights:
    def __init__(self, gpu: cuda.Device) -> None:
        self._gpu = gpu
        self._held: dict[StoredWeight, cuda.Buffer] = {}

    def on_gpu(self, folder: Path, named: Mapping[str, StoredWeight]) -> dict[str, cuda.Buffer]:
        missing = list(set(named.values()) - self._held.keys())
        with ThreadPoolExecutor(_UPLOADERS) as pool:
            buffers = pool.map(lambda weight: self._uploaded(folder, weight), missing)
            self._held.update(zip(missing, buffers, strict=True))
        return {name: self._held[weight] for name, weight in named.items()}

    def keep_only(self, named: Mapping[str, StoredWeight]) -> None:
        self._held = {weight: self._held[weight] for weight in self._held.keys() & named.values()}

    def _uploaded(self, folder: Path, weight: StoredWeight) -> cuda.Buffer:
        values = laid_out(folder, weight)
        with self._gpu as gpu:
            buffer = cuda.Buffer(gpu, values.nbytes)
            cuda.check(driver.cuMemcpyHtoD(buffer.pointer, values.ctypes.data, values.nbytes))
            # The copy may still be under way, and our streams do not wait for the default one.
            cuda.check(driver.cuStreamSynchronize(0))
        return buffer


def laid_out(folder: Path, weight: StoredWeight) -> np.ndarray:
    """As plain integers, which NumPy transposes fastest."""
    bits = f"u{arrays.numpy_dtype(weight.dtype).itemsize}"
    stored = np.memmap(folder / weight.file, bits, "r", weight.offset, weight.shape)
    ordered = stored.transpose(weight.order)
    if ordered.flags.c_contiguous and not weight.spare:
        return ordered
    values = np.zeros((*ordered.shape[:-1], ordered.shape[-1] + weight.spare), bits)
    copy_into(values[..., : ordered.shape[-1]], ordered)
    return values
