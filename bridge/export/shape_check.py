"""Checks the shapes that the graph computes against those that torch expects, with no tensor."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from bridge import shapes
from bridge.errors import ExportError, Place
from graph_fixes import Model, formulas, query, spans
from graph_fixes.entries import Entries, UnknownError
from graph_fixes.formulas import Tree, make

# The most combinations of sizes for one axis. Past that it gets as many, drawn at random.
MOST_CHECKED = 2**18


def check_shapes(
    model: Model, profiles: list[shapes.Profile], region: Tree, known: Mapping[str, Tree]
) -> None:
    """Node by node, at the sizes where `region` holds."""
    entries = Entries(shapes.overall_ranges(profiles), known)

    @functools.cache
    def mismatch(computed: Tree, expected: Tree) -> shapes.Sizes | None:
        differs = make("and", make("ne", computed, expected), make("ge", expected, 0), region)
        found = (_failure(differs, profile.box) for profile in profiles)
        return next((sizes for sizes in found if sizes is not None), None)

    for node in model.graph.nodes:
        if all(query.is_static(tensor.shape) for tensor in (*node.inputs[:1], *node.outputs)):
            continue
        with contextlib.suppress(UnknownError):
            for axis, computed in _computed(node, entries):
                if not query.is_named(name := (node.outputs[0].shape or {axis: None})[axis]):
                    entries.dims |= {name: computed} if name else {}
                    continue
                expected = entries.dim(node.outputs[0], axis)
                if computed != expected and (sizes := mismatch(computed, expected)) is not None:
                    actual, wanted = (formulas.value_of(t, sizes) for t in (computed, expected))
                    why = f"Axis {axis} is {actual} long in the graph, and {wanted} in PyTorch."
                    raise ExportError(
                        f"The graph computes a wrong shape at {shapes.describe(sizes)}.",
                        "Write that line with other operators, or leave those sizes out.",
                        [Place(model.origins.get(node.name), why)],
                    )


def _failure(condition: Tree, box: spans.Ranges) -> shapes.Sizes | None:
    condition = spans.simplified(condition, box)
    own = {name: box[name] for name in formulas.names_in(condition)}
    if spans.volume(own) <= MOST_CHECKED:
        return spans.find(condition, box)
    random = np.random.default_rng(0)
    corners = np.array(list(itertools.islice(itertools.product(*own.values()), MOST_CHECKED)))
    sizes = {
        name: np.append(ends, random.integers(low, high + 1, MOST_CHECKED))
        for (name, (low, high)), ends in zip(own.items(), corners.T, strict=True)
    }
    if not (fails := formulas.value_of(condition, sizes)).any():
        return None
    lows = {name: low for name, (low, _) in box.items()}
    return lows | {name: int(values[fails.argmax()]) for name, values in sizes.items()}


def _computed(node: gs.Node, entries: Entries) -> Iterator[tuple[int, Tree]]:
    """The axes of the first output, by ONNX's own rules."""
    if not query.is_standard(node) or not node.inputs:
        return
    source = node.inputs[0]
    if node.op in query.UNARY or node.op == "CastLike":
        if not query.same_shape(source.shape, node.outputs[0].shape):
            yield from enumerate(entries.shape(source))
    elif node.op == "Reshape":
        for axis, dim in enumerate(entries.vector(node.inputs[1])):
            if dim != -1 and (dim != 0 or node.attrs.get("allowzero")):
                yield axis, dim
    elif node.op == "ConstantOfShape":
        yield from enumerate(entries.vector(source))
    elif node.op == "Expand":
        pairs = itertools.zip_longest(
            entries.shape(source)[::-1], entries.vector(node.inputs[1])[::-1], fillvalue=1
        )
        for back, (own, asked) in enumerate(pairs, 1):
            yield -back, asked if own == 1 else make("if", make("eq", asked, 1), own, asked)
    elif node.op == "Tile":
        factors = zip(entries.shape(source), entries.vector(node.inputs[1]), strict=True)
        yield from enumerate(make("mul", *pair) for pair in factors)
    elif node.op == "Slice":
        for axis, (start, end, step) in entries.slices(node).items():
            yield axis, _steps(start, end, step)
    elif node.op == "Range":
        start, end, step = (entries.vector(tensor)[0] for tensor in node.inputs)
        if isinstance(step, int) and step:
            yield 0, _steps(start, end, step) if step > 0 else _steps(end, start, -step)
    elif node.op == "Concat":
        dims = (entries.dim(part, node.attrs["axis"]) for part in node.inputs)
        yield node.attrs["axis"], functools.reduce(functools.partial(make, "add"), dims)
    elif node.op == "Pad" and query.operand(node, 3) is None:
        shape, pads = entries.shape(source), entries.vector(node.inputs[1])
        for axis, dim in enumerate(shape):
            yield axis, make("add", dim, make("add", pads[axis], pads[axis + len(shape)]))
    elif node.op == "Resize" and "axes" not in node.attrs:
        if (scales := query.constant(query.operand(node, 2))) is None:
            yield from enumerate(entries.vector(query.operand(node, 3)))
        else:
            for axis, (dim, scale) in enumerate(zip(entries.shape(source), scales, strict=False)):
                yield axis, dim if scale == 1 else make("floor", make("mul", dim, float(scale)))
    elif node.op in ("AveragePool", "Conv", "MaxPool"):
        yield from _windows(node, entries)


def _steps(start: Tree, end: Tree, step: int) -> Tree:
    return make("floordiv", make("add", make("max", make("sub", end, start), 0), step - 1), step)


def _windows(node: gs.Node, entries: Entries) -> Iterator[tuple[int, Tree]]:
    """Passes see to `ceil_mode`, where ONNX's releases disagree."""
    if node.attrs.get("ceil_mode") or node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return
    kernel = node.attrs.get("kernel_shape") or entries.shape(node.inputs[1])[2:]
    rank = len(kernel)
    strides, gaps = (node.attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attrs.get("pads") or [0] * 2 * rank
    for axis, size in enumerate(kernel):
        if all(isinstance(setting, list) for setting in (strides, gaps, pads)):
            reach = make("add", make("mul", make("sub", size, 1), gaps[axis]), 1)
            room = make(
                "add", entries.dim(node.inputs[0], axis + 2), pads[axis] + pads[axis + rank]
            )
            yield (
                axis + 2,
                make("add", make("floordiv", make("sub", room, reach), strides[axis]), 1),
            )
