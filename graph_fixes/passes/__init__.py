"""The passes, in the order in which they run."""

from graph_fixes.passes.boolean_index_put import boolean_index_put
from graph_fixes.passes.common_nodes import common_nodes
from graph_fixes.passes.fold_constants import fold_constants
from graph_fixes.passes.long_sort import long_sort
from graph_fixes.passes.lstm_weights import lstm_weights
from graph_fixes.passes.no_ops import no_ops
from graph_fixes.passes.reshape_wildcard import reshape_wildcard
from graph_fixes.passes.sequences import sequences
from graph_fixes.passes.speed import SPEED_PASSES
from graph_fixes.passes.symbolic_expand import symbolic_expand

PASSES = (
    # Tidying comes first, so that the patterns below see each graph in one spelling.
    no_ops,
    sequences,
    lstm_weights,
    common_nodes,
    fold_constants,
    # What TensorRT refuses or gets wrong.
    boolean_index_put,
    symbolic_expand,
    reshape_wildcard,
    long_sort,
    *SPEED_PASSES,
)
