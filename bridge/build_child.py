"""The builder's process: one JSON request on standard input, a plan and an outcome on disk.

It lies outside `bridge.build` so that starting it imports TensorRT and nothing else.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from bridge import trt

Problems = list[dict[str, str]]


def build(request: dict[str, Any]) -> tuple[str, Problems]:
    """The stage that was reached, and what went wrong there."""
    library = trt.library(request["library"])
    library.verbose = request["verbose"]
    builder = library.api.Builder(library.logger)
    network = library.create_network(builder)
    parser = library.api.OnnxParser(network, library.logger)
    if not parser.parse_from_file(request["graph"]):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        found = [
            {"node": e.node_name(), "text": f"{e.node_operator()}: {e.desc()}".lstrip(": ")}
            for e in errors
        ]
        return "parser", found or _logged(library)
    if steering := [
        t.name for t in map(network.get_input, range(network.num_inputs)) if t.is_shape_tensor
    ]:
        why = "decides a shape, and an engine's shapes must follow from the shapes of its inputs"
        return "parser", [
            {"node": "", "text": f"The value of input {name} {why}."} for name in steering
        ]
    config = library.create_config(builder, request["target_gpu"])
    for ranges in request["profiles"]:
        profile = builder.create_optimization_profile()
        for name, (low, opt, high) in ranges.items():
            profile.set_shape(name, low, opt, high)
        config.add_optimization_profile(profile)
    library.take_errors()
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        return "builder", _logged(library)
    Path(request["plan"]).write_bytes(plan)
    return "builder", []


def _logged(library: trt.Library) -> Problems:
    errors = library.take_errors()[:2] or ["It gave no reason."]
    return [{"node": "", "text": error} for error in errors]


def _exit_with_parent() -> None:
    """The parent holds our standard input open for as long as it lives."""
    # Not through sys.stdin, whose lock Python's own shutdown would wait for.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    # Ctrl-C is the parent's to answer. A core dump would be as large as the weights.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if request["device"]:
        from bridge.runtime import cuda

        # TensorRT 10 and 11 tune for the current GPU.
        if cuda.device_count():
            cuda.device(request["device"]).__enter__()
    stage, problems = build(request)
    Path(request["outcome"]).write_text(json.dumps({"stage": stage, "problems": problems}))
    # Freeing TensorRT's objects one by one would only take time.
    os._exit(0)


if __name__ == "__main__":
    main()
