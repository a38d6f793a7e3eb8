"""Passes that make an engine faster. A graph builds and is right without them."""

from graph_fixes.rewrite import Pass

SPEED_PASSES: tuple[Pass, ...] = ()
