"""manifest.json: what is needed to call the plans and the graph, and to trust them elsewhere."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from bridge.bundle.integrity import COPY_AGAIN, Checksum, require_relative
from bridge.errors import BundleError, summary
from bridge.options import Tolerance
from bridge.runtime import PlanFile
from bridge.runtime.bucket_files import Buckets
from bridge.shapes import Profile
from bridge.signature import Signature

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
REFERENCE_FILE = "reference.npz"
STATE_FILE = "state.npz"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"


@dataclass(frozen=True)
class Verification:
    """The checks of one stage on one machine."""

    stage: str
    status: str
    # The GPU's name, or "CPU"; and the library that ran there, with its version.
    device: str | None
    library: str | None
    passed: int
    not_run: int
    date: str


@dataclass(frozen=True)
class StoredCase:
    """What the arrays of one case in reference.npz leave unsaid."""

    sizes: dict[str, int]
    # By output name: its whole shape, and the magnitude that errors are measured against.
    shapes: dict[str, list[int]]
    typical: dict[str, float]


@dataclass(frozen=True)
class Manifest:
    signature: Signature
    profiles: tuple[Profile, ...]
    plans: tuple[PlanFile, ...]
    # onnxruntime then needs a float32 copy of the graph.
    has_bfloat16: bool
    # Such as "sm89". None for a plan that suits every GPU that TensorRT-RTX supports.
    target_gpu: str | None = None
    # The engine is held to this on the stored cases.
    tolerance: Tolerance | None = None
    skip_passes: tuple[str, ...] = ()
    # `finish` fills in the rest.
    cases: tuple[StoredCase, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    verified: tuple[Verification, ...] = ()
    files: Mapping[str, Checksum] = field(default_factory=dict)
    # Shared libraries in the bundle, to load before its plans.
    plugins: tuple[str, ...] = ()
    buckets: Buckets | None = None

    def write(self, folder: Path) -> None:
        profiles = [dict(profile.ranges) for profile in self.profiles]
        data: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        data["profiles"] = profiles
        # That is all that version 2 adds, so older releases can read any other bundle.
        if not any(plan.weights for plan in self.plans):
            data["format_version"] = 1
            for plan in data["plans"]:
                del plan["weights"]
        # Through JSON first, so that the checksum is of what a reader will see.
        data = json.loads(json.dumps(data))
        (folder / MANIFEST_FILE).write_text(json.dumps({**data, "sha256": _digest(data)}, indent=2))

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Checks the manifest itself, and none of the files that it lists."""
        path = folder / MANIFEST_FILE
        try:
            data = json.loads(path.read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise BundleError(
                    f"{folder} has format_version {data['format_version']}, "
                    f"and this release of onnx-bridge reads up to version {FORMAT_VERSION}.",
                    "Upgrade onnx-bridge, or build the bundle again with this release.",
                )
            plans = [plan["file"] for plan in data["plans"]]
            buckets = data.get("buckets") or {"plans": [], "weights": {}}
            plans += [each["file"] for each in (*buckets["plans"], *buckets["weights"].values())]
            plans += [w["file"] for plan in data["plans"] for w in plan.get("weights", {}).values()]
            for name in [*data["files"], *plans]:
                require_relative(folder, name, MANIFEST_FILE)
            if data.pop("sha256") != _digest(data):
                raise BundleError(
                    f"{path} is damaged: it does not match its checksum, "
                    "which covers its values and the order of its keys.",
                    COPY_AGAIN,
                )
            if unlisted := {*plans, *data.get("plugins", ()), GRAPH_FILE, REPORT_FILE} - set(
                data["files"]
            ):
                raise BundleError(f"{path} has no checksum for {min(unlisted)}.", COPY_AGAIN)
            return cls._from_json(data)
        except (FileNotFoundError, NotADirectoryError):
            why = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {why}.",
                "Pass the folder that export_and_build(output_dir=...) wrote.",
            ) from None
        except OSError as error:
            raise BundleError(f"{path} cannot be read. {summary(error)}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"{path} is damaged. {summary(error)}", COPY_AGAIN) from error

    @classmethod
    def _from_json(cls, data: Mapping[str, Any]) -> Manifest:
        return cls(
            Signature.from_json(data["signature"]),
            tuple(Profile({n: tuple(span) for n, span in p.items()}) for p in data["profiles"]),
            tuple(map(PlanFile.from_json, data["plans"])),
            data["has_bfloat16"],
            data["target_gpu"],
            data["tolerance"] and Tolerance(**data["tolerance"]),
            tuple(data["skip_passes"]),
            tuple(StoredCase(**case) for case in data["cases"]),
            data["versions"],
            tuple(Verification(**entry) for entry in data["verified"]),
            {name: Checksum(**checksum) for name, checksum in data["files"].items()},
            tuple(data.get("plugins", ())),
            Buckets.from_json(data["buckets"]) if data.get("buckets") else None,
        )

    @property
    def parts(self) -> list[str]:
        """Folders that hold a bundle of their own, as an encoder's does."""
        suffix = f"/{MANIFEST_FILE}"
        return [name.removesuffix(suffix) for name in self.files if name.endswith(suffix)]

    def is_in_part(self, name: str) -> bool:
        return any(name.startswith(f"{part}/") for part in self.parts)

    def is_plan(self, name: str) -> bool:
        """Whether a file is a plan, or belongs to one as its compiled kernels do."""
        if ".plan" in PurePosixPath(name).suffixes and self.is_in_part(name):
            return True
        files = [plan.file for plan in self.plans]
        files += [plan.file for plan in self.buckets.plans] if self.buckets else []
        return any(name == file or name.startswith(f"{file}.") for file in files)


def _digest(data: Mapping[str, Any]) -> str:
    """Of the content, so that indentation and line ends may change."""
    return hashlib.sha256(json.dumps(data, separators=(",", ":")).encode()).hexdigest()
