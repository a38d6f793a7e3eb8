"""List everything that TensorRT will refuse, and what the passes would mend.

Asks the real parser and builder, before and after the passes, and needs no GPU. MODEL is as for
build. The exit status is 0 if nothing is left that TensorRT refuses.
"""

from __future__ import annotations

import argparse

from bridge.cli import option_flags, shape_flags
from bridge.cli.output import Result

EXAMPLES = """
onnx-bridge check model.onnx
onnx-bridge check my_model.py:make --size batch=1:8:32
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    option_flags.add_tensorrt(parser)
    shape_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    typed, options = shape_flags.read(args), option_flags.read(args)
    from bridge.cli import models
    from bridge.diagnose import check

    settings = models.conversion(args.model, typed, may_guess=True)
    for_build_alone = ("precision", "make_inputs")
    result = check(
        **{k: v for k, v in settings.items() if k not in for_build_alone}, options=options
    )
    return Result(str(result), result.to_json(), bool(result))
