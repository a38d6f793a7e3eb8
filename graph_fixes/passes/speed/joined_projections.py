"""Projects a decoder's queries, keys and values together, and so its gate and what it gates.

    q, k, v = (layer(x).view(batch, seq, -1, 64) for layer in layers)   # then into a cache
    hidden = F.silu(self.gate(x)) * self.up(x)

    before: three products of x, and two
    after:  one product and a Split each

TensorRT joins them by itself, but not in a bucket, whose weights are inputs. For one token each
takes the time of a kernel, and a wider one reads its weight faster.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.products import has_own_matrix, joined_weight
from graph_fixes.rewrite import Replacement, Rewriter, rule

_ON_THE_WAY = frozenset({"Add", "Mul", "Reshape", "Transpose"})
# From a gate to its product, in a GELU that is written by hand.
_MOST_STEPS = 10


@rule("MatMul")
def joined_projections(node: gs.Node, edit: Rewriter) -> Replacement:
    if node.name in edit.memory:
        return edit.memory[node.name]
    products = [reader for reader in node.inputs[0].outputs if reader.op == "MatMul"]
    if not edit.is_in_main_graph or not all(map(has_own_matrix, products)):
        return None
    is_decoder = bool(edit.memory)
    if not (_fill_a_cache(products) or (is_decoder and _are_gated(products))):
        return None
    widths = [product.inputs[1].shape[1] for product in products]
    joined = edit.op("MatMul", node.inputs[0], joined_weight(products))
    parts = edit.ops("Split", len(widths), joined, widths, axis=-1)
    edit.memory |= {product.name: part for product, part in zip(products, parts, strict=True)}
    return edit.memory[node.name]


def _fill_a_cache(products: list[gs.Node]) -> bool:
    ways = list(map(_way_from, products))
    # Those that go straight to their attention are for `packed_heads`.
    is_packed = all(way[-1] == "Attention" for way in ways)
    return len(ways) == 3 and all("Reshape" in way for way in ways) and not is_packed


def _are_gated(products: list[gs.Node]) -> bool:
    return len(products) == 2 and bool(set.intersection(*map(_factor_in, products)))


def _factor_in(product: gs.Node) -> set[str]:
    """The multiplications that its result reaches entry by entry."""
    nodes, found = [product], set()
    for _ in range(_MOST_STEPS):
        readers = (reader for node in nodes for reader in node.outputs[0].outputs)
        nodes = [reader for reader in readers if reader.op in query.ELEMENTWISE]
        found |= {node.name for node in nodes if node.op == "Mul"}
    return found


def _way_from(node: gs.Node) -> list[str]:
    """The operators that its result goes through alone, and the first that does more."""
    readers = [each for each in node.outputs[0].outputs if each.op not in query.READS_NO_VALUES]
    if len(readers) != 1:
        return [""]
    return [readers[0].op, *(_way_from(readers[0]) if readers[0].op in _ON_THE_WAY else ())]
