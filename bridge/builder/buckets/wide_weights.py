"""Shapes the products of weight inputs so that TensorRT reads those where they lie.

It copies such an input on every call if its width is not aligned, as a vocabulary's seldom is, or
if the product has a single row. For GPT-2's head that is 77 MB, and for one token every weight.
"""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_graphsurgeon as gs

from bridge.runtime.bucket_files import StoredWeight
from graph_fixes import Model, Target, query
from graph_fixes.passes.speed.wide_sums import WIDE_SUM
from graph_fixes.products import PRODUCTS, scaled, with_bias
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Elements. A smaller weight is copied as quickly as the kernels added here are launched.
_VERY_LARGE = 2**21
_ALIGNMENT = 8


def read_in_place(model: Model, stored: dict[str, StoredWeight]) -> None:
    """Adds to `stored` the spare columns that its weights now need."""
    widths = {}
    for weight in (t for t in model.graph.inputs if t.name in stored and _suits(t)):
        depth, width = weight.shape
        stored[weight.name] = replace(stored[weight.name], spare=-width % _ALIGNMENT)
        for form in _forms(weight):
            form.shape, widths[form.name] = [depth, width + stored[weight.name].spare], width

    @rule(*PRODUCTS)
    def cut_back(node: gs.Node, edit: Rewriter) -> Replacement:
        rows, weight = node.inputs[:2]
        if (width := widths.get(weight.name)) is None:
            return None
        is_one_row = math.prod(rows.shape[:-1]) == 1
        if not is_one_row and width == weight.shape[1]:
            return None
        narrow = _narrow_rows(node) or rows
        narrow = edit.op("Concat", narrow, narrow, axis=-2) if is_one_row else narrow
        # The builder reads casts as a wide sum only where they lie right around the product.
        result = edit.cast(edit.op("MatMul", edit.cast(narrow, rows.dtype), weight), narrow.dtype)
        result = edit.slice(edit.slice(result, -2, 0, rows.shape[-2]), -1, 0, width)
        result = scaled(edit.cast(result, rows.dtype), node.attrs.get("alpha", 1.0), edit)
        return with_bias(result, node, edit)

    cut_back.run(model, Target())
    model.remove_dead_nodes()


def _narrow_rows(node: gs.Node) -> gs.Tensor | None:
    """Those of a product that `wide_sums` has put between casts."""
    cast = query.producer(node.inputs[0], "Cast")
    return cast.inputs[0] if cast and query.has_tag(node.outputs[0], WIDE_SUM) else None


def _forms(weight: gs.Tensor) -> list[gs.Tensor]:
    return [weight, *(node.outputs[0] for node in weight.outputs if node.op == "Cast")]


def _suits(weight: gs.Tensor) -> bool:
    """Whether it is a matrix that only rows are multiplied by, and worth the kernels."""
    if len(weight.shape) != 2:
        return False
    is_very_large = math.prod(weight.shape) >= _VERY_LARGE
    return all(
        (node.op == "Cast" and form is weight and node.outputs[0].outputs)
        or (
            _multiplies_rows(node)
            and [t is form for t in node.inputs[:2]] == [False, True]
            and (is_very_large or _is_one_token(node.inputs[0]))
        )
        for form in _forms(weight)
        for node in form.outputs
    )


def _is_one_token(rows: gs.Tensor) -> bool:
    """In a decoder's step, what is added here fuses with the kernels between the products."""
    return len(rows.shape) == 3 and math.prod(rows.shape[:-1]) == 1


def _multiplies_rows(node: gs.Node) -> bool:
    shape = node.inputs[0].shape
    is_plain = not node.attrs.get("transA") and not node.attrs.get("transB")
    return node.op in PRODUCTS and is_plain and query.is_static(shape) and len(shape) > 1
