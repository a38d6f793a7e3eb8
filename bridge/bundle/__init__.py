"""A converted model on disk: how it is written, and how it is opened again."""

from bridge.bundle.machine import gpu_target
from bridge.bundle.manifest import GRAPH_FILE, Manifest
from bridge.bundle.read import checked, load, locate, obstacle, open_engine
from bridge.bundle.reference import read_case
from bridge.bundle.write import check_destination, finish, keep_plugins, publish, seal

__all__ = [
    "GRAPH_FILE",
    "Manifest",
    "check_destination",
    "checked",
    "finish",
    "gpu_target",
    "keep_plugins",
    "load",
    "locate",
    "obstacle",
    "open_engine",
    "publish",
    "read_case",
    "seal",
]
