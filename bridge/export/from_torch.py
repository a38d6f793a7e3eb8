"""A PyTorch model as the source: trace it, see what became of its sizes, translate it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge import shapes
from bridge.errors import BridgeError, ExportError, Place, UsageError
from bridge.export import boundary, failures, programs
from bridge.export.call import ExampleCall
from bridge.export.casts import with_symbolic_casts
from bridge.export.dynamic import Axes, read_dynamic_shapes
from bridge.export.exported import Exported, Request
from bridge.export.guards import SizeFindings, examine
from bridge.export.profiles import example_sizes, read_profiles, require_equal
from bridge.export.reference import EagerReference
from bridge.export.scope import borrowed
from bridge.export.tracing import Trace, trace
from bridge.export.translate import translate
from bridge.runtime import arrays
from bridge.shapes import Profile, Sizes
from bridge.signature import Input, Output, Signature
from graph_fixes import Model, floats


def from_torch(source: Any, request: Request) -> Exported:
    name = source.name if isinstance(source, Path) else type(source).__name__
    source = programs.load_program(source) if isinstance(source, Path) else source
    module = programs.as_module(source)
    call, axes = _read_example(source, module, request)
    sizes = example_sizes(axes, [tensor.shape for tensor in call.tensors.values()])
    profiles = read_profiles(request.profiles, axes, sizes)
    try:
        traced, found = _trace_generally(module, call, axes, profiles, sizes)
        _refuse_narrowed_sizes(found, profiles)
        if not traced.output_types:
            raise UsageError(
                "The model returns no tensor, so there is nothing for an engine to compute."
            )
        model = translate(traced.program, request.opset, found.names)
    except BridgeError:
        raise
    except Exception as error:
        _require_working_example(module, call)
        raise failures.export_error(error, module) from error
    boundary.name_boundary(model, list(call.tensors), list(traced.output_types))
    boundary.make_bindable(model)
    signature = _signature(call, axes, traced, model, found.ties)
    example = [np.array(arrays.to_numpy(tensor)) for tensor in call.tensors.values()]
    device = next((tensor.device.index for tensor in call.tensors.values() if tensor.is_cuda), None)
    reference = EagerReference(module, call, signature)
    notes = _notes(source, traced, model)
    return Exported(
        name,
        model,
        signature,
        profiles,
        example,
        reference,
        "PyTorch",
        device,
        found.assumptions,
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


def _trace_generally(
    module: torch.nn.Module,
    call: ExampleCall,
    axes: Axes,
    profiles: Sequence[Profile],
    example: Sizes,
) -> tuple[Trace, SizeFindings]:
    """Trace near the example; and again elsewhere, if the model treats those sizes specially."""
    ranges = shapes.overall_ranges(profiles)

    def attempt(sizes: Sizes) -> tuple[Trace, SizeFindings]:
        traced = with_symbolic_casts(lambda: trace(module, call, axes, ranges, sizes))
        return traced, examine(traced, axes, profiles)

    # A size of 1 broadcasts, and models branch on it.
    near = {name: min(max(example[name], low, 2), high) for name, (low, high) in ranges.items()}
    first = attempt(near)
    if _narrowing(first[1]):
        # Where the model fails at other sizes, the first trace says why.
        with contextlib.suppress(Exception):
            second = attempt(_other_sizes(near, ranges, profiles))
            return min(first, second, key=lambda result: _narrowing(result[1]))
    return first


def _narrowing(found: SizeFindings) -> int:
    return 4 * len(found.frozen) + 2 * len(found.ties) + found.is_special_case


def _other_sizes(
    tried: Sizes, ranges: dict[str, tuple[int, int]], profiles: Sequence[Profile]
) -> Sizes:
    """Sizes that differ from those tried and from each other; the user's own numbers if they do."""
    sizes: Sizes = {}
    for name, (low, high) in ranges.items():
        own = [profile.ranges[name][which] for which in (1, 2, 0) for profile in profiles]
        candidates = itertools.chain(own, range(high, max(low, high - len(ranges) - 2), -1))
        is_new = (n for n in candidates if n > 1 and n != tried[name] and n not in sizes.values())
        sizes[name] = next(is_new, tried[name])
    return sizes


def _refuse_narrowed_sizes(found: SizeFindings, profiles: Sequence[Profile]) -> None:
    if found.frozen:
        raise ExportError(
            f"The model freezes {shapes.describe(found.frozen)}, "
            "which dynamic_shapes declares dynamic.",
            "Keep the size symbolic (no int(), range(), len() or fixed reshape on it), "
            "or pin it in the profiles.",
            [
                Place(found.culprits[name], f"Here {name} becomes {size}.")
                for name, size in found.frozen.items()
            ],
        )
    for (name, dim), profile in itertools.product(found.ties.items(), profiles):
        place = Place(found.culprits[name], f"Here {name} must equal {dim}.")
        require_equal(
            profile, dim, profile.ranges[name], f"the model needs {name} to equal {dim}", place
        )


def _require_working_example(module: torch.nn.Module, call: ExampleCall) -> None:
    args, kwargs = call.with_tensors([tensor.detach().clone() for tensor in call.tensors.values()])
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        with borrowed(module):
            torch.func.functional_call(module, buffers, tuple(args), kwargs)
    except Exception as error:
        raise failures.example_error(error, module) from error


def _signature(
    call: ExampleCall, axes: Axes, traced: Trace, model: Model, ties: dict[str, str]
) -> Signature:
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
        call.positional, call.arguments, call.defaults, inputs, outputs, traced.result, ties
    )


def _notes(source: Any, traced: Trace, model: Model) -> list[str]:
    notes = []
    if isinstance(source, torch.nn.Module) and any(module.training for module in source.modules()):
        notes.append("The model was in training mode; it was exported in eval mode.")
    if traced.changed_inputs:
        notes.append(
            f"The model writes into {', '.join(traced.changed_inputs)}; "
            "the engine leaves its inputs as they are."
        )
    if np.dtype(np.float64) in floats.float_types(model):
        notes.append(boundary.FLOAT64_NOTE)
    return notes
