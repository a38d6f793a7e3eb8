"""Write a bundle into a Triton model repository, with its config and a Dockerfile."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from bridge.cli.output import Result
from bridge.options import BACKENDS

EXAMPLES = """\
onnx-bridge triton bundle -o models --name asr
onnx-bridge triton bundle -o models --name asr --runtime onnxruntime
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("-o", "--output", metavar="REPO", required=True, help="the repository")
    parser.add_argument("--name", help="the model's name in Triton; default: the bundle's folder")
    parser.add_argument(
        "--runtime", choices=BACKENDS, default="tensorrt", help="onnxruntime serves on a CPU"
    )
    parser.add_argument(
        "--instances", type=int, default=1, metavar="N", help="copies of the model on each device"
    )


def run(args: argparse.Namespace) -> Result:
    from bridge.deploy import write_triton_repository

    model = write_triton_repository(
        args.bundle, args.output, args.name, runtime=args.runtime, instances=args.instances
    )
    return Result(str(model), asdict(model))
