"""What every command prints, and the status that it ends with."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from bridge.errors import BridgeError, UsageError

SUCCESS, REFUSED, WRONG_USAGE = 0, 1, 2

# Advice is written for callers of the Python API.
_AS_FLAGS = {
    r"Options\(verbose=True\)": "--verbose",
    r'Options\(skip_passes=\["(\w+)"\]\)': r"--skip-pass \1",
    r"Options\(skip_passes=\[...\]\)|skip_passes": "--skip-pass",
    r"Options\(tolerance=...\)": "--rtol",
    r"Options\(max_data_size=([^)]*)\)": r"--max-data-size \1",
    r'bridge.load\([\w.]+, backend="onnxruntime"\)|backend="onnxruntime"': "BUNDLE@onnxruntime",
    r'profiles=\{"(\w+)": \((\d+), (\d+), (\d+)\)\}': r"--size \1=\2:\3:\4",
    r"export_and_build\(output_dir=...\)": "`onnx-bridge build`",
    r"Give output_dir": "Give -o",
}


@dataclass(frozen=True)
class Result:
    # For people, and for `--json`, which adds the key "ok".
    text: str
    data: Mapping[str, Any]
    # False for a mismatch or a refusal.
    ok: bool = True


def show(result: Result, *, as_json: bool) -> int:
    _print(_json({"ok": result.ok, **result.data}) if as_json else result.text)
    return SUCCESS if result.ok else REFUSED


def show_error(error: BridgeError, *, as_json: bool) -> int:
    print(in_flags(f"onnx-bridge: {error}"), file=sys.stderr)
    if as_json:
        details = {"cause": error.cause, "advice": in_flags(error.advice)}
        places = [asdict(place) for place in error.places]
        described = {"type": type(error).__name__, **details, "places": places}
        _print(_json({"ok": False, "error": described}))
    return WRONG_USAGE if isinstance(error, UsageError) else REFUSED


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python flushes again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def in_flags(text: str) -> str:
    for python, flag in _AS_FLAGS.items():
        text = re.sub(python, flag, text)
    return text


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """For native code and child processes as well as for Python."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _json(data: Mapping[str, Any]) -> str:
    return json.dumps(_finite(data), indent=2, default=str)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
