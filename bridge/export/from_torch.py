"""A PyTorch model as the source: trace it, see what became of its sizes, translate it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge.export import boundary, programs
from bridge.export.call import ExampleCall
from bridge.export.call_forms import refused_forms
from bridge.export.dynamic import Axes, read_dynamic_shapes
from bridge.export.exported import Exported, Request
from bridge.export.profiles import example_sizes, read_profiles
from bridge.export.reference import EagerReference
from bridge.export.sides.cover import Cover, cover
from bridge.export.sides.explore import Explorer
from bridge.runtime import arrays
from bridge.runtime.module import describe
from bridge.signature import Input, Output, Signature
from graph_fixes import floats


def from_torch(source: Any, request: Request) -> Exported:
    name = source.name if isinstance(source, Path) else type(source).__name__
    source = programs.load_program(source) if isinstance(source, Path) else source
    module = programs.as_module(source)
    call, axes = _read_example(source, module, request)
    sizes = example_sizes(axes, [tensor.shape for tensor in call.tensors.values()])
    profiles = read_profiles(request.profiles, axes, sizes)
    explorer = Explorer(module, call, axes, profiles, request.opset)
    whole = cover(explorer, axes, sizes)
    traced, model = whole.paths[0].trace, whole.model
    boundary.name_boundary(model, list(call.tensors), list(traced.output_types))
    boundary.make_bindable(model)
    forms = refused_forms(module, call, axes, list(map(explorer.samples, whole.paths)))
    signature = replace(
        _signature(call, axes, whole), refused_forms=forms, original=describe(module)
    )
    example = [np.array(arrays.to_numpy(tensor)) for tensor in call.tensors.values()]
    device = next((tensor.device.index for tensor in call.tensors.values() if tensor.is_cuda), None)
    reference = EagerReference(module, call, signature)
    notes = _notes(source, whole)
    return Exported(
        name,
        model,
        signature,
        whole.profiles,
        example,
        reference,
        "PyTorch",
        device,
        whole.sides,
        notes,
    )


def _read_example(
    source: Any, module: torch.nn.Module, request: Request
) -> tuple[ExampleCall, Axes]:
    args, kwargs = request.args, request.kwargs
    is_program = isinstance(source, torch.export.ExportedProgram)
    if is_program and source.example_inputs and not kwargs and isinstance(args, tuple) and not args:
        args, kwargs = source.example_inputs
    call = ExampleCall(module, args, kwargs)
    axes = Axes({name: list(tensor.shape) for name, tensor in call.tensors.items()})
    read_dynamic_shapes(axes, request.dynamic_shapes, call.arguments, call.groups)
    if is_program:
        programs.read_program_sizes(axes, source)
    else:
        programs.read_marks(axes, call)
    return call, axes


def _signature(call: ExampleCall, axes: Axes, whole: Cover) -> Signature:
    traced, model = whole.paths[0].trace, whole.model
    on_gpu = any(tensor.is_cuda for tensor in call.tensors.values())
    inputs = tuple(
        Input(
            name,
            arrays.dtype_name(tensor.dtype),
            own.dtype.name,
            tuple(axes.dims[name]),
            on_gpu and not tensor.is_cuda,
        )
        for (name, tensor), own in zip(call.tensors.items(), model.graph.inputs, strict=True)
    )
    outputs = tuple(
        Output(name, dtype, own.dtype.name, boundary.described_shape(own, dtype))
        for (name, dtype), own in zip(traced.output_types.items(), model.graph.outputs, strict=True)
    )
    return Signature(
        call.positional,
        call.arguments,
        call.defaults,
        inputs,
        outputs,
        traced.result,
        whole.ties,
        rejections=whole.rejections,
        deciding_sizes=whole.deciding_sizes,
    )


def _notes(source: Any, whole: Cover) -> list[str]:
    notes = list(whole.notes)
    if isinstance(source, torch.nn.Module) and any(module.training for module in source.modules()):
        notes.append("The model was in training mode; it was exported in eval mode.")
    if changed := dict.fromkeys(name for p in whole.paths for name in p.trace.changed_inputs):
        notes.append(
            f"The model writes into {', '.join(changed)}; the engine leaves its inputs as they are."
        )
    if np.dtype(np.float64) in floats.float_types(whole.model):
        notes.append(boundary.FLOAT64_NOTE)
    return notes
