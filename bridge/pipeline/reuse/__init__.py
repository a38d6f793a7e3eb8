"""The cache of finished bundles, under a key of everything that decides them."""

from bridge.pipeline.reuse.entry import Entry

__all__ = ["Entry"]
