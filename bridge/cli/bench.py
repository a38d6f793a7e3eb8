"""Time a bundle: latency percentiles, throughput, memory, and the slowest source lines."""

from __future__ import annotations

import argparse

from bridge.cli import option_flags, shape_flags
from bridge.cli.output import Result
from bridge.options import BACKENDS

EXAMPLES = """
onnx-bridge bench bundle
onnx-bridge bench bundle --size batch=32 --seconds 10
onnx-bridge bench bundle --backend onnxruntime --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("--backend", choices=BACKENDS, help="default: tensorrt")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time (default: 2)")
    parser.add_argument(
        "--top", type=int, default=10, metavar="N", help="lines shown (default: 10)"
    )
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU to run on")
    option_flags.add_inputs(parser)
    shape_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    typed = shape_flags.read_one(args)
    from bridge import bundle
    from bridge.diagnose import bench
    from bridge.diagnose.contenders import split_runtime

    path, runtime = split_runtime(args.bundle)
    inputs = bundle.Manifest.read(bundle.locate(path)).signature.inputs
    result = bench(
        path,
        args.backend or runtime or "tensorrt",
        sizes=shape_flags.by_size(typed, {s.name: s.shape for s in inputs}) if typed else None,
        inputs=args.load_inputs,
        seconds=args.seconds,
        top=args.top,
        device=args.device,
    )
    return Result(str(result), result.to_json())
