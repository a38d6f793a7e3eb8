"""The user's cache folder, and the working folders inside it."""

from bridge.cache.workspace import Workspace, root

__all__ = ["Workspace", "root"]
