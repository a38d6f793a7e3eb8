"""Says so when the installed torch is one that we cannot work with."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from bridge.errors import ExportError, summary

_OLDEST, _NEWEST = (2, 11), (2, 14)


@contextlib.contextmanager
def importing_torch_internals() -> Iterator[None]:
    """Around the import of code that uses torch's private names, which any release may move."""
    import torch

    version = str(torch.__version__)
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest, newest = ("{}.{}".format(*limit) for limit in (_OLDEST, _NEWEST))
    advice = (
        f'Run: pip install "torch>={oldest},<{_NEWEST[0]}.{_NEWEST[1] + 1}". '
        "Bundles and .onnx files work with any torch, or none."
    )
    if release < _OLDEST:
        raise ExportError(f"torch {version} is too old: onnx-bridge needs {oldest}.", advice)
    try:
        yield
    except (ImportError, AttributeError) as error:
        if release <= _NEWEST:
            raise
        raise ExportError(
            f"torch {version} lacks something that onnx-bridge uses; "
            f"{oldest} to {newest} are tested. {summary(error)}",
            advice,
        ) from error
