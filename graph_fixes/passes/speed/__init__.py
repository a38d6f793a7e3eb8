"""Passes that make an engine faster. A graph builds and is right without them."""

from graph_fixes.passes.speed.causal_attention import causal_attention
from graph_fixes.passes.speed.packed_heads import packed_heads
from graph_fixes.passes.speed.thin_convolution import thin_convolution

SPEED_PASSES = (causal_attention, packed_heads, thin_convolution)
