"""The copy of the graph that TensorRT's parser reads, with the spellings that only it takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from bridge.builder import (
    crowded_scatter,
    distinct_rows,
    distinct_widths,
    open_attention,
    pointwise_convolutions,
    shifted_chains,
    subtracted_products,
)
from bridge.builder.short_chains import short_chains
from bridge.builder.small_products import spell_out_small_products
from graph_fixes import Origin


def _attention(node: ir.Node) -> None:
    # Otherwise the build fails wherever no fused kernel fits, which is always so in float32.
    node.attributes.add(ir.AttrInt64("TRT_decomposable", 1))


def _grid_sample(node: ir.Node) -> None:
    # TensorRT knows the modes by their names before opset 20. The pass grid_sample mends "linear".
    if node.attributes.get_string("mode") == "cubic":
        node.attributes.add(ir.AttrString("mode", "bicubic"))


_RESPELLINGS: dict[str, Callable[[ir.Node], None]] = {
    "Attention": _attention,
    "GridSample": _grid_sample,
}


def optional_rewrites(
    pins: Sequence[distinct_rows.Pin] = (),
) -> dict[str, Callable[[ir.Model], None]]:
    """In order, by the names that `skip_passes` takes."""
    return {
        shifted_chains.NAME: shifted_chains.shifted_chains,
        open_attention.NAME: open_attention.open_attention,
        pointwise_convolutions.NAME: pointwise_convolutions.pointwise_convolutions,
        crowded_scatter.NAME: crowded_scatter.crowded_scatter,
        subtracted_products.NAME: subtracted_products.subtracted_products,
        distinct_rows.NAME: lambda model: distinct_rows.distinct_rows(model, pins),
        distinct_widths.NAME: distinct_widths.distinct_widths,
    }


def write_parser_copy(
    graph: Path, copy: Path, skipped: Collection[str] = (), pins: Sequence[distinct_rows.Pin] = ()
) -> dict[str, Origin]:
    """The copy points to the same weights file. Returns origins, by node and by tensor name."""
    model = ir.load(graph)
    spell_out_small_products(model)
    short_chains(model)
    for name, rewrite in optional_rewrites(pins).items():
        if name not in skipped:
            rewrite(model)
    origins: dict[str, Origin] = {}
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.domain == "" and node.op_type in _RESPELLINGS:
            _RESPELLINGS[node.op_type](node)
        if origin := Origin.from_metadata(node.metadata_props):
            names = (node.name, *(value.name for value in node.outputs))
            origins.update(dict.fromkeys(filter(None, names), origin))
    ir.save(model, copy)
    return origins
