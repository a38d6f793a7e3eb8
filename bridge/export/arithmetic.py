"""Takes the arithmetic on sizes that torch's exporter would translate inexactly, or not at all.

The exporter computes floats in float32, where floor(90 * 0.7) is 63 and Python says 62, and it
rounds `-n // 8` towards zero.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bridge.errors import ExportError, Place
from bridge.export import refusals
from bridge.export.failures import UNTRANSLATABLE
from bridge.export.operators.rules import UnsupportedError
from bridge.export.size_nodes import SizeNodes
from bridge.export.symbols import SYMBOLIC, Symbols, has_float_operand
from bridge.shapes import Dim
from graph_fixes import Model, formulas, spans
from graph_fixes.formulas import Tree

_MISTRANSLATED = (operator.pow, operator.and_, operator.or_, operator.lshift, operator.rshift)


def set_aside(
    module: torch.fx.GraphModule,
    symbols: Symbols,
    ranges: spans.Ranges,
    is_translated: Callable[[Any], bool],
) -> dict[str, Tree]:
    """Leaves a stand-in for each such number, and returns their formulas by name."""

    def may_be_negative(operand: Any) -> bool:
        if (tree := symbols.of_node(operand)) is not None:
            return (spans.span_of(tree, ranges) or (-1,))[0] < 0
        return not statically_known_true(operand.meta["val"] >= 0)

    numbers = [n for n in refusals.calls(module) if isinstance(n.meta.get("val"), SYMBOLIC)]
    inexact: dict[torch.fx.Node, Tree] = {}
    for node in numbers:
        is_float = isinstance(node.meta["val"], torch.SymFloat)
        is_division = node.target in (operator.floordiv, operator.mod)
        is_signed = is_division and not is_float and any(map(may_be_negative, node.args))
        is_rounded = has_float_operand(node) and (is_division or not is_float)
        if (
            is_signed
            or is_rounded
            or node.target in _MISTRANSLATED
            or not is_translated(node.target)
        ):
            if (tree := symbols.of_node(node)) is not None:
                inexact[node] = ("float", tree) if is_float else tree
            elif is_signed and node.target is operator.floordiv:
                _divide_evenly(node)
    for number, node in enumerate(inexact):
        # The graphs of torch.cond name their nodes on their own.
        node.name = f"exact_size_{number}"
        node.target, node.args, node.kwargs = operator.neg, (0,), {}
    for node in reversed(numbers):
        if not node.users:
            node.graph.erase_node(node)
            inexact.pop(node, None)
    return {node.name: tree for node, tree in inexact.items()}


def _divide_evenly(node: torch.fx.Node) -> None:
    """For a number from the data. ONNX's remainder is Python's."""
    with node.graph.inserting_before(node):
        rest = node.graph.call_function(operator.mod, node.args)
        multiple = node.graph.call_function(operator.sub, (node.args[0], rest))
    rest.meta, multiple.meta = dict(node.meta), dict(node.meta)
    node.update_arg(0, multiple)


def put_back(
    model: Model, aside: dict[str, Tree], dims: Sequence[Sequence[Dim]], ranges: spans.Ranges
) -> dict[str, Tree]:
    """Computes what was set aside. Returns the formulas of the new integers, by tensor name."""
    if not aside:
        return {}
    sizes = SizeNodes(model, dims, ranges)
    for node in model.nodes():
        if (tree := aside.get(node.outputs[0].name)) is None:
            continue
        sizes.edit.anchor = node
        try:
            exact = sizes.scalar(tree)
        except UnsupportedError as error:
            place = Place(model.origins.get(node.name), error.why, error.advice)
            raise ExportError(UNTRANSLATABLE, places=[place]) from None
        node.op, node.inputs = "Identity", [sizes.edit.cast(exact, node.outputs[0].dtype)]
        if not formulas.is_float(tree):
            sizes.formulas[node.outputs[0].name] = tree
    model.graph.nodes = [*sizes.edit.nodes, *model.graph.nodes]
    return sizes.formulas
