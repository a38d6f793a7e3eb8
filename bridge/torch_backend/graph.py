"""One graph from dynamo, as the function that dynamo calls in its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from bridge.errors import RunError
from bridge.torch_backend.declared import Arguments, Declared
from bridge.torch_backend.settings import Settings
from bridge.torch_backend.sizes import SizeSpace
from bridge.torch_backend.stage import Context, Stage
from bridge.torch_backend.values import TensorInfo, describe


class CompiledGraph:
    def __init__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        """Takes from dynamo what is gone once it has finished compiling."""
        self._module, self._options = module, options
        nodes = list(module.graph.nodes)
        self._infos = {node: describe(node) for node in nodes}
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._outputs = nodes[-1].args[0]
        self._arguments = Arguments(self._inputs)
        self._space = SizeSpace(
            [n.meta["example_value"] for n in self._inputs], self._infos.values()
        )
        self._weights = {
            node
            for node, example in zip(self._inputs, examples, strict=True)
            if isinstance(example, torch.nn.Parameter)
            or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        }
        for node in self._inputs:
            reads_number = all(user.target == "item" for user in node.users)
            is_number = node.meta["grapharg"].pass_arg_as_tensor
            node.meta["is_float_argument"] = is_number and reads_number
        # Everything here runs without gradients, so only the last switch has a lasting effect.
        switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
        self._final_grad_mode = switches[-1].args[0] if switches else None
        self._body = [n for n in nodes if n.op.startswith("call") and n not in switches]
        self._attributes = [node for node in self._outputs if _is_attribute(node)]
        self._differentiable = [
            index
            for index, node in enumerate(self._outputs)
            if isinstance(info := self._infos.get(node), TensorInfo) and info.requires_grad
        ]
        self._stage: Stage | None = None

    def run(self, *arguments: Any) -> list[Any]:
        if not self._body:
            return self._module.forward(*arguments)
        stage = self._stage or self._first_stage()
        results = dict(zip(self._inputs, arguments, strict=True))
        results.update({node: getattr(self._module, str(node.target)) for node in self._attributes})
        sizes = {name: arguments[index] for name, index in self._space.positions.items()}
        with torch.no_grad():
            stage.run(results, sizes)
        outputs = [results[node] if isinstance(node, Node) else node for node in self._outputs]
        if self._differentiable and torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            for index in self._differentiable:
                if not outputs[index].requires_grad:
                    outputs[index] = _NoBackward.apply(anchor, [outputs[index]])
        if self._final_grad_mode is not None:
            torch.set_grad_enabled(self._final_grad_mode)
        return outputs

    def _first_stage(self) -> Stage:
        settings = Settings.read(self._options)
        declared = Declared(settings, self._arguments, self._infos)
        context = Context(settings, self._infos, self._weights, self._space, declared)
        self._stage = Stage(self._body, context)
        return self._stage


def _is_attribute(node: Any) -> bool:
    return isinstance(node, Node) and node.op == "get_attr"


class _NoBackward(torch.autograd.Function):
    """Without it, backward() would succeed and leave the compiled part without gradients."""

    @staticmethod
    def forward(_: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> Any:
        raise RunError(
            "A model compiled with onnx_bridge has no gradients.",
            "Train the model as it was before torch.compile, or with another backend.",
        )
