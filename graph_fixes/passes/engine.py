"""The passes that run last, in this order, on the copy of the graph that TensorRT builds.

They depend on the precision, the profiles and the library's release. The bundle's graph goes
without them, so that it can be built again for another release.
"""

from graph_fixes.passes.lower.attention_forms import attention_forms
from graph_fixes.passes.lower.boolean_math import boolean_math
from graph_fixes.passes.lower.exact_remainder import exact_remainder
from graph_fixes.passes.lower.integer_math import integer_math
from graph_fixes.passes.lower.long_scatter import long_scatter
from graph_fixes.passes.lower.low_ranks import low_ranks
from graph_fixes.passes.lower.narrow_types import narrow_types
from graph_fixes.passes.lower.symbolic_expand import symbolic_expand
from graph_fixes.passes.speed.few_pixels import few_pixels
from graph_fixes.passes.speed.one_query import one_query
from graph_fixes.passes.speed.open_attention import open_attention
from graph_fixes.passes.speed.recurrent_loop import recurrent_loop
from graph_fixes.passes.speed.thin_convolution import thin_convolution
from graph_fixes.passes.speed.token_convolution import token_convolution
from graph_fixes.passes.speed.wide_attention import wide_attention
from graph_fixes.passes.speed.wide_sums import wide_sums
from graph_fixes.passes.tidy.common_nodes import common_nodes
from graph_fixes.passes.tidy.fold_constants import fold_constants
from graph_fixes.passes.tidy.no_ops import no_ops
from graph_fixes.passes.workarounds.crowded_scatter import crowded_scatter
from graph_fixes.passes.workarounds.distinct_rows import distinct_rows
from graph_fixes.passes.workarounds.distinct_widths import distinct_widths
from graph_fixes.passes.workarounds.early_reads import early_reads
from graph_fixes.passes.workarounds.gated_bias import gated_bias
from graph_fixes.passes.workarounds.late_resize import late_resize
from graph_fixes.passes.workarounds.lost_slice import lost_slice
from graph_fixes.passes.workarounds.nested_sums import nested_sums
from graph_fixes.passes.workarounds.open_groups import open_groups
from graph_fixes.passes.workarounds.pointwise_convolutions import pointwise_convolutions
from graph_fixes.passes.workarounds.rounded_operands import rounded_operands
from graph_fixes.passes.workarounds.second_query import second_query
from graph_fixes.passes.workarounds.shifted_chains import shifted_chains
from graph_fixes.passes.workarounds.short_chains import short_chains
from graph_fixes.passes.workarounds.small_products import small_products
from graph_fixes.passes.workarounds.subtracted_products import subtracted_products
from graph_fixes.passes.workarounds.uniform_bias import uniform_bias

# First, in a bucket's graph: for the nodes that padding adds, and for its fixed shapes.
AFTER_PADDING = (
    no_ops,
    common_nodes,
    fold_constants,
    attention_forms,
    symbolic_expand,
    long_scatter,
    narrow_types,
    boolean_math,
    integer_math,
    low_ranks,
    thin_convolution,
)
ENGINE_PASSES = (
    exact_remainder,
    late_resize,
    recurrent_loop,
    few_pixels,
    token_convolution,
    open_groups,
    rounded_operands,
    small_products,
    short_chains,
    shifted_chains,
    nested_sums,
    lost_slice,
    one_query,
    second_query,
    wide_attention,
    open_attention,
    pointwise_convolutions,
    uniform_bias,
    gated_bias,
    crowded_scatter,
    subtracted_products,
    distinct_rows,
    distinct_widths,
    wide_sums,
    early_reads,
)
