"""Where a node came from: the line of PyTorch code and the module that ran it."""

from __future__ import annotations

import ast
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath

METADATA_KEY = "onnx_bridge.origin"

_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*(?:\n +(?!File ")(?P<text>.*))?'
)
_LIBRARY_FILE = re.compile(r"[/\\](?:site|dist)-packages[/\\](?:torch|numpy)[/\\]|^torch[/\\]")
# The whole trace of a node that torch adds after tracing, such as one that reads a size.
_INSERTED_BY_TORCH = re.compile(r'\A\s*File "[^"]*torch[/\\]fx[/\\]passes[/\\]')
_PACKAGE_ROOT = Path(os.path.normpath(__file__)).parent.parent
_OWN_FOLDERS = tuple(f"{_PACKAGE_ROOT / name}/" for name in ("bridge", "graph_fixes"))


@dataclass(frozen=True)
class Origin:
    """`file` is never absolute, so an origin can be stored and shared."""

    file: str = ""
    line: int = 0
    text: str = ""
    module: str = ""
    # In an ONNX file that has no source lines: the node's name there.
    node: str = ""

    def __str__(self) -> str:
        if self.node:
            return f"node {self.node}"
        place = f"{self.file}:{self.line}" if self.file else "unknown line"
        return f"{place} in {self.module}" if self.module else place

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps({k: v for k, v in asdict(self).items() if v})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Origin | None:
        """Read our own record, or else the one that torch's dynamo exporter leaves."""
        if METADATA_KEY in metadata:
            return cls(**json.loads(metadata[METADATA_KEY]))
        # The last scope is the operator's own name.
        scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        stack_trace = metadata.get("pkg.torch.onnx.stack_trace", "")
        return cls.from_stack_trace(stack_trace, scopes[-1] if scopes else "")

    @classmethod
    def from_stack_trace(cls, stack_trace: str, module: str = "") -> Origin | None:
        """The innermost frame that the user can change; torch's own if there is no other."""
        if _INSERTED_BY_TORCH.search(stack_trace):
            return None
        frames = [f for f in _FRAME.finditer(stack_trace) if not _is_generated_or_ours(f["file"])]
        frames = [f for f in frames if is_user_file(f["file"])] or frames
        if not frames:
            return cls(module=module) if module else None
        frame = frames[-1]
        file = relative_path(frame["file"], Path.cwd())
        return cls(file, int(frame["line"]), (frame["text"] or "").strip(), module)


@lru_cache(maxsize=4096)
def _is_generated_or_ours(file: str) -> bool:
    """A frame's file is spelled as on `sys.path`, perhaps with "." or ".." in it."""
    return os.path.normpath(file).startswith((*_OWN_FOLDERS, "<eval_with_key>", "<frozen"))


def is_user_file(file: str) -> bool:
    return not _is_generated_or_ours(file) and not _LIBRARY_FILE.search(file)


@lru_cache(maxsize=1024)
def relative_path(file: str, working_folder: Path) -> str:
    """`file` as seen from its package's root or the working folder; else its bare name."""
    installed = re.split(r"[/\\](?:site|dist)-packages[/\\]", file)
    if len(installed) > 1:
        return installed[-1]
    path = Path(file)
    if not path.is_absolute() and not PureWindowsPath(file).is_absolute():
        return file
    for root in (working_folder, *map(Path, sys.path)):
        if len(root.parts) > 1 and path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return PureWindowsPath(file).name
