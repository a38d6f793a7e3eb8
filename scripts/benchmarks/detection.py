"""Times torchvision's detectors whole, from a list of images to boxes, against eager PyTorch.

The weights are random, and the thresholds such that the most detections are kept.
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any

import figures
import torch
from timing import median_milliseconds
from torchvision.models import detection

import bridge

# How many times as fast as the fastest eager form Faster R-CNN has to be.
GOAL = 2.0
MODELS = {
    "faster_rcnn": detection.fasterrcnn_resnet50_fpn,
    "retinanet": functools.partial(detection.retinanet_resnet50_fpn, score_thresh=0.011),
}


def measure(name: str, images: int, height: int, width: int) -> dict[str, Any]:
    torch.manual_seed(0)
    model = MODELS[name](weights=None, weights_backbone=None).eval().cuda()
    given = [torch.rand(3, height, width, device="cuda") for _ in range(images)]
    options = bridge.Options(cache=False)
    engine = bridge.export_and_build(model, (given,), precision="fp16", options=options)
    print(engine.report, flush=True)
    half, halves = copy.deepcopy(model).half(), [image.half() for image in given]
    calls = {
        "eager float32": lambda: model(given),
        "eager autocast": torch.autocast("cuda")(lambda: model(given)),
        "eager float16": lambda: half(halves),
        "engine float16": lambda: engine(given),
    }
    with torch.no_grad():
        return {
            title: {"ms": median_milliseconds(call), "boxes": sum(len(r["boxes"]) for r in call())}
            for title, call in calls.items()
        }


def main(argv: Sequence[str] | None = ()) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--images", type=int, default=1)
    parser.add_argument("--size", type=int, nargs=2, default=(480, 640), metavar=("H", "W"))
    figures.add_flags(parser)
    args = parser.parse_args(argv)
    if args.plot or set(args.models) - set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}, and there is no plot")
    saved = figures.loaded_or_measured(
        args, lambda: {n: measure(n, args.images, *args.size) for n in args.models or MODELS}
    )
    print(f"{saved['gpu']}, torch {saved['torch']}")
    gains = {}
    for name, rows in saved["results"].items():
        for title, row in rows.items():
            print(f"{name:12} {title:15} {row['ms']:7.2f} ms  {row['boxes']} boxes")
        *eager, ours = (row["ms"] for row in rows.values())
        gains[name] = min(eager) / ours
        print(f"{name:12} {gains[name]:.2f} times as fast as the fastest eager form")
    return int(gains.get("faster_rcnn", GOAL) < GOAL)


if __name__ == "__main__":
    sys.exit(main(None))
