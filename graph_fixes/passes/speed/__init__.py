"""Passes that make an engine faster. A graph builds and is right without them."""

from graph_fixes.passes.speed.causal_attention import causal_attention
from graph_fixes.passes.speed.thin_convolution import thin_convolution

SPEED_PASSES = (causal_attention, thin_convolution)
