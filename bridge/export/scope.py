"""Runs the user's model for inference, and leaves it as it was."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Afterwards every attribute is put back, also those that forward set.

    The model is not copied, since its weights may be most of the memory.
    """
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # The fast path leaves zeros at padded positions, and tracing never takes it.
        torch.backends.mha.set_fastpath_enabled(False)
        for module, _, _ in saved:
            # Not eval(), which a module may override to change its weights.
            module.training = False
            if isinstance(module, torch.nn.RNNBase):
                # It reads addresses, which a traced tensor lacks, and moves the user's weights.
                vars(module)["flatten_parameters"] = lambda: None
                # For a packed sequence it calls int() on the batch size, which would freeze that.
                vars(module)["check_forward_args"] = functools.partial(_check_unpacked, module)
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for module, attributes, buffers in saved:
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.clear()
            module._buffers.update(buffers)


def _check_unpacked(module: torch.nn.RNNBase, x: Any, state: Any, batch_sizes: Any) -> None:
    if batch_sizes is None:
        type(module).check_forward_args(module, x, state, None)
