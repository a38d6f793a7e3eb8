"""Gives back the memory that reading a model's weights from a mapped file has taken."""

from __future__ import annotations

import mmap

import onnx_graphsurgeon as gs

from graph_fixes.model import Model


def release_pages(model: Model) -> None:
    """The weights stay valid: a later read finds them in the file again."""
    for graph in model.graphs():
        for tensor in graph.tensors().values():
            owner = tensor.values if isinstance(tensor, gs.Constant) else None
            while getattr(owner, "base", None) is not None:
                owner = owner.base  # type: ignore[union-attr]
            # A writable mapping could hold changes that the file lacks.
            if (
                isinstance(owner, memoryview)
                and owner.readonly
                and isinstance(owner.obj, mmap.mmap)
            ):
                owner.obj.madvise(mmap.MADV_DONTNEED)
