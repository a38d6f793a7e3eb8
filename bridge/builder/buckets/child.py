"""One of the processes that build buckets side by side, and compile their kernels."""

from __future__ import annotations

import ctypes
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import graph_fixes
from bridge import trt
from bridge.builder import process
from bridge.builder.buckets.cache_writes import write_in_place
from bridge.builder.buckets.graph import bucket_graph
from bridge.builder.buckets.weights import weights_as_inputs
from bridge.builder.child import build
from bridge.builder.parser_copy import write_parser_copy
from bridge.errors import BuildError, summary
from bridge.runtime import cuda
from graph_fixes import Model, Target
from graph_fixes.padded.buckets import NotPaddedError


def _build(source: Model, box: dict[str, Any], plan: Path, request: dict[str, Any]) -> Any:
    library, stored = trt.library(request["library"]), Path(request["stored"])
    target = Target(quirks=library.quirks, plugins=library.plugin_operators())
    box = {name: tuple(span) for name, span in box.items()}
    model, padding = bucket_graph(source, box, target, request["skip_passes"])
    unscaled = write_in_place(model, target)
    weights = weights_as_inputs(model, stored)
    # Beside the graph, because the parser looks for the weights there.
    copy = stored.with_name(f"{request['prefix']}{plan.stem}.onnx")
    write_parser_copy(model, copy, stored)
    own = {"graph": str(copy), "plan": str(plan), "channels_last": weights.channels_last}
    fixed = {"profiles": [], "one_stream": True, "unscaled_keys": unscaled}
    _, problems = build({**request, **own, **fixed}, releases_weights=False)
    if problems:
        raise BuildError(problems[0]["text"])
    if cuda.device_count() and library.quirks.compiles_on_load:
        plan.with_name(f"{plan.name}.kernels").write_bytes(_kernels(library, plan))
    return {**asdict(padding), "weights": asdict(weights)["stored"]}


def _kernels(library: trt.Library, plan: Path) -> bytes:
    """With fixed shapes, making a context compiles them all."""
    if (engine := library.runtime.deserialize_cuda_engine(plan.read_bytes())) is not None:
        kernels = library.create_kernel_cache(engine)
        context, _outliving = library.create_context(engine, kernels, specialise=True)
        if context is not None and kernels is not None:
            compiled = kernels.serialize()
            del context
            return compiled
    raise BuildError(" ".join(library.take_errors()[:1]))


def main() -> None:
    request = process.own_request()
    # The plan for the whole range is waited for first.
    os.nice(5)
    if cuda.device_count():
        cuda.device(request["device"]).__enter__()
    trt.library(request["library"]).load_plugins(request["plugins"])
    source, folder = graph_fixes.load(request["stored"], trust_shapes=True), Path.cwd()
    # The slowest first, so that all processes end at about the same time.
    for index, box in reversed(list(enumerate(request["boxes"]))):
        try:
            (folder / f"{index}.claim").touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            outcome = _build(source, box, folder / f"{index}.plan", request)
        except NotPaddedError as error:
            outcome = {"problem": error.why}
        except Exception as error:
            outcome = {"problem": summary(error)}
        (folder / f"{index}.draft").write_text(json.dumps(outcome))
        (folder / f"{index}.draft").rename(folder / f"{index}.json")
        # Compiling leaves hundreds of megabytes of free heap in each builder.
        ctypes.CDLL(None).malloc_trim(0)
    os._exit(0)


if __name__ == "__main__":
    main()
