"""Shapes the products of weight inputs so that TensorRT reads those where they lie.

It copies such an input on every call if its width is not aligned, as a vocabulary's seldom is, or
if the product has a single row. For GPT-2's head that is 77 MB, and for one token every weight.

A decoder's step also takes its weights in a few parts of their depth, as one batched
product. That occupies more of the GPU, and the next kernel adds the parts at no cost.
"""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_graphsurgeon as gs

from bridge.runtime.bucket_files import StoredWeight
from graph_fixes import Model, Target, query
from graph_fixes.passes.speed.wide_sums import WIDE_SUM
from graph_fixes.products import PRODUCTS, scaled, sum_of_parts, with_bias
from graph_fixes.rewrite import Replacement, Rewriter, rule

# Elements. A smaller weight is copied as quickly as the kernels added here are launched.
_VERY_LARGE = 2**21
_ALIGNMENT = 8
_MOST_TOKENS = 8
# Elements. A vocabulary's head occupies the whole GPU as it is.
_LARGEST_IN_PARTS = 2**25
_SHORTEST_PART, _MOST_PARTS = 192, 4


def read_in_place(model: Model, stored: dict[str, StoredWeight]) -> None:
    """Adds to `stored` the spare columns that its weights now need."""
    widths = {}
    for weight in (t for t in model.graph.inputs if t.name in stored and _suits(t)):
        (depth, width), parts = weight.shape, _parts(weight)
        if spare := -width % _ALIGNMENT:
            # Buckets share weights by name, and another may take this one as it is.
            plain, weight.name = weight.name, f"{weight.name}+{spare}"
            stored[weight.name] = replace(stored.pop(plain), spare=spare)
        shape = [*[parts] * (parts > 1), depth // parts, width + spare]
        for form in _forms(weight):
            form.shape, widths[form.name] = list(shape), width

    @rule(*PRODUCTS)
    def cut_back(node: gs.Node, edit: Rewriter) -> Replacement:
        rows, weight = node.inputs[:2]
        if (width := widths.get(weight.name)) is None:
            return None
        is_one_row, is_whole = math.prod(rows.shape[:-1]) == 1, len(weight.shape) == 2
        if not is_one_row and is_whole and width == weight.shape[1]:
            return None
        narrow = _narrow_rows(node) or rows
        # Unlike a Concat, this fuses with a norm before it.
        narrow = edit.op("Mul", narrow, [[1], [0]]) if is_one_row else narrow
        result = (_product if is_whole else _in_parts)(narrow, weight, edit)
        result = edit.slice(edit.slice(result, -2, 0, rows.shape[-2]), -1, 0, width)
        result = scaled(edit.cast(result, rows.dtype), node.attrs.get("alpha", 1.0), edit)
        return with_bias(result, node, edit)

    cut_back.run(model, Target())
    model.remove_dead_nodes()


def _product(rows: gs.Tensor, weight: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    # The builder reads casts as a wide sum only where they lie right around the product.
    return edit.cast(edit.op("MatMul", edit.cast(rows, weight.dtype), weight), rows.dtype)


def _in_parts(rows: gs.Tensor, weight: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    parts, depth, width = weight.shape
    stacked = edit.transpose(edit.reshape(rows, -1, parts, depth), [1, 0, 2])
    total = sum_of_parts(_product(stacked, weight, edit), edit)
    return edit.reshape(edit.cast(total, rows.dtype), *rows.shape[:-1], width)


def _parts(weight: gs.Tensor) -> int:
    """Timed on an H200 for the weights of T5-base, and of a Llama of width 2048."""
    depth, width = weight.shape
    is_step = all(_narrow_rows(node) and _is_step(node.inputs[0]) for node in _products_of(weight))
    parts = _MOST_PARTS if depth >= width else 2
    is_even = depth >= parts * _SHORTEST_PART and depth % (parts * 32) == 0
    return parts if is_step and is_even and depth * width <= _LARGEST_IN_PARTS else 1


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
            and (is_very_large or _is_step(node.inputs[0]))
        )
        for form in _forms(weight)
        for node in form.outputs
    )


def _products_of(weight: gs.Tensor) -> list[gs.Node]:
    return [node for form in _forms(weight) for node in form.outputs if node.op in PRODUCTS]


def _is_step(rows: gs.Tensor) -> bool:
    """In a decoder's step, what is added here fuses with the kernels between the products."""
    return len(rows.shape) == 3 and rows.shape[1] == 1 and rows.shape[0] <= _MOST_TOKENS


def _multiplies_rows(node: gs.Node) -> bool:
    shape = node.inputs[0].shape
    is_plain = not node.attrs.get("transA") and not node.attrs.get("transB")
    return node.op in PRODUCTS and is_plain and query.is_static(shape) and len(shape) > 1
