"""The `options` of torch.compile, which are also the arguments of `accelerate`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.errors import RunError, UsageError
from bridge.options import Options, require_choice
from bridge.precision import PRECISIONS
from bridge.runtime import cuda

_OWN = ("strict", "precision", "dynamic_shapes", "profiles", "make_inputs", "output_dir", "options")
_ON_THE_CPU = 'torch.compile(..., options={"backend": "onnxruntime"})'
_engine_numbers = itertools.count()


@dataclass(frozen=True)
class Settings:
    options: Options
    strict: bool = False
    precision: str | None = None
    dynamic_shapes: Any = None
    profiles: Any = None
    make_inputs: Callable[..., Any] | None = None
    output_dir: Any = None

    @classmethod
    def read(cls, given: Mapping[str, Any], on_the_cpu: str = _ON_THE_CPU) -> Settings:
        """The fields of bridge.Options, `backend` among them, may stand beside the arguments."""
        fields = [field.name for field in dataclasses.fields(Options)]
        if unknown := [repr(key) for key in given if key not in (*_OWN, *fields)]:
            raise UsageError(
                f"torch.compile's options has {', '.join(unknown)}, which onnx_bridge lacks.",
                f"It takes {', '.join(_OWN)}, and the fields of bridge.Options: "
                f"{', '.join(fields)}.",
            )
        options = given.get("options") or Options()
        if not isinstance(options, Options):
            raise UsageError('"options" must be a bridge.Options, such as Options(verbose=True).')
        options = dataclasses.replace(options, **{k: given[k] for k in fields if k in given})
        settings = cls(**{**{k: given[k] for k in _OWN if k in given}, "options": options})
        require_choice("precision", settings.precision, PRECISIONS)
        require_choice("strict", settings.strict, (False, True))
        if options.backend == "tensorrt" and not cuda.device_count():
            raise RunError(
                "This machine has no NVIDIA GPU, so a TensorRT engine cannot run here.",
                f'To run on the CPU, choose backend="onnxruntime": {on_the_cpu}.',
            )
        return settings

    def next_folder(self) -> Path | None:
        """A model may come to several engines, and each is a bundle of its own."""
        if self.output_dir is None:
            return None
        return Path(self.output_dir, f"engine_{next(_engine_numbers)}")
