"""Runs the user's model for inference, and leaves it as it was."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from bridge.export.operators.rules import UnsupportedError
from bridge.export.snapshot import Snapshot
from bridge.turns import TURN


@contextlib.contextmanager
def borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Afterwards all that it holds is put back, at any depth.

    The model is not copied, since its weights may be most of the memory.
    """
    with TURN, _in_eval_mode(model):
        yield


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    before = Snapshot(model)
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # The fast path leaves zeros at padded positions, and tracing never takes it.
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules():
            # Not eval(), which a module may override to change its weights.
            module.training = False
            vars(module)["_apply"] = functools.partial(_apply_if_it_changes, module)
            if isinstance(module, torch.nn.RNNBase):
                # It reads addresses, which a traced tensor lacks, and moves the user's weights.
                vars(module)["flatten_parameters"] = lambda: None
                # For a packed sequence it calls int() on the batch size, which would freeze that.
                vars(module)["check_forward_args"] = functools.partial(_check_unpacked, module)
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        before.restore()


def _apply_if_it_changes(module: torch.nn.Module, convert: Any, recurse: bool = True) -> Any:
    """`self.layer.to(x.device)` mostly changes nothing, and torch cannot trace even that."""
    tensors = (*module.parameters(recurse), *module.buffers(recurse))
    pairs = ((tensor, convert(tensor)) for tensor in tensors)
    if all((old.dtype, old.device) == (new.dtype, new.device) for old, new in pairs):
        return module
    if any(hasattr(tensor, "fake_mode") for tensor in tensors):
        raise UnsupportedError(
            "This gives a layer's weights another type or device.", "do so before converting."
        )
    return type(module)._apply(module, convert, recurse)


def _check_unpacked(module: torch.nn.RNNBase, x: Any, state: Any, batch_sizes: Any) -> None:
    if batch_sizes is None:
        type(module).check_forward_args(module, x, state, None)
