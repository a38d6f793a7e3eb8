"""state.npz: the state that the model had when it was converted, by the graph's input names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge.bundle.manifest import STATE_FILE
from bridge.bundle.reference import typed
from bridge.signature import Signature


def write_state(folder: Path, signature: Signature, state: Mapping[str, Any]) -> None:
    if signature.states:
        np.savez_compressed(folder / STATE_FILE, **state)


def read_state(folder: Path, signature: Signature) -> dict[str, np.ndarray]:
    if not signature.states:
        return {}
    with np.load(folder / STATE_FILE, allow_pickle=False) as stored:
        return {
            s.name: typed(stored[s.name], s.dtype) for s in signature.inputs if s.name in stored
        }
