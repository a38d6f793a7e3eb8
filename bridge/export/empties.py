"""Operators on tensors that have no elements at any size. Their results are known ahead.

ONNX leaves many such results open, and each runtime then gives another, or fails.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from bridge.export.operators.rules import aten


def settle_empty_tensors(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if not _is_plain_function(node) or (fills := _fills(node)) is None:
            continue
        if isinstance(node.meta["val"], Tensor):
            _fill(node, fills[0])
        elif all(user.target is operator.getitem for user in node.users):
            for user in list(node.users):
                _fill(user, fills[user.args[1]])
            module.graph.erase_node(node)
    module.recompile()


def _is_plain_function(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.name.startswith("aten::") and not schema.is_mutable


def _is_fixed(value: Any) -> bool:
    return isinstance(value, Tensor) and all(isinstance(size, int) for size in value.shape)


def _are_empty(values: list[Any]) -> bool:
    return bool(values) and all(_is_fixed(value) and 0 in value.shape for value in values)


def _fills(node: Node) -> list[Any] | None:
    """For each result, the one value that fills it."""
    results = pytree.tree_leaves(node.meta.get("val"))
    if _are_empty(results):
        return [0] * len(results)
    inputs = [source.meta.get("val") for source in node.all_input_nodes]
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_random or not _are_empty(inputs) or not all(map(_is_fixed, results)):
        return None
    # Where PyTorch raises, so will the model.
    with contextlib.suppress(RuntimeError, IndexError), warnings.catch_warnings(action="ignore"):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _real)
        assert callable(node.target)
        flat = [result.flatten() for result in pytree.tree_leaves(node.target(*args, **kwargs))]
        if all(x.isclose(x[:1], rtol=0, atol=0, equal_nan=True).all() for x in flat):
            return [x[0].item() if len(x) else 0 for x in flat]
    return None


def _real(node: Node) -> Any:
    return torch.empty(node.meta["val"].shape, dtype=node.meta["val"].dtype)


def _fill(node: Node, value: Any) -> None:
    """In place, since the program's signature knows its outputs by their nodes' names."""
    like = node.meta["val"]
    node.target, node.args = aten.full.default, (list(like.shape), value)
    node.kwargs = {"dtype": like.dtype, "device": like.device}
