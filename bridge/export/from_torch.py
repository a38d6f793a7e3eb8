"""A PyTorch model as the source: trace it, see what became of its sizes, translate it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge.errors import ExportError
from bridge.export import boundary, custom, programs
from bridge.export.call import ExampleCall
from bridge.export.call_forms import refused_forms
from bridge.export.dynamic import Axes, read_dynamic_shapes
from bridge.export.exported import Exported, Request
from bridge.export.pool_sizes import plain_pool_sizes
from bridge.export.ports.source import Source
from bridge.export.ports.state import reached_ranges, with_state
from bridge.export.profiles import example_sizes, read_profiles
from bridge.export.quantizers import refuse_packed_layers
from bridge.export.reference import EagerReference
from bridge.export.sides.cover import Cover, cover
from bridge.export.sides.explore import Explorer
from bridge.export.slice_ends import clamping_slices
from bridge.export.translate import DrawsError
from bridge.export.trial import eager_error
from bridge.export.unseen.state import TensorStateError
from bridge.export.unseen.writes import refuse_writes
from bridge.options import DEFAULT_DATA_SIZE
from bridge.runtime import arrays
from bridge.runtime.module import describe
from bridge.shapes import Profile, Range
from bridge.signature import FAILED_CHECK, Input, Output, Signature
from graph_fixes import floats


def from_torch(given: Any, request: Request) -> Exported:
    name = given.name if isinstance(given, Path) else type(given).__name__
    given = programs.load_program(given) if isinstance(given, Path) else given
    module = programs.as_module(given)
    call, axes = _read_example(given, module, request)
    refuse_packed_layers(module, call)
    sizes = example_sizes(axes, [tensor.shape for tensor in call.tensors.values()])
    _require_right_decompositions(module, call, request)
    source = Source(module, call, axes, read_profiles(request.profiles, axes, sizes))
    with clamping_slices(), plain_pool_sizes():
        while not isinstance(found := _attempt(source, request), Exported):
            source = found
    return replace(found, name=name, notes=[*found.notes, *_training_notes(given)])


def _attempt(source: Source, request: Request) -> Exported | Source:
    """Or else the source with what it has shown that it needs, to be traced again."""
    try:
        exported = _exported(source, request)
    except DrawsError as error:
        if source.call.ports.seed or not request.options.noise:
            raise ExportError(error.cause, error.advice, error.places) from error.__cause__
        return source.seeded()
    except TensorStateError as error:
        most = request.options.max_data_size or DEFAULT_DATA_SIZE
        if (stateful := with_state(source, error.names, error.sizes, most)) is None:
            raise error.refused from None
        return stateful
    except ExportError as error:
        refuse_writes(source, error)
        raise
    reached = reached_ranges(source, exported.signature.outputs, exported.profiles)
    if lower := {n: r for n, r in reached.items() if r[0] < source.profiles[0].ranges[n][0]}:
        return source.with_ranges(lower)
    profiles = [Profile({**profile.ranges, **reached}) for profile in exported.profiles]
    return replace(exported, profiles=profiles, notes=exported.notes + _port_notes(source, reached))


def _exported(source: Source, request: Request) -> Exported:
    module, call, axes = source.module, source.call, source.axes
    explorer = Explorer(module, call, axes, source.profiles, request)
    whole = cover(explorer, axes, axes.solve([tensor.shape for tensor in call.tensors.values()]))
    model, outputs = whole.model, [*whole.paths[0].trace.output_types, FAILED_CHECK]
    if not explorer.assertions:
        del model.graph.outputs[-1], outputs[-1]
        model.remove_dead_nodes()
    boundary.name_boundary(model, list(call.tensors), outputs)
    boundary.make_bindable(model)
    forms = refused_forms(module, call, axes, list(map(explorer.samples, whole.paths)))
    signature = replace(
        _signature(call, axes, whole),
        refused_forms=forms,
        assertions=tuple(explorer.assertions),
        original=describe(module),
    )
    example = [np.array(arrays.to_numpy(tensor)) for tensor in call.tensors.values()]
    device = next((tensor.device.index for tensor in call.tensors.values() if tensor.is_cuda), None)
    reference = EagerReference(module, call, signature)
    return Exported(
        "",
        model,
        signature,
        whole.profiles,
        example,
        reference,
        "PyTorch",
        device,
        whole.sides,
        _notes(whole, signature),
        dict(source.initial),
        reference.stream if signature.states else None,
        _wide_modules(module),
    )


def _wide_modules(model: torch.nn.Module) -> frozenset[str]:
    lists = (getattr(part, "_keep_in_fp32_modules", None) or () for part in model.modules())
    return frozenset(name for names in lists for name in names)


def _require_right_decompositions(
    module: torch.nn.Module, call: ExampleCall, request: Request
) -> None:
    if rules := custom.by_overload(request.options.decompositions):
        eager_error(module, call, around=(comparing := custom.Comparing(rules)))
        if comparing.error:
            raise comparing.error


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
        for (name, dtype), own in zip(
            traced.output_types.items(), model.graph.outputs, strict=False
        )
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
        states=call.ports.states,
        seed=call.ports.seed,
        call_number=call.ports.call_number,
    )


def _training_notes(given: Any) -> list[str]:
    is_training = isinstance(given, torch.nn.Module) and any(m.training for m in given.modules())
    return ["The model was in training mode; it was exported in eval mode."] * is_training


def _port_notes(source: Source, sizes: Mapping[str, Range]) -> list[str]:
    ports = source.call.ports
    notes = [boundary.NOISE_NOTE] if ports.seed else []
    if titles := [held.title.removeprefix("self.") for held in ports.held]:
        notes.append(
            f"The engine keeps {', '.join(titles)} from call to call, until reset_state()."
        )
    notes += [f"The state's size {name} may reach {span[2]}." for name, span in sizes.items()]
    return notes


def _notes(whole: Cover, signature: Signature) -> list[str]:
    notes = list(whole.notes)
    if places := [assertion.lines[0][0] for assertion in signature.assertions]:
        notes.append(f"The engine checks values as the model does at {', '.join(places)}.")
    if changed := dict.fromkeys(name for p in whole.paths for name in p.trace.changed_inputs):
        notes.append(
            f"The model writes into {', '.join(changed)}; the engine leaves its inputs as they are."
        )
    if np.dtype(np.float64) in floats.float_types(whole.model):
        notes.append(boundary.FLOAT64_NOTE)
    return notes
