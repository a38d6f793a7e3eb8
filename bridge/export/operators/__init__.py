"""Operators that torch's exporter cannot export, or exports wrongly, written as simpler ones."""

from bridge.export.operators import (
    complex_numbers,
    data_sizes,
    einsum,
    elementwise,
    embeddings,
    factories,
    fourier,
    images,
    indexing,
    layout,
    linalg,
    order,
    packing,
    pooling,
    recurrent,
    reductions,
    scans,
    special,
)

# Where two have a rule for one operator, the earlier is asked first.
FAMILIES = (
    complex_numbers.RULES,
    data_sizes.RULES,
    einsum.RULES,
    elementwise.RULES,
    embeddings.RULES,
    factories.RULES,
    fourier.RULES,
    images.RULES,
    indexing.RULES,
    layout.RULES,
    linalg.RULES,
    order.RULES,
    packing.RULES,
    pooling.RULES,
    recurrent.RULES,
    reductions.RULES,
    scans.RULES,
    special.RULES,
)
