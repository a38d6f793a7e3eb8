"""One conversion's place in the cache: finding the earlier result, and storing the new one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

import bridge
import graph_fixes
from bridge import bundle, cache, trt
from bridge.errors import BridgeError
from bridge.export import Request
from bridge.options import Options
from bridge.pipeline.reuse import store
from bridge.pipeline.reuse.digest import Digest
from bridge.report import PASSED
from bridge.runtime import Engine, cuda
from bridge.turns import TURN
from bridge.verify.cases import Case, attempt, judge, set_typical_magnitudes
from bridge.verify.graph_runner import lacks_kernel, running
from bridge.verify.ties import NearTies
from graph_fixes import query

if TYPE_CHECKING:
    from bridge.pipeline.reuse.module import ModuleSource

_LIBRARIES = ("onnx", "onnx-graphsurgeon", "onnx-ir", "onnxscript", "numpy")
# These change how a conversion runs or what it returns, and not its bundle.
_IRRELEVANT = ("backend", "build_timeout", "cache", "device", "max_cuda_graphs", "verbose")


class Entry:
    """The key has two parts: what can be read off the model, and what running it shows.

    The model runs only once the first part has matched, or the conversion is done. Whatever goes
    wrong in here is a miss: the conversion itself then reports what is wrong with its arguments.
    """

    def __init__(self, model: Any, request: Request, settings: object, options: Options) -> None:
        self._options = options
        self._module: ModuleSource | None = None
        self._state: str | None = None
        if options.cache and not (options.extra_passes or options.decompositions) and store.limit():
            with contextlib.suppress(Exception):
                self._state = self._read(model, request, settings)

    def restore(self) -> tuple[cache.Workspace, Engine] | None:
        """A copy of the earlier bundle, and its engine, if that is right for this example too."""
        if self._state is None or not store.has_any(self._state):
            return None
        workspace, options = cache.Workspace(), self._options
        with contextlib.suppress(Exception), contextlib.ExitStack() as on_miss:
            folder = on_miss.enter_context(workspace)
            store.fetch(self._key(), folder)
            manifest, report = bundle.checked(folder)
            engine = bundle.open_engine(
                folder,
                manifest,
                report,
                device=self._device(),
                max_cuda_graphs=options.max_cuda_graphs,
            )
            on_miss.callback(engine.close)
            if not options.verify or self._is_right(engine, manifest):
                on_miss.pop_all()
                report.notes.append(
                    "From the cache: the checks and times are those of the first conversion."
                )
                return workspace, engine
        return None

    def save(self, folder: Path) -> None:
        if self._state is not None:
            with contextlib.suppress(Exception):
                store.put(self._key(), folder)

    def _read(self, model: Any, request: Request, settings: object) -> str:
        digest = Digest()
        _add_machine(digest, self._options)
        digest.add(request.dynamic_shapes)
        digest.add((request.profiles, request.opset))
        digest.add(settings)
        fields = (field.name for field in dataclasses.fields(self._options))
        digest.add([getattr(self._options, name) for name in fields if name not in _IRRELEVANT])
        for plugin in self._options.plugins:
            digest.add_file(Path(plugin).expanduser())
        if isinstance(model, str | os.PathLike | onnx.ModelProto):
            _add_file(digest, model)
            digest.add((request.args, request.kwargs))
        else:
            with TURN:
                from bridge.pipeline.reuse.module import ModuleSource

                self._module = ModuleSource(model, request)
                self._module.add_state(digest)
        return str(digest)

    def _key(self) -> str:
        digest = Digest()
        if self._module is not None:
            with TURN:
                self._module.add_behaviour(digest)
        return f"{self._state}-{digest}"

    def _device(self) -> int:
        if self._options.device is None and self._module is not None:
            return self._module.device
        return self._options.device or 0

    def _is_right(self, engine: Engine, manifest: bundle.Manifest) -> bool:
        """The example's values are not in the key, and other values may need another precision."""
        if self._module is None or manifest.tolerance is None:
            return True
        signature = manifest.signature
        if signature.own_inputs != signature.inputs:
            return self._module.has_example(Path(engine.path or ""), manifest)
        inputs, outputs = self._module.example(signature)
        sizes = signature.sizes([array.shape for array in inputs])
        if not any(profile.holds(sizes) for profile in manifest.profiles):
            return True
        case = Case(
            sizes, inputs, dict(zip((s.name for s in signature.outputs), outputs, strict=True))
        )
        set_typical_magnitudes([case])
        path = Path(engine.path or "") / bundle.GRAPH_FILE
        graph = functools.partial(graph_fixes.load, path, trust_shapes=True)
        if cuda.device_count():
            result = attempt(engine.run, case)
        else:
            with running(graph(), signature, manifest.profiles) as run:
                result = attempt(run, case)
        if isinstance(result, BridgeError) and lacks_kernel(result):
            return True
        ties = NearTies(graph, signature, manifest.profiles)
        return judge("engine", case, result, manifest.tolerance, ties).check.status == PASSED


def _add_machine(digest: Digest, options: Options) -> None:
    library = trt.library(trt.choose(options.library))
    gpus = [cuda.describe(index) for index in range(cuda.device_count())]
    digest.add(
        (library.name, library.version, gpus, options.device if len(set(gpus)) > 1 else None)
    )
    digest.add(list(map(importlib.metadata.version, _LIBRARIES)))
    # Our own code, which changes between version numbers too.
    for package in (Path(bridge.__file__).parent, Path(graph_fixes.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.add_file(path)


def _add_file(digest: Digest, model: str | os.PathLike[str] | onnx.ModelProto) -> None:
    if isinstance(model, onnx.ModelProto):
        digest.add(hashlib.sha256(model.SerializeToString()).hexdigest())
        return
    path = Path(model).expanduser()
    digest.add(path.name)
    digest.add_file(path)
    if path.suffix.lower() == ".pt2":
        digest.add(importlib.metadata.version("torch"))
        return
    # As arrays, wherever the file keeps them.
    for graph in graph_fixes.load(path).graphs():
        digest.add([query.constant(tensor) for tensor in graph.tensors().values()])
