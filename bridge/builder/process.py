"""The builder's child processes. A crash or hang inside TensorRT then ends the child alone."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def start(module: str, request: Mapping[str, Any], log: Path) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with log.open("wb") as file:
        output = None if request["verbose"] else file
        child = subprocess.Popen(
            [sys.executable, "-m", module],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            # It does no arithmetic that is worth a thread for each core.
            env={**os.environ, "PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
        )
    assert child.stdin is not None
    # A child that has died already is reported by whoever waits for it.
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(f"{json.dumps(request)}\n".encode())
    return child


def stop(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.kill()


def own_request() -> dict[str, Any]:
    """In the child, which from here on ends with its parent."""
    # Ctrl-C is the parent's to answer. A core dump would be as large as the weights.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return request


def _exit_with_parent() -> None:
    """The parent holds our standard input open for as long as it lives."""
    # Not through sys.stdin, whose lock Python's own shutdown would wait for.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
