"""An engine as an nn.Module, which answers for the model that it was made from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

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
    # Only what transformers and diffusers themselves publish: other settings may hold secrets.
    writers = (model, config)
    writer: Any = next((each for each in writers if hasattr(type(each), "to_json_string")), None)
    is_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    if writer is not None:
        # A configuration that JSON cannot hold is left out.
        with contextlib.suppress(TypeError, ValueError):
            text = writer.to_json_string(**{"use_diff": False} if is_transformers else {})
            found["config"] = _without_paths(json.loads(text))
            if is_transformers:
                found["main_input_name"] = model.main_input_name
                found["generates"] = hasattr(model, "generate")
    return found


def as_module(engine: Engine) -> EngineModule:
    """Its class has the original's name, by which transformers tells what a model is for."""
    original = engine.signature.original
    config: Any = original.get("config") if engine.config is None else engine.config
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
    vars(module)["name_or_path"] = config.name_or_path
    module.output_base = transformers.utils.ModelOutput
    vars(module)["save_pretrained"] = _refuse_saving
    if original.get("generates"):
        # Some releases' pipelines prepare to generate when they are made.
        refused = dict.fromkeys(("generate", "_prepare_generation_config"), _refuse_generating)
        settings = transformers.GenerationConfig()
        vars(module).update(refused, can_generate=lambda: True, generation_config=settings)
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


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise UsageError("The module has no weights to save.", "Keep the engine with output_dir=.")


def _refuse_generating(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "The engine stands for one call of the model, and cannot generate.",
        "Use bridge.accelerate on the pipeline, or bridge.hf.export_causal_lm.",
    )


@functools.cache
def _named_class(name: str, *bases: type) -> type[EngineModule]:
    return type(name, (EngineModule, *bases), {"__module__": __name__})


@functools.cache
def _output_class(base: type, names: tuple[str, ...]) -> type:
    fields = [(name, Any, dataclasses.field(default=None)) for name in names]
    return dataclasses.make_dataclass("Output", fields, bases=(base,))


def _without_paths(value: Any) -> Any:
    """A bundle holds no absolute path."""
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
