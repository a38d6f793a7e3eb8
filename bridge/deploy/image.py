"""The Dockerfile of a model repository, and the copy of our runtime that it installs."""

from __future__ import annotations

import gzip
import io
import json
import shlex
import tarfile
from collections.abc import Sequence
from pathlib import Path

import bridge
from bridge import trt
from bridge.bundle import Manifest
from bridge.deploy.triton_config import HEADER

RUNTIME_ARCHIVE = "onnx-bridge-runtime.tar.gz"
REQUIREMENTS_FILE = "requirements.txt"

# Beside a plan for Triton's TensorRT backend: the release of TensorRT that built it.
VERSION_FILE = "tensorrt-version.txt"

# For the Python backend. Based on CUDA 13, as the TensorRT-RTX wheels are.
_TRITON_RELEASE = "25.10"
# TensorRT -> a Triton image that holds it, from NVIDIA's release notes.
_IMAGES = {
    "10.8.0.43": "25.01",
    "10.9.0.34": "25.03",
    "10.11.0.33": "25.06",
    "10.13.3.9": "25.10",
    "10.14.1.48": "25.12",
}
# The Python backend of Triton 2.51 needs NumPy 1.
_ALWAYS = ["numpy>=1.26,<2", "ml-dtypes>=0.5", "cuda-bindings>=12.8"]
_FOR_ONNXRUNTIME = ["onnxruntime>=1.24", "onnx>=1.19"]
# onnxruntime runs a bfloat16 graph as a float32 copy, which the graph tools make.
_FOR_BFLOAT16 = ["onnx-graphsurgeon>=0.6", "onnx-ir>=1.0"]

_PYPROJECT = f"""\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "onnx-bridge-runtime"
version = "{bridge.__version__}"
requires-python = ">=3.11"

[tool.setuptools.packages.find]
include = ["bridge*", "graph_fixes*"]
"""


def requirements(manifest: Manifest, runtime: str) -> list[str]:
    """What the Python backend needs for one model."""
    if runtime == "onnxruntime":
        return [*_ALWAYS, *_FOR_ONNXRUNTIME, *(_FOR_BFLOAT16 if manifest.has_bfloat16 else [])]
    plan = manifest.plans[0]
    return [*_ALWAYS, f"{trt.package_of(plan.library)}=={plan.version}"]


def dockerfile(models: Sequence[Path]) -> str:
    """For all of a repository's `models`. Those on the Python backend list their requirements."""
    lists = [model / REQUIREMENTS_FILE for model in models]
    lines = [line for path in lists if path.exists() for line in path.read_text().splitlines()]
    packages = [f"/tmp/{RUNTIME_ARCHIVE}", *sorted(set(lines))]
    install = [
        # The Python backend runs the image's system Python, which pip protects.
        "ENV PIP_BREAK_SYSTEM_PACKAGES=1",
        f"COPY {RUNTIME_ARCHIVE} /tmp/",
        " \\\n    ".join(
            ["RUN python3 -m pip install --no-cache-dir", *map(shlex.quote, packages)]
        ),
    ]
    steps = [
        *_release_lines(models),
        "FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3",
        *(install if lines else []),
        "COPY . /models",
        'CMD ["tritonserver", "--model-repository=/models"]',
    ]
    return HEADER + "\n".join(steps) + "\n"


def _release_lines(models: Sequence[Path]) -> list[str]:
    """Triton's TensorRT backend loads a plan only if the image has the release that built it."""
    files = [model / VERSION_FILE for model in models]
    versions = sorted({path.read_text().strip() for path in files if path.exists()})
    if not versions:
        return [f"ARG TRITON_RELEASE={_TRITON_RELEASE}"]
    if len(versions) == 1 and versions[0] in _IMAGES:
        return [f"# It has TensorRT {versions[0]}.", f"ARG TRITON_RELEASE={_IMAGES[versions[0]]}"]
    return [
        f"# The plans need TensorRT {' and '.join(map(json.dumps, versions))}; an image has one.",
        "# Name it with --build-arg TRITON_RELEASE=YY.MM, and rebuild the other plans with that.",
        "ARG TRITON_RELEASE",
    ]


def runtime_archive() -> bytes:
    """This very release as a source distribution with no dependencies, so that none is torch."""
    root = Path(bridge.__file__).parent.parent
    sources = [path for name in ("bridge", "graph_fixes") for path in (root / name).rglob("*.py")]
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(sources)}
    packed = io.BytesIO()
    # With no dates in it, an unchanged runtime keeps Docker's cached layer.
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as zipped,
        tarfile.TarFile(fileobj=zipped, mode="w") as archive,
    ):
        for name, content in {"pyproject.toml": _PYPROJECT.encode(), **files}.items():
            entry = tarfile.TarInfo(f"onnx-bridge-runtime/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
