"""Traces the model with torch.export, with the interceptions on and the user's lines recorded."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from traceback import walk_stack
from types import FrameType
from typing import Any

import sympy
import torch
import torch.fx.experimental._config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import FloatTrueDiv, IntTrueDiv

from bridge import shapes
from bridge.export import questions
from bridge.export.call import ExampleCall
from bridge.export.custom import substituting
from bridge.export.dynamic import Axes
from bridge.export.experts import run_experts_densely
from bridge.export.flow import FAILED, Flow, Site
from bridge.export.interceptions import INTERCEPTIONS
from bridge.export.named_sizes import symbols_in
from bridge.export.numpy_steps import following_numpy
from bridge.export.operators import detection
from bridge.export.operators.rules import Rule
from bridge.export.quantizers import fix_quantizers
from bridge.export.scope import borrowed
from bridge.export.size_tensors import SizeTensors, whole_buffers
from bridge.export.unseen import Sightings, watching
from bridge.nesting import Tree
from bridge.runtime import arrays
from bridge.signature import Assertion
from graph_fixes.origin import is_user_file

# The user's model is this attribute of the traced module, and so begins every module path.
MODEL_ATTRIBUTE = "model"


@dataclass
class Trace:
    # The result of an earlier trace, at other sizes.
    like: Tree | None = None
    # The values of the buffers that hold one integer.
    buffers: Mapping[str, int] = field(default_factory=dict)
    program: torch.export.ExportedProgram = field(init=False)
    result: Tree = field(init=False)
    # Output name -> the type that the model returns it in.
    output_types: dict[str, str] = field(default_factory=dict)
    # The sizes of the inputs while tracing: torch's symbols, or numbers.
    input_shapes: list[list[Any]] = field(default_factory=list)
    changed_inputs: list[str] = field(default_factory=list)
    shape_env: Any = None
    sightings: Sightings = field(default_factory=Sightings)
    # Index of a guard in `shape_env` -> the user's frame.
    guard_frames: dict[int, str] = field(default_factory=dict)
    # The symbols of which Python asked the value, as int() and range() do,
    counted: set[Any] = field(default_factory=set)
    # and the stack at each place that did so, outermost first.
    counting_sites: list[list[Site]] = field(default_factory=list)
    # At each `if` that asked about sizes: the stack, and the variables that held tensors.
    branching_sites: list[tuple[list[Site], set[str]]] = field(default_factory=list)
    # Why a loop that asked could not be recorded as a loop.
    loop_error: Exception | None = None
    # What ended the trace. It then has no program, and its guards lead up to the failure.
    error: Exception | None = None

    def note_guard(self, index: int, asked: Any) -> None:
        frame = _user_frame()
        stack = (
            _printed(frame) if frame else torch.fx.traceback.get_current_meta().get("stack_trace")
        )
        if stack:
            self.guard_frames[index] = stack
        if isinstance(asked, sympy.Expr):
            self.counted |= asked.free_symbols
        if frame and (isinstance(asked, sympy.Expr) or self._is_extreme(asked, stack)):
            self.counting_sites.append(_stack(frame))
        elif frame and re.search(r"\b(el)?if\b", stack or ""):
            tensors = {name for name, own in frame.f_locals.items() if torch.is_tensor(own)}
            self.branching_sites.append((_stack(frame), tensors))

    def _is_extreme(self, asked: Any, line: str | None) -> bool:
        """Whether `min` or `max` compares scales or scaled sizes, which would make many sides."""
        is_ratio = len(asked.free_symbols) > 1 and asked.has(IntTrueDiv, FloatTrueDiv)
        is_named = not asked.free_symbols.isdisjoint(symbols_in(self.shape_env).values())
        return (is_ratio or is_named) and bool(re.search(r"\b(min|max)\(", line or ""))


@dataclass(frozen=True)
class Aids:
    """What helps a trace past the code that it could not follow alone."""

    # Those met so far, in any trace. None drops them.
    assertions: list[Assertion] | None
    decompositions: Mapping[Any, Rule]
    rolls_loops: bool = False
    follows_numpy: bool = False


def trace(
    model: torch.nn.Module,
    call: ExampleCall,
    axes: Axes,
    ranges: dict[str, tuple[int, int]],
    sizes: shapes.Sizes,
    like: Tree | None,
    aids: Aids,
) -> Trace:
    """Trace at `sizes`. Only shapes matter there, so the tensors are never filled."""
    whole = shapes.Profile({name: (low, sizes[name], high) for name, (low, high) in ranges.items()})
    tensors, dynamic = [], []
    for example, dims in zip(call.tensors.values(), axes.dims.values(), strict=True):
        spans = [whole.range_of(dim) for dim in dims]
        tensor = torch.empty(
            [span[1] for span in spans], dtype=example.dtype, device=example.device
        )
        tensors.append(torch.view_as_real(tensor).clone() if tensor.is_complex() else tensor)
        # AUTO lets the trace go on where the model narrows a size; what it did is read afterwards.
        dynamic.append(
            {
                i: torch.export.Dim.AUTO(min=low, max=high)
                for i, (low, _, high) in enumerate(spans)
                if low < high
            }
        )
    record = Trace(like, whole_buffers(model))
    # Without this, torch takes every dynamic size to be 2 or more.
    with borrowed(model), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        run_experts_densely(model)
        fix_quantizers(model)
        flat = _FlatModel(
            model, lambda own, given: _run(own, given, call, axes, ranges, record, aids)
        )
        spec = (tuple(dynamic),) if tensors else None
        try:
            record.program = torch.export.export(
                flat, tuple(tensors), dynamic_shapes=spec, strict=False
            )
        except Exception as error:
            record.error = error
    return record


class _FlatModel(torch.nn.Module):
    """Tensors in and tensors out, whatever the model's own arguments and result."""

    def __init__(self, model: torch.nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.add_module(MODEL_ATTRIBUTE, model)
        self.training = False
        self._run = run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._run(getattr(self, MODEL_ATTRIBUTE), tensors)


def _run(
    model: torch.nn.Module,
    flat: Sequence[torch.Tensor],
    call: ExampleCall,
    axes: Axes,
    ranges: dict[str, tuple[int, int]],
    record: Trace,
    aids: Aids,
) -> tuple[torch.Tensor, ...]:
    """The results, the new state, and the number of the check that failed."""
    # Clones, so that a model that writes into its inputs still gives a pure graph.
    tensors = [
        torch.view_as_complex(tensor.clone()) if example.is_complex() else tensor.clone()
        for tensor, example in zip(flat, call.tensors.values(), strict=True)
    ]
    record.input_shapes = [list(tensor.shape) for tensor in tensors]
    record.shape_env = next((tensor.fake_mode.shape_env for tensor in flat), None)  # type: ignore[attr-defined]
    sizes = axes.solve(record.input_shapes)
    for dim, size in zip(axes.all_dims(), itertools.chain(*record.input_shapes), strict=True):
        torch._check(size == shapes.evaluate(dim, sizes))
    # torch applies a Dim's bounds only after tracing, and slices and scans need them during it.
    for name, size in sizes.items():
        torch._check(size >= ranges[name][0])
        # With only two values left, a guard such as `size >= 2` would freeze it.
        torch._check(size <= max(ranges[name][1], ranges[name][0] + 2))
    if record.shape_env is not None:
        questions.listen(record.shape_env, record.note_guard)
    args, kwargs = call.with_tensors(tensors)
    flow = Flow(aids.assertions, record.shape_env, rolls_loops=aids.rolls_loops)
    with (
        watching(model, record.sightings),
        _Tracing(),
        detection.intercepted(),
        flow.running(),
        SizeTensors(model, record.buffers, list(itertools.chain(*record.input_shapes))),
        call.ports.supplied(model, tensors, flow.carried) as new_state,
        substituting(aids.decompositions),
        following_numpy() if aids.follows_numpy else contextlib.nullcontext(),
    ):
        result = _call(model, args, kwargs)
        state = new_state()
    record.changed_inputs = [
        name
        for name, t in zip(call.tensors, tensors, strict=True)
        if not t.is_inference() and t._version and name not in call.ports.names
    ]
    record.result, leaves = call.flatten_result(result)
    if record.like and (alike := _leaves_like(record.like, record.result, leaves)) is not None:
        record.result, leaves = record.like, dict(zip(record.like.names(), alike, strict=True))
    leaves = {**leaves, **state}
    outputs = [
        leaf if isinstance(leaf, torch.Tensor) else _number_as_tensor(leaf)
        for leaf in leaves.values()
    ]
    record.output_types = {
        name: arrays.dtype_name(t.dtype) for name, t in zip(leaves, outputs, strict=True)
    }
    outputs.append(flow.carried[FAILED].reshape(1))
    return tuple(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in outputs)


def _leaves_like(like: Tree, own: Tree, leaves: dict[str, Any]) -> list[Any] | None:
    """A size that is returned passes for a constant where it is pinned. None if more differs."""
    if like.kind == "number" and own.kind == "constant" and isinstance(own.value, int | float):
        return [own.value]
    if like.kind == own.kind and own.kind in ("tensor", "number"):
        return [leaves[own.value]]
    if (like.kind, like.value, like.keys) != (own.kind, own.value, own.keys):
        return None
    parts = [_leaves_like(*pair, leaves) for pair in zip(like.children, own.children, strict=True)]
    return None if any(part is None for part in parts) else [x for p in parts for x in p or ()]


def _number_as_tensor(number: Any) -> torch.Tensor:
    types = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}
    plain: dict[type, torch.dtype] = {int: torch.int64, float: torch.float32, bool: torch.bool}
    return torch.scalar_tensor(number, dtype=types.get(type(number)) or plain[type(number)])


