"""Show a bundle's inputs, profiles, precision and checks, and whether it can run here."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from bridge.cli.output import Result, in_flags
from bridge.report import table

EXAMPLES = """
onnx-bridge inspect bundle
onnx-bridge inspect bundle --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU to ask")


def run(args: argparse.Namespace) -> Result:
    from bridge import bundle

    manifest, report = bundle.checked(bundle.locate(args.bundle))
    obstacle = bundle.obstacle(args.bundle, args.device)
    signature = manifest.signature
    rows = [
        (kind, spec.name, spec.dtype, _shape(spec.shape))
        for kind, specs in (("input", signature.inputs), ("output", signature.outputs))
        for spec in specs
    ]
    ranges = [profile.ranges.items() for profile in manifest.profiles]
    typed = [" ".join("{}={}:{}:{}".format(name, *span) for name, span in r) for r in ranges]
    lines = [
        str(report),
        "",
        *table(rows),
        "",
        *(f"Profile: {text or 'fixed sizes'}" for text in typed),
        *(f"Plan:    {plan.file}, {plan.library} {plan.version}" for plan in manifest.plans),
        f"Can run on this machine: {in_flags(f'no. {obstacle}') if obstacle else 'yes'}",
    ]
    data = {
        **report.to_json(),
        "inputs": [asdict(spec) for spec in signature.inputs],
        "outputs": [asdict(spec) for spec in signature.outputs],
        "profiles": [dict(profile.ranges) for profile in manifest.profiles],
        "plans": [asdict(plan) for plan in manifest.plans],
        "target_gpu": manifest.target_gpu,
        "versions": manifest.versions,
        "verified": [asdict(entry) for entry in manifest.verified],
        "can_run": obstacle is None,
        "obstacle": obstacle and {"cause": obstacle.cause, "advice": obstacle.advice},
    }
    return Result("\n".join(lines), data)


def _shape(dims: tuple[int | str | None, ...] | None) -> str:
    return "?" if dims is None else f"[{', '.join('?' if d is None else str(d) for d in dims)}]"
