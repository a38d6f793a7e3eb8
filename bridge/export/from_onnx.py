"""An ONNX file as the model. Its reference is the file itself, on onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import graph_fixes
from bridge import cache, shapes
from bridge.errors import CallError, ExportError, ProfileError, UsageError, summary
from bridge.export import boundary
from bridge.export.dynamic import Axes, read_dynamic_shapes
from bridge.export.exported import Exported, Request
from bridge.export.profiles import example_sizes, read_profiles
from bridge.nesting import Tree
from bridge.runtime import OnnxRuntimeBackend, arrays
from bridge.runtime.stream import new_seed
from bridge.signature import Input, Output, Signature
from graph_fixes import Model, floats, noise, query
from graph_fixes.files import size_name
from graph_fixes.infer import infer
from graph_fixes.reading import UnreadableModel

NO_EXAMPLE = (
    "No example was given, so checks use random inputs. "
    "Real ones show more: pass them as args or kwargs, or to the command with --load-inputs."
)


def from_onnx(source: Path | onnx.ModelProto, request: Request) -> Exported:
    model = load(source)
    model.cite_nodes()
    graph = model.graph
    if odd := [t.name for t in graph.outputs if t.dtype is None or t.dtype.kind in "OSU"]:
        raise ExportError(f"{', '.join(odd)}: an engine returns tensors of numbers only.")
    input_names, output_names = ([t.name for t in ts] for ts in (graph.inputs, graph.outputs))
    arguments = {name: Tree("tensor", name) for name in input_names}
    axes = _declared_axes(model, request, arguments)
    example = _given_example(request, arguments)
    if example is not None and [a.ndim for a in example] != [len(d) for d in axes.dims.values()]:
        raise UsageError(
            f"The example's shapes {[a.shape for a in example]} do not fit the file's: {axes.dims}."
        )
    sizes = None if example is None else example_sizes(axes, [array.shape for array in example])
    profiles = read_profiles(request.profiles, axes, sizes)

    notes, seed = [], _free_name("seed", model)
    if request.options.noise and noise.seed_noise(model, seed):
        input_names.append(seed)
        axes.dims[seed] = [noise.KEYS]
        notes.append(boundary.NOISE_NOTE)
    # The reference must draw the same numbers.
    seeded = graph_fixes.clone(model) if seed in input_names else None

    own_types = [
        [tensor.dtype.name for tensor in tensors] for tensors in (graph.inputs, graph.outputs)
    ]
    original = _signature(model, axes, arguments, own_types)
    _apply_axes(model, axes)
    boundary.name_boundary(
        model, input_names, [f"{n}_out" if n in arguments else n for n in output_names]
    )
    boundary.make_bindable(model)
    signature = _signature(model, axes, arguments, own_types)
    notes += [boundary.FLOAT64_NOTE] if np.dtype(np.float64) in floats.float_types(model) else []
    if example is None:
        example = random_example(signature.inputs[: len(arguments)], profiles[0].opt)
        notes.append(NO_EXAMPLE)
    if seeded:
        signature = replace(signature, seed=seed)
        example.append(new_seed(np.random.default_rng(0)))
    name = source.name if isinstance(source, Path) else graph.name
    has_bfloat16 = query.BFLOAT16 in floats.float_types(model)
    reference = _OriginalGraph(seeded or source, original, has_bfloat16)
    return Exported(
        name, model, signature, profiles, example, reference, "the original ONNX graph", notes=notes
    )


def _free_name(name: str, model: Model) -> str:
    taken = {name for graph in model.graphs() for name in graph.tensors()}
    while name in taken:
        name += "_"
    return name


def load(source: Path | onnx.ModelProto) -> Model:
    try:
        return graph_fixes.load(source)
    except UnreadableModel as error:
        raise ExportError(str(error)) from error
    except Exception as error:
        title = source if isinstance(source, Path) else "The proto"
        raise ExportError(f"{title} is not a valid ONNX model. {summary(error)}") from error


def input_dims(model: Model) -> dict[str, list[shapes.Dim]]:
    """The shape of each input, with size names that a profile can cite."""
    inputs = model.graph.inputs
    if odd := [t.name for t in inputs if t.dtype is None or t.dtype.kind in "OSU"]:
        raise ExportError(f"{', '.join(odd)}: an engine takes tensors of numbers only.")
    if unranked := [tensor.name for tensor in inputs if tensor.shape is None]:
        raise ExportError(f"The file gives no shape for the input {', '.join(unranked)}.")
    names = (dim for tensor in inputs for dim in tensor.shape if isinstance(dim, str))
    plain = {name for name in names if name == size_name(name)}
    return {tensor.name: [_usable(dim, plain) for dim in tensor.shape] for tensor in inputs}


def _declared_axes(model: Model, request: Request, arguments: dict[str, Tree]) -> Axes:
    own = input_dims(model)
    axes = Axes({name: list(shape) for name, shape in own.items()})
    read_dynamic_shapes(axes, request.dynamic_shapes, arguments, {})
    renamed: dict[shapes.Dim, shapes.Dim] = {}
    for name, shape in own.items():
        for axis, (old, new) in enumerate(zip(shape, axes.dims[name], strict=True)):
            if isinstance(old, int) and new != old:
                raise ProfileError(
                    f"Axis {axis} of {name} is fixed at {old} in the file, so it cannot be {new}.",
                    "Export the model again with that axis dynamic.",
                )
            if new != old:
                renamed[old] = new
    # A name given for one axis goes for all that share the file's name.
    for name, shape in own.items():
        pairs = zip(shape, axes.dims[name], strict=True)
        axes.dims[name] = [renamed.get(old, old) if new == old else new for old, new in pairs]
    return axes


def _usable(dim: shapes.Dim, plain: set[str]) -> shapes.Dim:
    """A file's size names are free text: "past + 1" is an expression, "batch-size" is not."""
    if isinstance(dim, int):
        return dim
    try:
        if set(shapes.names_in([dim])) <= plain:
            return shapes.canonical(dim)
    except ProfileError:
        pass
    return size_name(dim)


