"""Projects queries, keys and values together where they then go separate ways.

    q, k, v = (layer(x).view(batch, seq, -1, 64) for layer in layers)   # then into a cache

    before: three products of x
    after:  one product, and a Split

TensorRT joins them by itself, but not in a bucket, whose weights are inputs. For one token each
takes the time of a kernel, and hardly more for being wider.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import has_own_matrix, joined_weight
from graph_fixes.rewrite import Replacement, Rewriter, rule

_ON_THE_WAY = frozenset({"Add", "Mul", "Reshape", "Transpose"})
# Elements. Larger ones are a copy that counts in the host's memory, and a whole Llama ran slower.
_LARGEST = 2**22


@rule("MatMul")
def joined_projections(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.name in edit.memory:
        return edit.memory[node.name]
    products = [reader for reader in node.inputs[0].outputs if reader.op == "MatMul"]
    if len(products) != 3 or not edit.is_in_main_graph or not all(map(has_own_matrix, products)):
        return None
    ways = [_way_from(product) for product in products]
    # Those that go straight to their attention are for `packed_heads`.
    if not all("Reshape" in way for way in ways) or all(way[-1] == "Attention" for way in ways):
        return None
    weights = [product.inputs[1].values for product in products]
    if sum(each.size for each in weights) > _LARGEST:
        return None
    joined = edit.op("MatMul", node.inputs[0], joined_weight(products))
    parts = edit.ops("Split", 3, joined, [each.shape[1] for each in weights], axis=-1)
    edit.memory |= {product.name: part for product, part in zip(products, parts, strict=True)}
    return edit.memory[node.name]


def _way_from(node: gs.Node) -> list[str]:
    """The operators that its result goes through alone, and the first that does more."""
    readers = [each for each in node.outputs[0].outputs if each.op not in query.READS_NO_VALUES]
    if len(readers) != 1:
        return [""]
    return [readers[0].op, *(_way_from(readers[0]) if readers[0].op in _ON_THE_WAY else ())]
