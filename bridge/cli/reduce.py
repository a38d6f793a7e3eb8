"""Shrink a failing build or a mismatch to a few nodes, for a bug report.

Writes a small ONNX file, its inputs, and a script that shows the failure with no part of this
project. One MODEL stands for its graph on TensorRT against onnxruntime; a failing build needs no
GPU. Of two, the first is the reference. MODEL is as for compare.
"""

from __future__ import annotations

import argparse

from bridge.cli import option_flags, shape_flags
from bridge.cli.output import Result

EXAMPLES = """
onnx-bridge reduce model.onnx -o reduced
onnx-bridge reduce bundle -o reduced --load-inputs inputs.npz
onnx-bridge reduce good.onnx bad.onnx -o small.onnx
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL")
    text = "a folder, or the name of the .onnx file (default: reduced)"
    parser.add_argument("-o", "--output", default="reduced", metavar="OUT", help=text)
    option_flags.add_inputs(parser)
    option_flags.add_tolerance(parser)
    option_flags.add_tensorrt(parser)
    shape_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    typed, options = shape_flags.read_one(args), option_flags.read(args)
    from bridge.cli import models
    from bridge.diagnose import reduce

    contenders, sizes = models.sides(args.models, typed, options)
    result = reduce(
        *contenders, output=args.output, inputs=args.load_inputs, sizes=sizes, options=options
    )
    return Result(str(result), result.to_json())
