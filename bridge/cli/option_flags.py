"""The flags that several commands share, and the Options that they stand for."""

from __future__ import annotations

import argparse
import re
from typing import Any

from bridge.options import LIBRARIES, Options, Tolerance

# With one of --rtol and --atol, the other is as for float32 on onnxruntime.
_RTOL, _ATOL = 1e-3, 1e-5


def add_passes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip-pass", action="append", default=[], metavar="NAME", help="leave out a pass"
    )


def add_plugins(parser: argparse.ArgumentParser) -> None:
    text = "a shared library of plugins, for TensorRT 10 and 11"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=text)


def add_tensorrt(parser: argparse.ArgumentParser) -> None:
    add_passes(parser)
    add_plugins(parser)
    parser.add_argument("--library", choices=LIBRARIES, help="the TensorRT to build with")
    parser.add_argument("--target-gpu", metavar="SM", help="build for one GPU, such as sm89")
    parser.add_argument("--device", type=int, metavar="N", help="the GPU to run on")


def add_buckets(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--buckets",
        action="extend",
        nargs="+",
        type=_steps,
        metavar="SIZE=N,N",
        help="the steps that a size is padded to, such as seq=32,64,128 (default: chosen for you)",
    )
    group.add_argument("--no-buckets", action="store_true", help="pad no size")


def _steps(text: str) -> tuple[str, list[int]]:
    if not re.fullmatch(r"\w+=\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form seq=32,64,128")
    name, steps = text.split("=")
    return name, list(map(int, steps.split(",")))


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rtol", type=float, help="relative tolerance (default: by precision)")
    parser.add_argument("--atol", type=float, help="absolute tolerance")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    text = "an .npz file, or Polygraphy's saved inputs"
    parser.add_argument("--load-inputs", "--inputs", metavar="FILE", help=text)


def read(args: argparse.Namespace, **settings: Any) -> Options:
    given = vars(args)
    settings |= {k: given[k] for k in ("library", "target_gpu", "device", "verbose") if k in given}
    rtol, atol = given.get("rtol"), given.get("atol")
    if (rtol, atol) != (None, None):
        settings["tolerance"] = Tolerance(
            _RTOL if rtol is None else rtol, _ATOL if atol is None else atol
        )
    settings["plugins"] = tuple(given.get("plugin", ()))
    if given.get("no_buckets") or given.get("buckets"):
        settings["buckets"] = False if args.no_buckets else dict(args.buckets)
    return Options(skip_passes=tuple(given.get("skip_pass", ())), **settings)
