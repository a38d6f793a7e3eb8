"""What decides the result for a PyTorch model: what it holds, and what it does."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bridge.export import Request
from bridge.export.call import ExampleCall
from bridge.export.reference import EagerReference
from bridge.export.scope import borrowed
from bridge.pipeline.reuse.digest import Digest, is_installed
from bridge.runtime import arrays
from bridge.signature import Signature

_TORCH_FOLDER = str(Path(torch.__file__).parent)
_OWN_FOLDER = f"{Path(__file__).parent.parent}/"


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
        digest.add((torch.__version__, self._ranges, repr(self._call.arguments)))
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
        ran: dict[types.CodeType, dict[str, Any]] = {}

        def note(frame: types.FrameType, event: str, _: object) -> None:
            if event == "call":
                ran.setdefault(frame.f_code, frame.f_globals)

        profiler = sys.getprofile()
        with borrowed(self._module), torch.random.fork_rng(devices=[]):
            for module in self._module.modules():  # `borrowed` puts the user's own back.
                own = module._buffers
                own.update({name: b.clone() for name, b in own.items() if b is not None})
            for tensor in (*tensors, *self._module.parameters(), *self._module.buffers()):
                digest.know(tensor)
            with _Recording(digest):
                sys.setprofile(note)
                try:
                    self._module(*args, **kwargs)
                finally:
                    sys.setprofile(profiler)
        for module in self._module.modules():
            digest.know(module)
        for code, names in ran.items():
            if not is_installed(code.co_filename) and not code.co_filename.startswith(_OWN_FOLDER):
                digest.add_code(code, names)
        # A library's files that hold the model's classes: they can change within one version.
        homes = {sys.modules.get(type(module).__module__) for module in self._module.modules()}
        for file in sorted(filter(None, (getattr(home, "__file__", None) for home in homes))):
            if is_installed(file) and not file.startswith(_TORCH_FOLDER):
                digest.add_file(Path(file))

    def example(self, signature: Signature) -> tuple[list[np.ndarray], Sequence[np.ndarray]]:
        """The example's tensors, and what the model makes of them today."""
        inputs = [arrays.to_numpy(tensor) for tensor in self._call.tensors.values()]
        return inputs, EagerReference(self._module, self._call, signature)(inputs)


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
