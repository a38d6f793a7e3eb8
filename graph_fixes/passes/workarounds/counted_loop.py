"""Leaves a loop that counts its steps with a count and no condition.

    for _ in range(n):              # in a scripted function
        x = step(x)
        if done(x): break

    before: Loop(n, true), whose body says whether to go on
    after:  Loop(n); where it may break, a flag holds its results still from then on

With dynamic shapes TensorRT-RTX runs the first form once, or never ends it. And its parser refuses
a body that reads a condition which the loop was not given.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import Builder
from graph_fixes.model import Model
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Changes, Pass, redirect
from graph_fixes.target import Target

# The parser takes a count this large for none. TorchScript writes a while loop so.
_ENDLESS = 2**31 - 1


def _run(model: Model, target: Target) -> Changes:
    changes: Changes = []
    for graph in list(model.graphs()):
        nodes = []
        for node in graph.nodes:
            if node.op == "Loop" and query.is_standard(node):
                outside = Builder(model, node)
                if _has_idle_condition(node) or _made_idle(node, outside, target):
                    _drop_condition(node, model)
                    changes.append(model.origins.get(node.name))
                nodes += outside.nodes
            nodes.append(node)
        graph.nodes = nodes
    return changes


counted_loop = Pass("counted_loop", _run)


def misses_its_end(loop: gs.Node, model: Model, target: Target) -> bool:
    """Whether TensorRT-RTX would have to count steps beside a condition, or within it."""
    is_static = all(query.is_static(tensor.shape) for tensor in model.graph.inputs)
    if not target.quirks.has(Fault.COUNTED_LOOP) or is_static or query.operand(loop, 1) is None:
        return False
    body = loop.attrs["body"]
    counts = {body.inputs[0].name}
    for old, new in zip(body.inputs[2:], body.outputs[1:], strict=False):
        step = query.producer(new, "Add", "Sub")
        if step and all(t is old or isinstance(t, gs.Constant) for t in step.inputs):
            counts.add(old.name)
    for node in body.nodes:
        if any(tensor.name in counts for tensor in node.inputs):
            counts.update(tensor.name for tensor in node.outputs)
    return _has_count(loop) or body.outputs[0].name in counts


def _has_count(loop: gs.Node) -> bool:
    count = query.operand(loop, 0)
    return count is not None and (query.scalar(count) or 0) < _ENDLESS


def _has_idle_condition(loop: gs.Node) -> bool:
    body, first = loop.attrs["body"], query.operand(loop, 1)
    own, handed_on = body.inputs[1], body.outputs[0]
    while copy := query.producer(handed_on, "Identity"):
        handed_on = copy.inputs[0]
    if query.operand(loop, 0) is None or not (handed_on is own or query.scalar(handed_on)):
        return False
    if first is None:
        return handed_on is own or bool(own.outputs)
    return bool(query.scalar(first))


def _drop_condition(loop: gs.Node, model: Model) -> None:
    body, true = loop.attrs["body"], gs.Constant(model.fresh_name("true"), np.array(True))
    redirect(body.inputs[1], true)
    body.outputs[0] = true
    loop.inputs[1] = gs.Variable.empty()


def _made_idle(loop: gs.Node, outside: Builder, target: Target) -> bool:
    if not misses_its_end(loop, outside.model, target) or not _is_steady(loop):
        return False
    if not _has_count(loop):
        if (count := _implied_count(loop, loop.attrs["body"].outputs[0], outside)) is None:
            return False
        loop.inputs[0] = count
    if not query.scalar(loop.inputs[1]):  # Even the first step may be ruled out.
        loop.inputs[0] = outside.op("Where", loop.inputs[1], loop.inputs[0], 0)
    _mask_late_steps(loop, outside.model)
    return True


def _implied_count(loop: gs.Node, condition: gs.Tensor, outside: Builder) -> gs.Tensor | None:
    """The most steps of `while i < n and ...: i += 1`. TorchScript writes a `break` so, too."""
    if both := query.producer(condition, "And"):
        counts = (_implied_count(loop, part, outside) for part in both.inputs)
        return next((count for count in counts if count is not None), None)
    if (less := query.producer(condition, "Less")) is None:
        return None
    body, (counter, limit) = loop.attrs["body"], less.inputs
    step = query.producer(counter, "Add")
    if not step or query.scalar(step.inputs[1]) != 1 or limit.dtype != np.int64:
        return None
    if limit not in query.captured(loop):
        return None
    for first, old, new in zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=True):
        if new is counter and old is step.inputs[0]:
            return outside.op("Max", outside.op("Sub", limit, first), 1)
    return None


def _is_steady(loop: gs.Node) -> bool:
    """Whether all its results are states that keep their shapes."""
    body = loop.attrs["body"]
    old, new = body.inputs[2:], body.outputs[1:]
    flags = loop.inputs[1], body.outputs[0]
    return (
        len(old) == len(new)
        and all(query.same_shape(a.shape, b.shape) for a, b in zip(old, new, strict=True))
        and all(flag.shape is not None and not flag.shape for flag in flags)
    )


def _mask_late_steps(loop: gs.Node, model: Model) -> None:
    """A late step repeats the first, since the condition may be what keeps an index in range."""

    def flag() -> gs.Variable:
        return gs.Variable(model.fresh_name("goes_on"), np.dtype(np.bool_), [])

    body, goes_on = loop.attrs["body"], flag()
    before, after = Builder(model, loop), Builder(model, loop)
    index, _, *states = body.inputs
    for own, first in zip([index, *states], [0, *loop.inputs[2:]], strict=True):
        if readers := list(own.outputs):
            safe = before.op("Where", goes_on, own, first)
            for reader in readers:
                reader.inputs = [safe if tensor is own else tensor for tensor in reader.inputs]
    pairs = zip(body.outputs[1:], states, strict=True)
    held = [after.op("Where", goes_on, new, old) for new, old in pairs]
    body.outputs = [body.outputs[0], *held, after.op("And", goes_on, body.outputs[0])]
    body.nodes = [*before.nodes, *body.nodes, *after.nodes]
    body.inputs.append(goes_on)
    loop.inputs.append(loop.inputs[1])
    loop.outputs.append(flag())
