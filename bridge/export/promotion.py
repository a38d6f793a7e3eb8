"""Makes PyTorch's implicit casts explicit, since ONNX has none."""

from __future__ import annotations

from typing import Any

import torch
from torch.onnx._internal.fx.passes import type_promotion

from bridge.export.operators.axes import promoted_type
from bridge.export.operators.rules import aten


def promote_types(root: torch.fx.GraphModule) -> None:
    for module in root.modules():
        assert isinstance(module, torch.fx.GraphModule)
        step = type_promotion.InsertTypePromotion(module)
        step.interpreter = _Interpreter(module, step.interpreter.type_promotion_table)
        step.run()


class _Interpreter(type_promotion._TypePromotionInterpreter):
    """torch's own works out every node's sizes again, and only some operators promote."""

    def run_node(self, n: torch.fx.Node) -> Any:
        promotes = type_promotion.get_type_promotion_rule(n, self.type_promotion_table)
        if n.op == "call_function" and not promotes and "val" in n.meta:
            return n.meta["val"]
        if promotes:
            self._make_first_a_tensor(n)
        return super().run_node(n)

    def _make_first_a_tensor(self, n: torch.fx.Node) -> None:
        """As in `1.0 - mask`. After a cast, torch finds no overload that begins with a number."""
        args, _ = self.fetch_args_kwargs_from_env(n)
        if len(args) < 2 or isinstance(args[0], torch.Tensor | list | tuple):
            return
        assert isinstance(n.target, torch._ops.OpOverload)
        if (
            isinstance(args[1], torch.Tensor)
            and str(n.target._schema.arguments[0].type) == "Tensor"
        ):
            settings = {"dtype": promoted_type(*args[:2])}
            with self._set_current_node(n), n.graph.inserting_before(n):
                first = self._create_node(
                    n.graph, "call_function", aten.scalar_tensor.default, n.args[:1], settings
                )
            n.update_arg(0, first)
