"""Run the passes alone on an ONNX file, check the result on onnxruntime, and say what changed.

The input is never changed, and nothing is written if the results differ. With a range for a size,
the passes may rely on it; a single value only says where to check.
"""

from __future__ import annotations

import argparse

from bridge.cli import option_flags, shape_flags
from bridge.cli.output import Result

EXAMPLES = """
onnx-bridge fix model.onnx -o fixed.onnx
onnx-bridge fix model.onnx -o fixed.onnx --shapes=x:1x3x224x224
onnx-bridge fix model.onnx -o fixed.onnx --load-inputs inputs.npz --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="IN.onnx")
    parser.add_argument("-o", "--output", required=True, metavar="OUT.onnx")
    parser.add_argument("--no-verify", action="store_true", help="skip the check")
    option_flags.add_inputs(parser)
    option_flags.add_tolerance(parser)
    option_flags.add_passes(parser)
    shape_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    typed, options = shape_flags.read_one(args), option_flags.read(args, verify=not args.no_verify)
    from bridge.diagnose import fix_file
    from bridge.export import existing_file, from_onnx

    sizes = None
    if typed is not None:
        dims = from_onnx.input_dims(from_onnx.load(existing_file(args.model)))
        sizes = shape_flags.by_size(typed, dims)
    result = fix_file(
        args.model, args.output, sizes=sizes, inputs=args.load_inputs, options=options
    )
    return Result(str(result), result.to_json())
