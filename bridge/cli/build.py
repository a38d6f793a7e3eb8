"""Convert a model to a verified TensorRT engine, and write its bundle.

MODEL is an .onnx or .pt2 file, file.py:function, or a Hugging Face name or folder. The function
takes no argument and returns (model, args), (model, args, kwargs), or a dict of the arguments
of bridge.export_and_build. With --generate, a Hugging Face model becomes a bundle for generate().
"""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from bridge.cli import option_flags, shape_flags
from bridge.cli.output import Result
from bridge.errors import UsageError

EXAMPLES = """
onnx-bridge build model.onnx -o bundle --size batch=1:8:32 --precision fp16
onnx-bridge build model.onnx -o bundle --minShapes=x:1x3x224x224 --maxShapes=x:32x3x224x224
onnx-bridge build my_model.py:make -o bundle --trt-min-shapes x:[1,80] --trt-max-shapes x:[64,80]
onnx-bridge build google-bert/bert-base-uncased -o bert --size batch=1:8:32 seq=1:128:512
onnx-bridge build openai/whisper-small -o whisper --generate --max-batch 8 --fp16
"""
_LIMITS = {
    "max_batch": "the most sequences at once, counting beams",
    "max_length": "the most tokens in a sequence, its prompt included",
    "max_source_length": "the most tokens that an encoder of text reads",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the bundle's folder")
    precisions = parser.add_mutually_exclusive_group()
    precisions.add_argument(
        "--precision", choices=("fp32", "fp16", "bf16", "auto"), help="default: as the model is"
    )
    for name in ("fp16", "bf16"):
        text = f"the same as --precision {name}"
        precisions.add_argument(
            f"--{name}", dest="precision", action="store_const", const=name, help=text
        )
    parser.add_argument("--no-verify", action="store_true", help="skip the checks")
    parser.add_argument("--no-cache", action="store_true", help="do not reuse an earlier result")
    parser.add_argument(
        "--max-data-size", type=int, metavar="N", help="bound for sizes that depend on the data"
    )
    group = parser.add_argument_group("generation", "Each limit implies --generate.")
    group.add_argument(
        "--generate", action="store_true", help="for bridge.hf.load_causal_lm or load_seq2seq"
    )
    for name, text in _LIMITS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    option_flags.add_buckets(parser)
    option_flags.add_inputs(parser)
    option_flags.add_tolerance(parser)
    option_flags.add_tensorrt(parser)
    shape_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    typed = shape_flags.read(args)
    options = option_flags.read(
        args, verify=not args.no_verify, cache=not args.no_cache, max_data_size=args.max_data_size
    )
    folder = Path(args.output).expanduser().resolve()
    for read in filter(None, (args.model, args.load_inputs)):
        if Path(read).exists() and Path(read).resolve().is_relative_to(folder):
            raise UsageError(f"{read} lies in {args.output}, which the bundle would replace.")
    from bridge.cli import hub_models, models
    from bridge.pipeline import export_and_build

    limits = {name: getattr(args, name) for name in _LIMITS if getattr(args, name) is not None}
    if args.generate or limits:
        if typed or args.load_inputs or isinstance(options.buckets, dict):
            raise UsageError(
                "--generate chooses its own shapes, inputs and buckets.",
                "Give --max-batch, --max-length and --max-source-length instead.",
            )
        path = Path(args.model).expanduser()
        if not models.is_hugging_face(args.model, path):
            raise UsageError(f"--generate needs a Hugging Face name or folder, not {args.model}.")
        export = hub_models.for_generation(str(path) if path.is_dir() else args.model, limits)
        made = export(precision=args.precision, output_dir=args.output, options=options)
    else:
        settings = models.conversion(args.model, typed, args.load_inputs)
        settings["precision"] = args.precision or settings.get("precision")
        made = export_and_build(**settings, output_dir=args.output, options=options)
    with contextlib.closing(made):
        data = {"bundle": args.output, **made.report.to_json()}
        return Result(f"{made.report}\n\nWrote {args.output}; see its report.html.", data)
