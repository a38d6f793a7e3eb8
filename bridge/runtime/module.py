"""An engine as an nn.Module, which answers for the model that it was made from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from bridge.errors import UsageError
from bridge.nesting import Record

if TYPE_CHECKING:
    from bridge.runtime.engine import Engine


def describe(model: torch.nn.Module) -> dict[str, Any]:
    """What `as_module` shows of the model, as data that a bundle can hold."""
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    found: dict[str, Any] = {}
    if tensors:
        weight = next((tensor for tensor in tensors if tensor.is_floating_point()), tensors[0])
        found = {"dtype": str(weight.dtype).removeprefix("torch."), "device": weight.device.type}
    config: Any = getattr(model, "config", None)
    # A configuration that JSON cannot hold is left out.
    with contextlib.suppress(TypeError, ValueError):
        if any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
            text = config.to_json_string(use_diff=False)
            found["main_input_name"] = model.main_input_name
        else:
            text = json.dumps(dict(config) if isinstance(config, Mapping) else vars(config))
        found["config"] = json.loads(text, object_hook=_without_paths)
    return found


def as_module(engine: Engine) -> EngineModule:
    """Its class has the original's name, by which transformers tells what a model is for."""
    original = engine.signature.original
    config = original.get("config") if engine.config is None else engine.config
    if "main_input_name" not in original:
        module = _named_class(engine.report.model)(engine)
        module.config = Record(config) if engine.config is None and config else config
        return module
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "The engine came from a transformers model, so its module needs transformers.",
            'Run: pip install "onnx-bridge[hf]"',
        ) from None
    if isinstance(config, dict):
        known = transformers.CONFIG_MAPPING
        is_known = config.get("model_type") in known
        kind = known[config["model_type"]] if is_known else transformers.PreTrainedConfig
        config = kind.from_dict(config)
    module = _named_class(engine.report.model, transformers.PreTrainedModel)(
        engine, transformers.PreTrainedConfig.from_dict({"attn_implementation": "eager"})
    )
    module.config, module.main_input_name = config, original["main_input_name"]
    module.name_or_path = config.name_or_path
    module.output_base = transformers.utils.ModelOutput
    return module


class EngineModule(torch.nn.Module):
    """It has no weights to train or to save. `to()` only says where its callers' tensors are."""

    config: Any

    def __init__(self, engine: Engine, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.engine, self.training = engine, False
        self.output_base: type | None = None
        original = engine.signature.original
        is_on_gpu = original.get("device") == "cuda" and torch.cuda.is_available()
        device = torch.device("cuda", engine.backend.device or 0) if is_on_gpu else "cpu"
        # Libraries look at the first parameter for a model's device and type.
        empty = torch.empty(
            0, dtype=getattr(torch, original.get("dtype", "float32")), device=device
        )
        self.anchor = torch.nn.Parameter(empty, requires_grad=False)

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.engine.signature
        wants_tuple = False
        if signature.result.kind == "record" and "return_dict" not in signature.arguments:
            wants_tuple = kwargs.pop("return_dict", None) is False
        if self.output_base is not None:
            # transformers takes an argument that is None as one that is left out.
            kwargs = {k: v for k, v in kwargs.items() if v is not None or k in signature.arguments}
        result = self.engine(*args, **kwargs)
        if wants_tuple:
            return result.to_tuple()
        if self.output_base is None or not isinstance(result, Record):
            return result
        return _output_class(self.output_base, (*result, *result._unset))(**result)

    def extra_repr(self) -> str:
        return repr(self.engine)


@functools.cache
def _named_class(name: str, *bases: type) -> type[EngineModule]:
    return type(name, (EngineModule, *bases), {"__module__": __name__})


@functools.cache
def _output_class(base: type, names: tuple[str, ...]) -> type:
    fields = [(name, Any, dataclasses.field(default=None)) for name in names]
    return dataclasses.make_dataclass("Output", fields, bases=(base,))


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A bundle holds no absolute path."""
    return {k: v for k, v in settings.items() if not (isinstance(v, str) and os.path.isabs(v))}
