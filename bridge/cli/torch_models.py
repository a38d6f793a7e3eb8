"""PyTorch models on the command line: `file.py:function`, and shape flags on an example call."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bridge import shapes
from bridge.cli import shape_flags
from bridge.cli.shape_flags import TypedProfile
from bridge.diagnose import TorchRunner, feeds
from bridge.diagnose.tensor_files import Feed
from bridge.errors import BridgeError, Place, ProfileError, UsageError, summary
from bridge.export import existing_file, programs
from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes, read_dynamic_shapes
from bridge.runtime import arrays
from bridge.shapes import Range
from bridge.signature import Input
from graph_fixes import Origin
from graph_fixes.files import default_size_name

_KEYS = ("model", "args", "kwargs", "dynamic_shapes", "profiles", "make_inputs", "precision")


def from_function(file: str, function: str | None) -> dict[str, Any]:
    """What the user's function returns, as arguments of `export_and_build`."""
    path = existing_file(file).absolute()
    if function is None:
        raise UsageError(f"Name the function that makes the model, as in {file}:make_model.")
    # As `python file.py` would, so that the file can import its neighbours.
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if not callable(made := getattr(module, function, None)):
            raise UsageError(f"{file} has no function {function}.")
        result = made if isinstance(made, torch.nn.Module) else made()
    except UsageError:
        raise
    except Exception as error:
        origin = Origin.from_stack_trace("".join(traceback.format_exception(error)))
        raise BridgeError(
            f"{file}:{function} failed. {summary(error)}", "", [Place(origin)]
        ) from error
    if isinstance(result, tuple | list) and 0 < len(result) <= 3:
        return dict(zip(_KEYS, result, strict=False))
    if not isinstance(result, Mapping | tuple | list):
        return {"model": result}
    if "model" not in result or not set(result) <= set(_KEYS):
        raise UsageError(
            f"{file}:{function} must return (model, args), (model, args, kwargs), "
            f"or a dict with the keys {', '.join(_KEYS)}."
        )
    return dict(result)


def for_comparison(name: str, file: str, function: str | None) -> Any:
    settings = from_function(file, function)
    if "args" not in settings and "kwargs" not in settings:
        return settings["model"]
    return TorchRunner(settings["model"], settings.get("args"), settings.get("kwargs"), name)


def with_flags(
    settings: dict[str, Any],
    typed: Sequence[TypedProfile],
    example: Feed | None,
    defaults: Mapping[str, Range],
) -> dict[str, Any]:
    """The flags replace the profiles. Axes that they vary become dynamic."""
    if not typed and example is None:
        return {"profiles": dict(defaults) or None, **settings}
    model = settings["model"]
    if isinstance(model, str | Path):
        model = programs.load_program(Path(model))
    is_program = isinstance(model, torch.export.ExportedProgram)
    args, kwargs = settings.get("args"), settings.get("kwargs")
    if is_program and args is None and kwargs is None and model.example_inputs:
        args, kwargs = model.example_inputs
    module = programs.as_module(model)
    if args is None and kwargs is None:
        args, kwargs = _call_from(module, example or _random_floats(typed[0]))
    call = ExampleCall(module, args, kwargs)
    if example is not None:
        args, kwargs = _with_example(call, example)
        call = ExampleCall(module, args, kwargs)
    settings = {**settings, "args": args, "kwargs": kwargs}
    if not typed:
        return {"profiles": dict(defaults) or None, **settings}
    axes = Axes({name: list(tensor.shape) for name, tensor in call.tensors.items()})
    read_dynamic_shapes(axes, settings.get("dynamic_shapes"), call.arguments, call.groups)
    if is_program:
        programs.read_program_sizes(axes, model)
    else:
        programs.read_marks(axes, call)
    _free_axes(axes, typed, is_program)
    flat = [dict(enumerate(shape)) for shape in axes.dims.values()]
    positions = {name: index for index, name in enumerate(axes.dims)}
    trees = {name: tree for name, tree in call.arguments.items() if tree.names()}
    settings["dynamic_shapes"] = {n: tree.builder(positions)(flat) for n, tree in trees.items()}
    own = settings.get("profiles")
    known = {**defaults, **(own if isinstance(own, Mapping) else {})}
    settings["profiles"] = [{**known, **shape_flags.by_size(t, axes.dims)} for t in typed]
    return settings


def _free_axes(axes: Axes, typed: Sequence[TypedProfile], is_program: bool) -> None:
    """Name every axis that the flags give other sizes than the example has."""
    named = shapes.names_in(axes.all_dims())
    if "batch" not in named and any("batch" in profile.sizes for profile in typed):
        # The first axis of every input that is as long as the first input's.
        leading = [shape for shape in axes.dims.values() if shape]
        first = leading[0][0] if leading else None
        if isinstance(first, str) or not is_program:
            for shape in leading:
                shape[0] = "batch" if shape[0] == first else shape[0]
            if first in axes.bounds:
                del axes.bounds[str(first)]
    for profile in () if is_program else typed:
        for name, given in shape_flags.input_shapes(profile, list(axes.dims)).items():
            shape = axes.dims[name]
            for axis, (dim, *sizes) in enumerate(zip(shape, *given.values(), strict=False)):
                if isinstance(dim, int) and set(sizes) != {dim}:
                    shape[axis] = default_size_name(name, axis)


def _random_floats(profile: TypedProfile) -> Feed:
    if not profile.inputs:
        raise ProfileError("The model comes with no example; return one, or give --shapes.")
    every = shape_flags.input_shapes(profile, list(profile.inputs))
    opts = {name: shape_flags.completed(given)[1] for name, given in every.items()}
    return feeds.random_feed(
        [Input(n, "float32", "float32", shape) for n, shape in opts.items()], {}
    )


def _call_from(module: torch.nn.Module, feed: Feed) -> tuple[Any, dict[str, Any]]:
    tensors = {name: arrays.to_torch(array) for name, array in feed.items()}
    is_named = set(tensors) <= set(inspect.signature(module.forward).parameters)
    return ((), tensors) if is_named else (tuple(tensors.values()), {})


def _with_example(call: ExampleCall, example: Feed) -> tuple[list[Any], dict[str, Any]]:
    specs = [
        Input(name, arrays.dtype_name(tensor.dtype), "", ("any",) * tensor.dim())
        for name, tensor in call.tensors.items()
    ]
    pairs = zip(
        feeds.fitted(example, specs, "the model").values(), call.tensors.values(), strict=True
    )
    return call.with_tensors([arrays.to_torch(array, own.device) for array, own in pairs])
