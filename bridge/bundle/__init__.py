"""A converted model on disk: how it is written, and how it is opened again."""

from bridge.bundle.manifest import GRAPH_FILE, Manifest
from bridge.bundle.read import load
from bridge.bundle.write import check_destination, finish, publish

__all__ = ["GRAPH_FILE", "Manifest", "check_destination", "finish", "load", "publish"]
