"""Makes PyTorch's implicit casts explicit, since ONNX has none."""

from __future__ import annotations

from typing import Any

import torch
from torch.onnx._internal.fx.passes import type_promotion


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
        return super().run_node(n)
