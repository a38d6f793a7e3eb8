"""The `onnx-bridge` command: one module for each subcommand, thin over the Python API.

A subcommand's module has a docstring whose first line is its summary, `EXAMPLES`,
`add_arguments(parser)` and `run(args) -> Result`. It imports anything heavy inside `run`,
so that `--help` starts at once.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import textwrap
import traceback
from collections.abc import Sequence
from typing import NoReturn

from bridge import __version__
from bridge.cli import output, shape_flags
from bridge.errors import BridgeError, UsageError, summary

COMMANDS = "build fix check compare reduce inspect bench verify rebuild triton".split()

_EXAMPLES = """\
onnx-bridge build model.onnx -o bundle --size batch=1:8:32 --precision fp16
onnx-bridge compare bundle --per-layer
onnx-bridge bench bundle
onnx-bridge build --help
"""
_STATUS = "exit status: 0 for success, 1 for a mismatch or refusal, 2 for wrong usage"
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = shape_flags.gathered(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser().parse_args(words)
        # Libraries and the user's own model may print, and standard output is the result's alone.
        with output.stdout_to_stderr():
            result = args.run(args)
    except BridgeError as error:
        return output.show_error(error, as_json="--json" in words)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if "-v" in words or "--verbose" in words:
            traceback.print_exc()
        unforeseen = BridgeError(f"An unforeseen error ended the command. {summary(error)}")
        return output.show_error(unforeseen, as_json="--json" in words)
    return output.show(result, as_json=args.json)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.", f"See: {self.prog} --help")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnx-bridge",
        description="A model to a TensorRT engine that is fast and shown to be right.",
        epilog=_epilog(_EXAMPLES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"onnx-bridge {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            epilog=_epilog(module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An abbreviation in a script would break as soon as a similar flag is added.
            allow_abbrev=False,
            conflict_handler="resolve",
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        text = "show the libraries' logs, and the trace of an unforeseen error"
        command.add_argument("-v", "--verbose", action="store_true", help=text)
        command.set_defaults(run=module.run)
    return parser


def _epilog(examples: str) -> str:
    return f"examples:\n{textwrap.indent(examples.strip(), '  ')}\n\n{_STATUS}"