def _apply_axes(model: Model, axes: Axes) -> None:
    renamed: dict[shapes.Dim, shapes.Dim] = {}
    for tensor in model.graph.inputs:
        renamed.update(zip(tensor.shape, axes.dims[tensor.name], strict=True))
    for graph in model.graphs():
        for tensor in graph.tensors().values():
            if query.constant(tensor) is None and tensor.shape is not None:
                tensor.shape = axes.dims.get(tensor.name) or [
                    renamed.get(dim, dim) for dim in tensor.shape
                ]
    for node in model.nodes():
        infer(node, model)


def _given_example(request: Request, arguments: dict[str, Tree]) -> list[np.ndarray] | None:
    args, kwargs = request.args, request.kwargs or {}
    if args is None or isinstance(args, Mapping):  # Such as a tokenizer's result.
        args, kwargs = (), {**(args or {}), **kwargs}
    args = args if isinstance(args, tuple | list) else (args,)
    if not args and not kwargs:
        return None
    signature = Signature(tuple(arguments), arguments, {}, (), (), Tree("tuple"))
    try:
        return [arrays.to_numpy(value) for value in signature.flatten(args, kwargs)]
    except CallError as error:
        raise UsageError(f"The example does not fit the ONNX file. {error.cause}") from None


def _signature(
    model: Model, axes: Axes, arguments: dict[str, Tree], own_types: list[list[str]]
) -> Signature:
    inputs = tuple(
        Input(tensor.name, dtype, tensor.dtype.name, tuple(axes.dims[tensor.name]))
        for tensor, dtype in zip(model.graph.inputs, own_types[0], strict=True)
    )
    outputs = tuple(
        Output(tensor.name, dtype, tensor.dtype.name, boundary.described_shape(tensor, dtype))
        for tensor, dtype in zip(model.graph.outputs, own_types[1], strict=True)
    )
    leaves = tuple(Tree("tensor", output.name) for output in outputs)
    result = (
        leaves[0] if len(leaves) == 1 else Tree("tuple", None, tuple(range(len(leaves))), leaves)
    )
    return Signature(tuple(arguments), arguments, {}, inputs, outputs, result)


def random_example(inputs: Sequence[Input], sizes: shapes.Sizes, seed: int = 0) -> list[np.ndarray]:
    """Integers are 0 or 1, mostly 1, which is valid as ids, masks and type ids alike."""
    random = np.random.default_rng(seed)
    example = []
    for spec in inputs:
        shape, dtype = (
            [shapes.evaluate(dim, sizes) for dim in spec.shape],
            arrays.numpy_dtype(spec.dtype),
        )
        values = (
            random.random(shape) < 0.9 if dtype.kind in "biu" else random.standard_normal(shape)
        )
        if dtype.kind in "biu" and len(shape) > 1 and values.size > 1:
            # An input with one value throughout would go unchecked. A vector may hold lengths.
            values.flat[[0, -1]] = True, False
        example.append(np.asarray(values).astype(dtype))
    return example


class _OriginalGraph:
    def __init__(
        self, source: Path | onnx.ModelProto | Model, signature: Signature, has_bfloat16: bool
    ) -> None:
        self._source = source
        self._signature = signature
        self._has_bfloat16 = has_bfloat16
        self._backend: OnnxRuntimeBackend | None = None

    def __call__(
        self, inputs: Sequence[np.ndarray], *, may_be_invalid: bool = False
    ) -> list[np.ndarray]:
        if self._backend is None:
            self._backend = self._open()
        return self._backend.run(None, inputs)

    def _open(self) -> OnnxRuntimeBackend:
        if not isinstance(self._source, Path):
            self._workspace = cache.Workspace()
            save: Any = graph_fixes.save if isinstance(self._source, Model) else onnx.save
            save(self._source, self._workspace.path / "original.onnx")
            self._source = self._workspace.path / "original.onnx"
        return OnnxRuntimeBackend(self._source, self._signature, has_bfloat16=self._has_bfloat16)
