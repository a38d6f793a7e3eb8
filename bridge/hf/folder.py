"""What a bundle that generates holds beside its decoder's engine."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from bridge import bundle
from bridge.bundle import machine
from bridge.errors import BundleError, summary
from bridge.options import BACKENDS, device_index, require_choice
from bridge.runtime import Engine
from bridge.runtime.bucket_files import Buckets

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
# The folder of the encoder's own bundle.
ENCODER = "encoder"
NOT_FOR_GENERATION = "A plain engine opens with bridge.load. To generate, build with --generate."


def open_decoder(
    path: str | os.PathLike[str], backend: str, device: Any
) -> tuple[Engine, bundle.Manifest]:
    """Without buckets and CUDA graphs of the engine's own, which would copy the cache."""
    require_choice("backend", backend, BACKENDS)
    folder, device = bundle.locate(path), device_index(device)
    manifest, report = bundle.checked(folder, with_graph=backend == "onnxruntime")
    if backend == "tensorrt":
        machine.require_libraries(folder, manifest)
    # Where the decoder has its plans, that of the whole range need not go to the GPU.
    bare = replace(manifest, buckets=manifest.buckets and Buckets((), {}, is_complete=True))
    engine = bundle.open_engine(folder, bare, report, backend, device=device, max_cuda_graphs=0)
    return engine, manifest


def has_encoder(manifest: bundle.Manifest) -> bool:
    return ENCODER in manifest.parts


def write_configs(folder: Path, model: Any, tokenizer: Any) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    config = _without_paths(json.loads(model.config.to_json_string()))
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
    settings = model.generation_config.to_json_string()
    (folder / GENERATION_FILE).write_text(settings, encoding="utf-8")


def read_configs(engine: Engine, manifest: bundle.Manifest) -> tuple[Any, Any]:
    """The model's config, which the first release did not keep, and the settings of `generate`."""
    assert engine.path is not None
    settings = _read(engine.path / GENERATION_FILE, transformers.GenerationConfig.from_dict)
    has_config = CONFIG_FILE in manifest.files
    return _read(engine.path / CONFIG_FILE, _config) if has_config else None, settings


def _read(path: Path, make: Callable[[dict[str, Any]], Any]) -> Any:
    try:
        return make(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(
            f"{path} cannot be read. {summary(error)}",
            "Copy it from the model's own folder, or export the model again.",
        ) from error


def _config(fields: dict[str, Any]) -> Any:
    """A model that came with code of its own gets a plain config, since that code is not here."""
    known, name = transformers.CONFIG_MAPPING, fields.get("model_type", "")
    kind = known[name] if name in known else transformers.PreTrainedConfig  # noqa: SIM401
    return kind.from_dict(fields)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(item) for key, item in value.items() if key != "_name_or_path"}
