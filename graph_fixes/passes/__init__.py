"""The passes, in the order in which they run."""

from graph_fixes.passes.lower.attention_forms import attention_forms
from graph_fixes.passes.lower.bit_operations import bit_operations
from graph_fixes.passes.lower.boolean_index_put import boolean_index_put
from graph_fixes.passes.lower.boolean_math import boolean_math
from graph_fixes.passes.lower.bounded_sizes import bounded_sizes
from graph_fixes.passes.lower.centred_groups import centred_groups
from graph_fixes.passes.lower.deform_conv import deform_conv
from graph_fixes.passes.lower.empty_reductions import empty_reductions
from graph_fixes.passes.lower.exact_sums import exact_sums
from graph_fixes.passes.lower.float_quantization import float_quantization
from graph_fixes.passes.lower.fold_patches import fold_patches
from graph_fixes.passes.lower.fourier import fourier
from graph_fixes.passes.lower.function_bodies import function_bodies
from graph_fixes.passes.lower.implied_axes import implied_axes
from graph_fixes.passes.lower.integer_math import integer_math
from graph_fixes.passes.lower.keep_nan import keep_nan
from graph_fixes.passes.lower.level_products import level_products
from graph_fixes.passes.lower.long_scatter import long_scatter
from graph_fixes.passes.lower.long_sort import long_sort
from graph_fixes.passes.lower.low_ranks import low_ranks
from graph_fixes.passes.lower.narrow_types import narrow_types
from graph_fixes.passes.lower.narrow_weights import narrow_weights
from graph_fixes.passes.lower.nearest_resize import nearest_resize
from graph_fixes.passes.lower.open_clip import open_clip
from graph_fixes.passes.lower.pool_nan import pool_nan
from graph_fixes.passes.lower.pooling import pooling
from graph_fixes.passes.lower.quantized_operators import quantized_operators
from graph_fixes.passes.lower.recurrent_layout import recurrent_layout
from graph_fixes.passes.lower.reshape_wildcard import reshape_wildcard
from graph_fixes.passes.lower.roi_align import roi_align
from graph_fixes.passes.lower.scatter_reductions import scatter_reductions
from graph_fixes.passes.lower.selections import selections
from graph_fixes.passes.lower.sort_nan import sort_nan
from graph_fixes.passes.lower.symbolic_expand import symbolic_expand
from graph_fixes.passes.lower.volume_sample import volume_sample
from graph_fixes.passes.speed import SPEED_PASSES
from graph_fixes.passes.speed.roi_pyramid import roi_pyramid
from graph_fixes.passes.tidy.common_nodes import common_nodes
from graph_fixes.passes.tidy.fold_constants import fold_constants
from graph_fixes.passes.tidy.lstm_weights import lstm_weights
from graph_fixes.passes.tidy.no_ops import no_ops
from graph_fixes.passes.tidy.pad_widths import pad_widths
from graph_fixes.passes.tidy.sequences import sequences
from graph_fixes.passes.workarounds.branches import branches
from graph_fixes.passes.workarounds.counted_loop import counted_loop
from graph_fixes.passes.workarounds.grid_sample import grid_sample
from graph_fixes.passes.workarounds.stable_logs import stable_logs
from graph_fixes.passes.workarounds.upper_triangle import upper_triangle

PASSES = (
    # Tidying comes first, so that the patterns below see each graph in one spelling.
    no_ops,
    sequences,
    lstm_weights,
    common_nodes,
    narrow_weights,
    fold_constants,
    pad_widths,
    # Quantization.
    quantized_operators,
    level_products,
    float_quantization,
    # Operators that TensorRT refuses or gets wrong, spelled with others.
    implied_axes,
    branches,
    counted_loop,
    recurrent_layout,
    attention_forms,
    function_bodies,
    roi_pyramid,
    roi_align,
    deform_conv,
    volume_sample,
    grid_sample,
    fourier,
    upper_triangle,
    fold_patches,
    pooling,
    nearest_resize,
    centred_groups,
    # Sizes that depend on the data. Padding gives the scatters and sorts below their bounds.
    selections,
    boolean_index_put,
    bounded_sizes,
    symbolic_expand,
    reshape_wildcard,
    scatter_reductions,
    long_scatter,
    # Types and ranks, also of the nodes made above.
    bit_operations,
    narrow_types,
    boolean_math,
    integer_math,
    exact_sums,
    low_ranks,
    empty_reductions,
    stable_logs,
    open_clip,
    keep_nan,
    pool_nan,
    sort_nan,
    long_sort,
    *SPEED_PASSES,
)
# A graph that was fixed for one release needs these again for another.
WORKAROUNDS = tuple(step for step in PASSES if step.fault)
