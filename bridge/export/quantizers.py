"""The modules of torch.ao.quantization: calibrated ones are traced, and the others refused."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from bridge.errors import ExportError
from bridge.export.call import ExampleCall
from bridge.export.failures import export_error
from bridge.export.operators.rules import UnsupportedError
from bridge.export.scope import borrowed

_SWITCHES = ("observer_enabled", "fake_quant_enabled")


def fix_quantizers(model: torch.nn.Module) -> None:
    """For a borrowed model. A FakeQuantize asks two buffers whether it is on, at every call."""
    for module in model.modules():
        if not all(name in module._buffers for name in _SWITCHES):
            continue
        # An instance's own attribute hides its buffer.
        own = {name: getattr(module, name).tolist() for name in _SWITCHES}
        if own["observer_enabled"][0]:
            why = f"{type(module).__name__} still observes, so each call would change its scale."
            advice = "calibrate, then call model.apply(torch.ao.quantization.disable_observer)."
            own["forward"] = functools.partial(_refuse, why, advice)
        elif hasattr(module, "is_symmetric_quant"):
            own |= _unfused(module)
        vars(module).update(own)


def _unfused(module: Any) -> dict[str, Any]:
    """The fused kind works its scale out anew in each call, from the range that it saw."""
    called = copy.deepcopy(module)
    called(torch.zeros(called.activation_post_process.min_val.numel(), 1).to(called.scale))
    forward = functools.partial(torch.ao.quantization.FakeQuantize.forward, module)
    return {"scale": called.scale, "zero_point": called.zero_point, "forward": forward}


def refuse_packed_layers(model: torch.nn.Module, call: ExampleCall) -> None:
    """torch fails on these before it runs a line, so the model is run up to the first of them."""
    packed = {path: module for path, module in model.named_modules() if _is_packed(module)}
    if not packed:
        return
    why = "holds weights packed for a CPU kernel, as quantize_dynamic and convert leave them."
    advice = "pass the float model, one with calibrated FakeQuantize modules, or one of torchao's."
    args, kwargs = call.with_tensors([tensor.clone() for tensor in call.tensors.values()])
    try:
        with borrowed(model):
            for path, module in packed.items():
                text = f"{path or 'The model'} {why}"
                vars(module)["forward"] = functools.partial(_refuse, text, advice)
            model(*args, **kwargs)
    except Exception as error:
        raise export_error(error, model) from error
    raise ExportError(f"{next(iter(packed))} {why}", f"Remove it, or {advice}")


def _is_packed(module: torch.nn.Module) -> bool:
    if not type(module).__module__.startswith("torch.ao.nn."):
        return False
    held = (value for part in module.modules() for value in vars(part).values())
    return any(isinstance(value, torch.ScriptObject) for value in held)


def _refuse(why: str, advice: str, *args: Any, **kwargs: Any) -> Tensor:
    raise UnsupportedError(why, advice)
