"""Check a bundle's files, and its engine on this machine's GPU.

The engine runs on the reference inputs that the bundle carries, so this needs neither torch nor
the model. With no GPU the graph is checked, the engine is not run, and the exit status is 1.
"""

from __future__ import annotations

import argparse

from bridge.cli.output import Result
from bridge.options import BACKENDS

EXAMPLES = """\
onnx-bridge verify bundle
onnx-bridge verify bundle --device 1 --record
onnx-bridge verify bundle --backend onnxruntime
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default="tensorrt",
        help="onnxruntime checks the ONNX graph on the CPU, in place of the engine",
    )
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU to check on")
    parser.add_argument(
        "--record",
        action="store_true",
        help="keep the result and the compiled kernels in the bundle",
    )


def run(args: argparse.Namespace) -> Result:
    from bridge.deploy import verify_bundle

    report = verify_bundle(args.bundle, args.backend, device=args.device, record=args.record)
    is_verified = report.passed("engine" if args.backend == "tensorrt" else "graph")
    if args.backend == "tensorrt" and not is_verified:
        report.notes.append(
            "The engine is not verified. Run this on a machine with a GPU, "
            "or pass --backend onnxruntime to ask about the graph alone."
        )
    return Result(str(report), report.to_json(), ok=is_verified)
