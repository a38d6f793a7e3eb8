"""Passes that make an engine faster. A graph builds and is right without them."""

from graph_fixes.passes.speed.causal_attention import causal_attention
from graph_fixes.passes.speed.early_token import early_token
from graph_fixes.passes.speed.finite_mask import finite_mask
from graph_fixes.passes.speed.fold_batch_norm import fold_batch_norm
from graph_fixes.passes.speed.joined_projections import joined_projections
from graph_fixes.passes.speed.late_row_mask import late_row_mask
from graph_fixes.passes.speed.packed_heads import packed_heads
from graph_fixes.passes.speed.recurrent_loop import recurrent_loop
from graph_fixes.passes.speed.roi_pyramid import roi_pyramid
from graph_fixes.passes.speed.thin_convolution import thin_convolution

SPEED_PASSES = (
    causal_attention,
    packed_heads,
    joined_projections,
    finite_mask,
    late_row_mask,
    early_token,
    fold_batch_norm,
    thin_convolution,
)
# One of these that fails is left out. The last ones have other places in the order.
DISPENSABLE = frozenset(step.name for step in (*SPEED_PASSES, roi_pyramid, recurrent_loop))


def left_out_note(name: str, cause: str) -> str:
    return f"The speed pass {name} was left out, so the result may be slower. {cause}"
