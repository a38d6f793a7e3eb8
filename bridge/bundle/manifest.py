"""manifest.json: everything that is needed to call the plans and the graph."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from bridge.errors import BundleError, summary
from bridge.runtime import PlanFile
from bridge.shapes import Profile
from bridge.signature import Signature

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"


@dataclass(frozen=True)
class Manifest:
    signature: Signature
    profiles: tuple[Profile, ...]
    plans: tuple[PlanFile, ...]
    # onnxruntime then needs a float32 copy of the graph.
    has_bfloat16: bool

    def write(self, folder: Path) -> None:
        data = {
            "format_version": FORMAT_VERSION,
            "signature": self.signature.to_json(),
            "profiles": [dict(profile.ranges) for profile in self.profiles],
            "plans": [asdict(plan) for plan in self.plans],
            "has_bfloat16": self.has_bfloat16,
        }
        (folder / MANIFEST_FILE).write_text(json.dumps(data, indent=2))

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST_FILE
        if not path.is_file():
            raise BundleError(
                f"{folder} is not a bundle: it has no {MANIFEST_FILE}.",
                "Pass the folder that export_and_build(output_dir=...) wrote.",
            )
        try:
            data = json.loads(path.read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise BundleError(
                    f"{folder} has format version {data['format_version']}; this release reads up to {FORMAT_VERSION}.",
                    "Upgrade onnx-bridge.",
                )
            return cls(
                Signature.from_json(data["signature"]),
                tuple(
                    Profile({name: tuple(span) for name, span in p.items()})
                    for p in data["profiles"]
                ),
                tuple(
                    PlanFile(**{**plan, "profiles": tuple(plan["profiles"])})
                    for plan in data["plans"]
                ),
                data["has_bfloat16"],
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(
                f"{path} is damaged. {summary(error)}", "Copy or build the bundle again."
            ) from error
