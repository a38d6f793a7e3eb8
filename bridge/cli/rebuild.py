"""Make and check a bundle's plans for this machine's GPU and TensorRT.

The plans are built from the bundle's ONNX graph and checked on its reference inputs, so this needs
neither torch nor the model. The bundle changes only if no check fails.
"""

from __future__ import annotations

import argparse

from bridge.cli import option_flags
from bridge.cli.output import Result
from bridge.options import LIBRARIES, Options

EXAMPLES = """\
onnx-bridge rebuild bundle
onnx-bridge rebuild bundle -o bundle-h100 --library tensorrt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="write here, and leave BUNDLE as it is"
    )
    parser.add_argument(
        "--library", choices=LIBRARIES, help="default: tensorrt, if it is installed"
    )
    option_flags.add_plugins(parser)
    option_flags.add_buckets(parser)
    parser.add_argument("--target-gpu", metavar="SM", help="for TensorRT-RTX, such as sm89")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU to check on")
    parser.add_argument(
        "--build-timeout",
        type=float,
        default=Options.build_timeout,
        metavar="SECONDS",
        help="after which the builder is taken to hang",
    )


def run(args: argparse.Namespace) -> Result:
    from bridge.deploy import rebuild_bundle

    options = option_flags.read(args, build_timeout=args.build_timeout)
    report = rebuild_bundle(args.bundle, args.output, options=options)
    written = args.output or args.bundle
    return Result(f"{report}\nBundle:  {written}", {"bundle": written, **report.to_json()})
