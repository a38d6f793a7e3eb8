"""Converts and verifies a model with 3 GB of weights, and measures the peak of host memory.

Memory is the resident set (RSS) of the converting process and all its children, summed and sampled
from outside. That includes the model, Python and its libraries, and every mapped page of a file;
a page that two processes share counts twice.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

BOUND = 3.0
_GB = 1e9
_WIDTH = 2048
_SAMPLE_SECONDS = 0.02


def convert(gigabytes: float, dtype_name: str, precision: str | None, folder: Path) -> None:
    import torch
    from torch import nn

    import bridge

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(_WIDTH)
            self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

    torch.manual_seed(0)
    dtype = getattr(torch, dtype_name)
    blocks = math.ceil(gigabytes * _GB / (8 * _WIDTH**2 * dtype.itemsize))
    model = nn.Sequential(*(Block().to(dtype) for _ in range(blocks)))
    engine = bridge.export_and_build(
        model,
        (torch.randn(2, 8, _WIDTH, dtype=dtype),),
        dynamic_shapes=({0: "batch", 1: "seq"},),
        profiles={"batch": (1, 2, 4), "seq": (1, 8, 16)},
        precision=precision,
        output_dir=folder / "bundle",
        options=bridge.Options(cache=False),
    )
    weights = sum(parameter.nbytes for parameter in model.parameters())
    result = {"weights": weights, "verdict": engine.report.verdict, **engine.report.seconds}
    (folder / "result.json").write_text(json.dumps(result))


def resident(process: psutil.Process) -> list[int]:
    """The RSS of a process, then of each of its descendants."""
    sizes = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            # Until it starts its own program, a child shows its parent's memory as its own.
            is_spawning = member is not process and member.cmdline() == process.cmdline()
            sizes.append(0 if is_spawning else member.memory_info().rss)
    return sizes


def main(argv: Sequence[str] | None = ()) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3.0)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--precision", choices=["fp16", "bf16", "auto"])
    parser.add_argument("--timeline", action="store_true", help="print each second's peak")
    parser.add_argument("--convert-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.convert_into:
        convert(args.gigabytes, args.dtype, args.precision, args.convert_into)
        return 0

    from bridge import cache

    cache.root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache.root()) as folder:
        command = [
            sys.executable,
            __file__,
            "--gigabytes",
            str(args.gigabytes),
            "--dtype",
            args.dtype,
        ]
        command += ["--precision", args.precision] if args.precision else []
        start = time.monotonic()
        peaks: dict[int, list[int]] = {}
        with subprocess.Popen([*command, "--convert-into", folder]) as child:
            process = psutil.Process(child.pid)
            while child.poll() is None:
                second = int(time.monotonic() - start)
                if args.timeline and second not in peaks and peaks:
                    last = max(peaks)
                    print(last, *(f"{size / _GB:.2f}" for size in peaks[last]), flush=True)
                peaks[second] = max(peaks.get(second, []), resident(process), key=sum)
                time.sleep(_SAMPLE_SECONDS)
        if child.returncode:
            return child.returncode
        result = json.loads(Path(folder, "result.json").read_text())

    weights, peak = result.pop("weights"), max(map(sum, peaks.values()))
    print(result.pop("verdict"))
    print(f"weights {weights / _GB:.2f} GB of {args.dtype}, precision={args.precision}")
    print(f"peak    {peak / _GB:.2f} GB, {peak / weights:.2f} times the weights (bound {BOUND:g})")
    print("seconds", ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in result.items()))
    return int(peak > BOUND * weights)


if __name__ == "__main__":
    sys.exit(main(None))
