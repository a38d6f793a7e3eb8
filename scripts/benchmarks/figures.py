"""The flags with which a benchmark saves its figures, shows saved ones and draws them."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, help="write the figures as JSON")
    parser.add_argument("--load", type=Path, help="show saved figures, and time nothing")
    parser.add_argument("--plot", type=Path, help="draw the figures as a picture")


def loaded_or_measured(arguments: argparse.Namespace, measure: Callable[[], Any]) -> dict[str, Any]:
    if arguments.load:
        saved = json.loads(arguments.load.read_bytes())
    elif not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    else:
        results = measure()
        saved = {
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "results": results,
        }
    if arguments.save:
        arguments.save.write_text(json.dumps(saved, indent=1))
    return saved
