"""The passes that run last, in this order, on the copy of the graph that TensorRT builds.

They depend on the precision, the profiles and the library's release. The bundle's graph goes
without them, so that it can be built again for another release.
"""

from graph_fixes.passes.speed.open_attention import open_attention
from graph_fixes.passes.speed.recurrent_loop import recurrent_loop
from graph_fixes.passes.workarounds.crowded_scatter import crowded_scatter
from graph_fixes.passes.workarounds.distinct_rows import distinct_rows
from graph_fixes.passes.workarounds.distinct_widths import distinct_widths
from graph_fixes.passes.workarounds.pointwise_convolutions import pointwise_convolutions
from graph_fixes.passes.workarounds.shifted_chains import shifted_chains
from graph_fixes.passes.workarounds.short_chains import short_chains
from graph_fixes.passes.workarounds.small_products import small_products
from graph_fixes.passes.workarounds.subtracted_products import subtracted_products

ENGINE_PASSES = (
    recurrent_loop,
    small_products,
    short_chains,
    shifted_chains,
    open_attention,
    pointwise_convolutions,
    crowded_scatter,
    subtracted_products,
    distinct_rows,
    distinct_widths,
)
