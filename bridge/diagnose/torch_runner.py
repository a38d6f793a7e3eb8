"""A PyTorch model as a Polygraphy runner."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bridge.diagnose import feeds
from bridge.diagnose.runners import FlatRunner
from bridge.diagnose.tensor_files import Feed
from bridge.export import programs
from bridge.export.call import ExampleCall
from bridge.export.reference import EagerReference
from bridge.export.scope import borrowed
from bridge.runtime import arrays
from bridge.signature import Input, Output, Signature


class TorchRunner(FlatRunner):
    """One example call gives the inputs and outputs the names that an engine would have.

    The model runs as it does for verification: in eval mode, without TF32, and left as it was.
    """

    def __init__(
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, prefix="pytorch")
        self.model, self.args, self.kwargs = model, args, kwargs
        self._module = programs.as_module(model)
        self.call = ExampleCall(self._module, args, kwargs)
        self.example = {name: arrays.to_numpy(value) for name, value in self.call.tensors.items()}
        # PyTorch takes any size.
        self.inputs = tuple(
            Input(name, a.dtype.name, a.dtype.name, tuple(f"any_{i}_{j}" for j in range(a.ndim)))
            for i, (name, a) in enumerate(self.example.items())
        )
        self.least = feeds.sizes_of(self.inputs, self.example)

    def activate_impl(self) -> None:
        call = self.call
        args, kwargs = call.with_tensors([t.detach().clone() for t in call.tensors.values()])
        with borrowed(self._module):
            result, leaves = call.flatten_result(self._module(*args, **kwargs))
        types = {name: arrays.dtype_name(leaf.dtype) for name, leaf in leaves.items()}
        outputs = tuple(Output(name, dtype, dtype, None) for name, dtype in types.items())
        signature = Signature(call.positional, call.arguments, {}, (*self.inputs,), outputs, result)
        self._names = list(leaves)
        self._reference = EagerReference(self._module, call, signature)

    def run(self, inputs: list[Any]) -> Feed:
        return dict(zip(self._names, self._reference(inputs), strict=True))
