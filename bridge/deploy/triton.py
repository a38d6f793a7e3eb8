"""Writes a bundle into a Triton model repository."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from bridge import bundle
from bridge.bundle import folders
from bridge.bundle.manifest import MANIFEST_FILE
from bridge.bundle.read import BundlePath
from bridge.bundle.write import copy_files, writing
from bridge.deploy import image
from bridge.deploy.batching import batching_of
from bridge.deploy.triton_config import HEADER, config_text, why_python_backend
from bridge.errors import BundleError, UsageError
from bridge.options import BACKENDS, require_choice

CONFIG_FILE = "config.pbtxt"

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_VERSION = "1"
_IN_A_VERSION = {"model.py", "model.plan", "bundle", "__pycache__"}


@dataclass(frozen=True)
class TritonModel:
    name: str
    path: Path
    # "tensorrt" or "python", and why it is not the former.
    backend: str
    why_python: str
    # 0 without dynamic batching, and why.
    max_batch_size: int
    why_unbatched: str
    dockerfile: Path

    def __str__(self) -> str:
        backend = f"python, since {self.why_python}" if self.why_python else self.backend
        batches = f"dynamic, up to {self.max_batch_size}"
        if self.why_unbatched:
            batches = f"none, since {self.why_unbatched}"
        return "\n".join(
            [
                f"Model:      {self.path}",
                f"Backend:    {backend}",
                f"Batching:   {batches}",
                f"Dockerfile: {self.dockerfile}",
            ]
        )


def write_triton_repository(
    path: BundlePath,
    repository: BundlePath,
    name: str | None = None,
    *,
    runtime: str = "tensorrt",
    instances: int = 1,
) -> TritonModel:
    """Add the bundle at `path` to a model repository, which may hold other models.

    Args:
        name: The model's name in Triton; by default that of the bundle's folder.
        runtime: "tensorrt", or "onnxruntime" to serve on a CPU.
        instances: Copies of the model on each GPU, or on the CPU.
    """
    require_choice("runtime", runtime, BACKENDS)
    folder, repository = bundle.locate(path), Path(repository).expanduser()
    name = Path(path).expanduser().resolve().name if name is None else name
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a model.", "Use letters, digits and _ . - alone.")
    if not isinstance(instances, int) or instances < 1:
        raise UsageError(f"instances is {instances!r}, not a whole number of 1 or more.")
    manifest, _ = bundle.checked(folder, with_graph=True)
    if manifest.signature.states:
        raise UsageError(
            f"{folder} keeps state between calls, which Triton would mix up between its clients.",
            "Serve it from Python, with engine.with_new_state() for each client; or convert a "
            "model that takes its state as arguments and returns the new state.",
        )
    model = repository / name
    if model.resolve().is_relative_to(folder.resolve()):
        raise UsageError(
            f"{model} lies in the bundle itself.", "Choose another repository or name."
        )
    batching = batching_of(folder, manifest)
    why_python = why_python_backend(manifest, runtime, batching)
    backend = "python" if why_python else "tensorrt"
    config = config_text(
        name, manifest, batching, backend=backend, on_gpu=runtime == "tensorrt", instances=instances
    )

    def fill(new: Path) -> None:
        (new / CONFIG_FILE).write_text(config, encoding="utf-8")
        (new / _VERSION).mkdir()
        if backend == "tensorrt":
            shutil.copyfile(folder / manifest.plans[0].file, new / _VERSION / "model.plan")
            (new / image.VERSION_FILE).write_text(f"{manifest.plans[0].version}\n")
            return
        copy_files(folder, [*manifest.files, MANIFEST_FILE], new / _VERSION / "bundle")
        source = Path(__file__).with_name("triton_model.py").read_text()
        source = source.replace('RUNTIME = "tensorrt"', f'RUNTIME = "{runtime}"')
        (new / _VERSION / "model.py").write_text(source)
        needed = image.requirements(manifest, runtime)
        (new / image.REQUIREMENTS_FILE).write_text("\n".join(needed) + "\n")

    with writing(repository):
        folders.replace(model.resolve(), fill, lambda: _own_names(model))
        dockerfile = _write_image_files(repository)
    return TritonModel(
        name, model, backend, why_python, batching.most, batching.why_not, dockerfile
    )


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(HEADER.strip().encode())


def _own_names(model: Path) -> set[str]:
    """What an earlier call wrote. Other versions and files in a model of ours stay."""
    present = set(os.listdir(model)) - {folders.PARTIAL} if model.exists() else set()
    if not present:
        return set()
    if not _is_ours(folders.current(model) / CONFIG_FILE):
        raise BundleError(
            f"{model} holds files that onnx-bridge did not write, or a config that you took over.",
            "Choose another name, or move that folder away.",
        )
    version = model / _VERSION
    if others := {path.name for path in version.glob("*")} - _IN_A_VERSION:
        raise BundleError(
            f"{version} holds files that onnx-bridge did not write: {', '.join(sorted(others))}.",
            "Choose another name, or move them away.",
        )
    return {CONFIG_FILE, _VERSION, image.REQUIREMENTS_FILE, image.VERSION_FILE}


def _write_image_files(repository: Path) -> Path:
    """Triton takes every folder of a repository for a model, and ignores plain files."""
    models = [config.parent for config in repository.glob(f"*/{CONFIG_FILE}") if _is_ours(config)]
    dockerfile = repository / "Dockerfile"
    if dockerfile.exists() and not _is_ours(dockerfile):
        dockerfile = repository / "Dockerfile.onnx-bridge"
    (repository / image.RUNTIME_ARCHIVE).write_bytes(image.runtime_archive())
    dockerfile.write_text(image.dockerfile(models))
    return dockerfile