def _call(model: torch.nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not isinstance(model, torch.fx.GraphModule) or not any(
        n.stack_trace for n in model.graph.nodes
    ):
        return model(*args, **kwargs)
    # Node by node, so that the new nodes get the source lines of the old ones.
    bound = inspect.signature(model.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    with torch.fx.traceback.preserve_node_meta():
        return torch.fx.Interpreter(model).run(*bound.args)


class _Tracing(TorchFunctionMode):
    """Sees each torch function that the model calls, for this trace alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # torch.cond traces its branches with dynamo.
            return func(*args, **kwargs)
        proxy_mode = get_proxy_mode()
        graph = proxy_mode.tracer.graph if proxy_mode else None
        node_count = len(graph.nodes) if graph else 0
        args = questions.ask_ahead(func, args, kwargs)
        result = NotImplemented
        if func in INTERCEPTIONS:
            result = INTERCEPTIONS[func](*args, **kwargs)
        if result is NotImplemented:
            result = questions.settled(func, func(*args, **kwargs))
        new_nodes = (
            list(itertools.islice(reversed(graph.nodes), max(len(graph.nodes) - node_count, 0)))
            if graph
            else []
        )
        if new_nodes and (frame := _user_frame()):
            # torch records only frames that are named `forward`, and so misses helper functions.
            for node in new_nodes:
                node.stack_trace = f"{node.stack_trace or ''}\n{_printed(frame)}"
        return result


def _user_frame() -> FrameType | None:
    """The innermost frame of the model's own code, while that runs."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _run.__code__:
        file = frame.f_code.co_filename
        if found is None and is_user_file(file) and file != contextlib.__file__:
            found = frame
        frame = frame.f_back
    return frame and found


def _stack(last: FrameType) -> list[Site]:
    frames = itertools.takewhile(lambda f: f[0].f_code is not _run.__code__, walk_stack(last))
    return [Site.of(*frame) for frame in frames][::-1]


def _printed(frame: FrameType) -> str:
    """As in a traceback."""
    file = frame.f_code.co_filename
    text = linecache.getline(file, frame.f_lineno).strip()
    return f'  File "{file}", line {frame.f_lineno}, in {frame.f_code.co_name}\n    {text}'
