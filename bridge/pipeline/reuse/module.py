"""What decides the result for a PyTorch model: what it holds, and what it does."""

from __future__ import annotations

import inspect
import io
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bridge import bundle
from bridge.bundle.reference import read_case
from bridge.export import Request
from bridge.export.call import ExampleCall
from bridge.export.code import is_installed, is_users, texts
from bridge.export.reference import EagerReference
from bridge.export.scope import borrowed
from bridge.pipeline.reuse.digest import Digest, is_setting, settings_of
from bridge.runtime import arrays
from bridge.signature import Signature

_TORCH_FOLDER = str(Path(torch.__file__).parent)


class ModuleSource:
    def __init__(self, model: Any, request: Request) -> None:
        args, kwargs = request.args, request.kwargs
        self._ranges = None
        if isinstance(model, torch.export.ExportedProgram):
            self._ranges = str(model.range_constraints)
            if isinstance(args, tuple) and not args and not kwargs:
                args, kwargs = model.example_inputs
            model = model.module()
        # What torch.compile or DataParallel wrapped is what gets converted.
        while hasattr(model, "_orig_mod") or isinstance(model, torch.nn.DataParallel):
            model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
        self._module: torch.nn.Module = model
        self._call = ExampleCall(model, args, kwargs)
        self.device = next((t.device.index for t in self._call.tensors.values() if t.is_cuda), 0)

    def add_state(self, digest: Digest) -> None:
        """The weights, the classes, and the example's form. The model does not run for this."""
        digest.add(
            (
                torch.__version__,
                str(torch.get_default_dtype()),
                self._ranges,
                repr(self._call.arguments),
            )
        )
        for tensor in self._call.tensors.values():
            bounds = sorted(map(repr, getattr(tensor, "_dynamo_dynamic_range", ())))
            marks = getattr(tensor, "_dynamo_dynamic_indices", None)
            digest.add((tuple(tensor.shape), str(tensor.dtype), tensor.device.type, marks, bounds))
        modules = list(self._module.named_modules())
        for _, module in modules:
            digest.know(module)
        for name, module in modules:
            # An fx graph shows in its code, and holds much that differs between processes.
            is_graph = isinstance(module, torch.fx.GraphModule)
            held = (module._parameters, module._buffers, module.code) if is_graph else vars(module)
            digest.add(name)
            digest.add(held)
            digest.add(None if is_graph else type(module))

    def add_behaviour(self, digest: Digest) -> None:
        """Run the example, and add each function that ran and each torch call with its arguments.

        That takes in whatever else the model reads: a global, an environment variable, a file.
        """
        tensors = [tensor.detach().clone() for tensor in self._call.tensors.values()]
        args, kwargs = self._call.with_tensors(tensors)
        reads = _Reads()
        profiler = sys.getprofile()
        with borrowed(self._module), torch.random.fork_rng(devices=[]):
            for module in self._module.modules():  # `borrowed` puts the user's own back.
                own = module._buffers
                own.update({name: b.clone() for name, b in own.items() if b is not None})
            for tensor in (*tensors, *self._module.parameters(), *self._module.buffers()):
                digest.know(tensor)
            with _Recording(digest):
                sys.setprofile(reads.note)
                try:
                    self._module(*args, **kwargs)
                finally:
                    sys.setprofile(profiler)
        for module in self._module.modules():
            digest.know(module)
        for code, names in reads.code.items():
            digest.add_code(code, names)
        digest.add(reads.answers)
        for path in filter(Path.is_file, reads.files):
            digest.add_file(path)
        _add_library(digest, list(dict.fromkeys(map(type, self._module.modules()))))

    def has_example(self, folder: Path, manifest: bundle.Manifest) -> bool:
        """Whether the bundle was checked on this very example."""
        own = [arrays.to_numpy(tensor) for tensor in self._call.tensors.values()]
        stored = (read_case(folder, manifest, i)[0] for i in range(len(manifest.cases)))
        return any(all(map(np.array_equal, own, inputs)) for inputs in stored)

    def example(self, signature: Signature) -> tuple[list[np.ndarray], Sequence[np.ndarray]]:
        """The example's tensors, and what the model makes of them today."""
        inputs = [arrays.to_numpy(tensor) for tensor in self._call.tensors.values()]
        return inputs, EagerReference(self._module, self._call, signature)(inputs)


def _add_library(digest: Digest, kinds: Sequence[type]) -> None:
    """The files of the model's classes, and their globals, can change within one version."""
    for name in sorted({kind.__module__ for kind in kinds}):
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        own = [kind for kind in kinds if kind.__module__ == name]
        if is_installed(file) and not file.startswith(_TORCH_FOLDER):
            digest.add_file(Path(file))
            digest.add(settings_of(sys.modules[name]))
            members = (
                inspect.unwrap(m) for k in own for m in vars(k).values() if inspect.isfunction(m)
            )
            # Among them are the names of the environment variables that it reads.
            digest.add([texts(member.__code__) for member in members if inspect.isfunction(member)])


class _Reads:
    """What the user's code takes in while it runs, whether or not the example's result shows it."""

    def __init__(self) -> None:
        # With its globals.
        self.code: dict[types.CodeType, dict[str, Any]] = {}
        # What the functions that it called returned, as os.getenv and json.load do.
        self.answers: list[str] = []
        self.files: list[Path] = []

    def note(self, frame: types.FrameType, event: str, value: Any) -> None:
        if event == "return":
            if frame.f_back and frame.f_back.f_code in self.code and is_setting(value):
                self.answers.append(repr(value))
        elif event == "call" and is_users(frame.f_code.co_filename):
            self.code.setdefault(frame.f_code, frame.f_globals)
        elif event == "c_call" and frame.f_code in self.code:
            file: Any = getattr(value, "__self__", None)
            if isinstance(file, io.IOBase) and value.__name__.startswith("read"):
                self.files.append(Path(str(getattr(file, "name", ""))))


class _Recording(TorchFunctionMode):
    """Tensors that the run itself makes count by identity, so the example's values play no part."""

    def __init__(self, digest: Digest) -> None:
        super().__init__()
        self._digest = digest

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        profiler = sys.getprofile()
        sys.setprofile(None)
        self._digest.add((getattr(func, "__name__", ""), args, kwargs))
        sys.setprofile(profiler)
        result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._digest.know(leaf)
        return result
