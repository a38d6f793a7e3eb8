"""From a model's name on the command line, and the shape flags, to the Python API's arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from bridge.cli import shape_flags
from bridge.cli.shape_flags import TypedProfile
from bridge.diagnose import calls, feeds, tensor_files
from bridge.diagnose.contender import Contender
from bridge.diagnose.contenders import OnnxFile, open_contenders
from bridge.diagnose.graph import ONNXRUNTIME
from bridge.errors import ProfileError, UsageError
from bridge.export import existing_file
from bridge.export.torch_release import importing_torch_internals
from bridge.options import Options
from bridge.shapes import Range

_FUNCTION = re.compile(r"(.+\.py)(?:::?(\w+))?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".onnx", ".pt2", ".pt", ".pth", ".pb", ".bin", ".plan", ".engine", ".safetensors")


def conversion(
    name: str, typed: Sequence[TypedProfile], inputs: str | None = None, *, may_guess: bool = False
) -> dict[str, Any]:
    """The arguments of `export_and_build`. With `may_guess`, an ONNX file's sizes need no range."""
    path = Path(name).expanduser()
    defaults: dict[str, Range] = {}
    if function := _FUNCTION.fullmatch(name):
        settings = _torch_models().from_function(*function.groups())
    elif is_hugging_face(name, path):
        from bridge.cli import hub_models

        settings, defaults = hub_models.load(str(path) if path.is_dir() else name)
    else:
        settings = {"model": existing_file(path)}
    example = tensor_files.read_inputs(inputs)[0] if inputs else None
    if isinstance(model := settings["model"], str | Path) and Path(model).suffix.lower() != ".pt2":
        file = OnnxFile(existing_file(model), ONNXRUNTIME, Options())
        if example:
            settings["kwargs"] = file.fitted(example)
        if typed or "profiles" not in settings:
            every = typed or [TypedProfile()]
            settings["profiles"] = [_profile(file, t, defaults, may_guess) for t in every]
        return settings
    return dict(_torch_models().with_flags(settings, typed, example, defaults))


def sides(
    names: Sequence[str], typed: TypedProfile | None, options: Options
) -> tuple[list[Contender], dict[str, Range] | None]:
    """The arguments of `compare` and `reduce`: the models, and their sizes."""
    models: list[Any] = list(names)
    for index, name in enumerate(names):
        if function := _FUNCTION.fullmatch(name):
            models[index] = _torch_models().for_comparison(name, *function.groups())
    contenders = open_contenders(models, options)
    if typed is None:
        return contenders, None
    if (main := calls.declaring(contenders)) is None:
        raise UsageError("Shape flags need an ONNX file or a bundle; use --load-inputs here.")
    return contenders, shape_flags.by_size(typed, {spec.name: spec.shape for spec in main.inputs})


def _torch_models() -> ModuleType:
    """Imported late, since an ONNX file needs no torch."""
    with importing_torch_internals():
        from bridge.cli import torch_models
    return torch_models


def is_hugging_face(name: str, path: Path) -> bool:
    if path.exists():
        return (path / "config.json").is_file()
    # A mistyped path should not be sent to the hub.
    is_local = path.suffix.lower() in _FILE_SUFFIXES or ("/" in name and path.parent.is_dir())
    return not is_local and _HUB_NAME.fullmatch(name) is not None


def _profile(
    file: OnnxFile, typed: TypedProfile, defaults: dict[str, Range], may_guess: bool
) -> dict[str, Range]:
    ranges = shape_flags.by_size(typed, {spec.name: spec.shape for spec in file.inputs})
    ranges = {**{n: defaults[n] for n in feeds.size_names(file.inputs) if n in defaults}, **ranges}
    if missing := [name for name in feeds.size_names(file.inputs) if name not in ranges]:
        if may_guess:
            return dict(calls.workable_profile(file, ranges).ranges)
        flags = " ".join(f"{name}=MIN:OPT:MAX" for name in missing)
        raise ProfileError(
            f"{file.name} has dynamic sizes with no range: {', '.join(missing)}.",
            f"Add --size {flags}, or --minShapes, --optShapes and --maxShapes.",
        )
    return ranges
