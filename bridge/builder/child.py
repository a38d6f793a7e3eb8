"""The builder's process: one JSON request on standard input, a plan and an outcome on disk.

Starting it imports TensorRT and nothing else, so the package's `__init__` stays empty.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

from bridge import trt
from bridge.builder import process

Problems = list[dict[str, str]]

_RELEASE_SECONDS = 0.05
_kept_until_exit: list[object] = []


def build(request: dict[str, Any], *, releases_weights: bool = True) -> tuple[str, Problems]:
    """The stage that was reached, and what went wrong there."""
    library = trt.library(request["library"])
    library.verbose = request["verbose"]
    library.load_plugins(request["plugins"])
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
    library.take_channels_last(network, request.get("channels_last", ()))
    library.take_keys_as_they_are(network, request.get("unscaled_keys", ()))
    config = library.create_config(builder, request["target_gpu"], tf32=request["tf32"])
    if request.get("one_stream"):
        # A CUDA graph with branches takes a third longer over a chain of small kernels.
        config.max_aux_streams = 0
    for ranges in request["profiles"]:
        profile = builder.create_optimization_profile()
        for name, (low, opt, high) in ranges.items():
            profile.set_shape(name, low, opt, high)
        config.add_optimization_profile(profile)
    library.take_errors()
    if releases_weights:
        # The mappings must outlive that thread, or their addresses could come to hold other data.
        _kept_until_exit.extend([builder, network, parser])
        weights = os.path.dirname(request["graph"])
        threading.Thread(target=_release_weights, args=[weights], daemon=True).start()
    try:
        with open(request["plan"], "wb") as plan:
            is_built = _build_into(plan, library, builder, network, config)
    except OSError as error:
        return "disk", [{"node": "", "text": str(error)}]
    return "builder", [] if is_built else _logged(library)


def _build_into(
    plan: BinaryIO, library: trt.Library, builder: Any, network: Any, config: Any
) -> bool:
    """A plan in memory is one more copy of the weights, so it is streamed where TensorRT can."""
    if not hasattr(builder, "build_serialized_network_to_stream"):
        built = builder.build_serialized_network(network, config)
        return built is not None and plan.write(built) > 0
    base: Any = library.api.IStreamWriter
    failures: list[OSError] = []

    class Writer(base):
        def write(self, data: bytes) -> int:
            try:
                return plan.write(data)
            except OSError as error:  # TensorRT would print it and carry on.
                failures.append(error)
                return 0

    is_built = builder.build_serialized_network_to_stream(network, config, Writer())
    if failures:
        raise failures[0]
    return is_built


def _release_weights(folder: str) -> None:
    """The parser maps the weights file and the builder copies it, which would hold it twice.

    Dropping pages of a read-only mapping loses nothing: a later read finds them in the file.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    inside = os.fsencode(os.path.realpath(folder)) + b"/"
    mappings = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, *_, path = line.split(maxsplit=5)
        if access.startswith(b"r--") and path.startswith(inside):
            start, end = (int(address, 16) for address in span.split(b"-"))
            mappings.append((start, end - start))
    while mappings:
        for start, size in mappings:
            madvise(start, size, mmap.MADV_DONTNEED)
        time.sleep(_RELEASE_SECONDS)


def _logged(library: trt.Library) -> Problems:
    errors = library.take_errors()[:2] or ["It gave no reason."]
    return [{"node": "", "text": error} for error in errors]


def main() -> None:
    request = process.own_request()
    if request["device"]:
        from bridge.runtime import cuda

        # TensorRT 10 and 11 tune for the current GPU.
        if cuda.device_count():
            cuda.device(request["device"]).__enter__()
    stage, problems = build(request)
    if stage == "disk":  # To make room for the outcome.
        Path(request["plan"]).unlink(missing_ok=True)
    Path(request["outcome"]).write_text(json.dumps({"stage": stage, "problems": problems}))
    # Freeing TensorRT's objects one by one would only take time.
    os._exit(0)


if __name__ == "__main__":
    main()
