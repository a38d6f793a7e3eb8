"""Run models on the same inputs, and find where they differ.

Each MODEL is compared with the first. It is one of:
  model.onnx           on onnxruntime; model.onnx@tensorrt builds it as it is
  BUNDLE               its engine; BUNDLE@onnxruntime runs its graph on the CPU
  file.py:function     a PyTorch model, as for build; or a .pt2 file
  outputs.json, .npz   saved outputs
A lone bundle or ONNX file is compared between onnxruntime and TensorRT.
"""

from __future__ import annotations

import argparse

from bridge.cli import option_flags, shape_flags
from bridge.cli.output import Result

EXAMPLES = """
onnx-bridge compare bundle --per-layer
onnx-bridge compare my_model.py:make model.onnx model.onnx@tensorrt bundle
onnx-bridge compare good.onnx bad.onnx --per-layer --shapes=x:1x3x224x224 --json
onnx-bridge compare model.onnx --load-inputs inputs.json --load-outputs outputs.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument(
        "--per-layer", action="store_true", help="find the first tensor that differs, and its line"
    )
    option_flags.add_inputs(parser)
    parser.add_argument("--load-outputs", metavar="FILE", help="saved outputs, as the reference")
    for what in ("inputs", "outputs"):
        text = f"write the {what}, as .npz or as Polygraphy's .json"
        parser.add_argument(f"--save-{what}", metavar="FILE", help=text)
    option_flags.add_tolerance(parser)
    option_flags.add_tensorrt(parser)
    shape_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    typed, options = shape_flags.read_one(args), option_flags.read(args)
    from bridge.cli import models
    from bridge.diagnose import compare

    contenders, sizes = models.sides(
        [*filter(None, [args.load_outputs]), *args.models], typed, options
    )
    result = compare(
        *contenders,
        inputs=args.load_inputs,
        sizes=sizes,
        per_layer=args.per_layer,
        save_inputs=args.save_inputs,
        save_outputs=args.save_outputs,
        options=options,
    )
    return Result(str(result), result.to_json(), bool(result))
