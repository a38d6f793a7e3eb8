"""Lines up the graphs of several sides, as a diff lines up texts, to find the work they share."""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import Model, query, spans
from graph_fixes.entries import Entries, UnknownError
from graph_fixes.formulas import Tree
from graph_fixes.infer import infer, is_described

# Side number -> its node. They are one operation, which the merged graph does once.
Step = dict[int, gs.Node]

# The operands that may be a number on one side, and follow the sizes on another.
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Gather": (1,),
    "Pad": (1,),
    "Range": (0, 1),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2),
    "Tile": (1,),
    **dict.fromkeys(("Add", "Sub", "Mul", "Max", "Min", "Less", "Greater", "Equal"), (0, 1)),
}


class Graph:
    """One side's graph, as operations on data whose sizes are formulas."""

    def __init__(self, model: Model, ranges: spans.Ranges, known: Mapping[str, Tree]) -> None:
        self.model = model
        self._entries = Entries(ranges, known)
        # By tensor name: what identifies a tensor that is computed from constants alone.
        self._fixed: dict[str, Hashable] = {}
        # Shapes that are read at run time, for want of a formula.
        self._read_shapes: set[str] = set()
        self.operations: list[gs.Node] = []
        model.remove_dead_nodes()
        for node in model.graph.nodes:
            if not all(map(is_described, node.outputs)):
                infer(node, model)
            if all(self.sizes(tensor) is not None for tensor in node.outputs):
                continue
            if self._is_fixed(node):
                own = node.op, _attributes(node), *map(self.fixed, query.operands(node))
                self._fixed |= {t.name: (own, i) for i, t in enumerate(node.outputs)}
                continue
            self.operations.append(node)
            reads_shape = node.op in query.READS_NO_VALUES or any(
                tensor.name in self._read_shapes for tensor in node.inputs
            )
            if reads_shape and query.is_static(node.outputs[0].shape):
                self._read_shapes.add(node.outputs[0].name)

    def sizes(self, tensor: gs.Tensor) -> list[Tree] | None:
        """The entries of a few integers that follow from the sizes."""
        try:
            return self._entries.vector(tensor)
        except UnknownError:
            return None

    def dim(self, tensor: gs.Tensor, axis: int) -> Tree | None:
        try:
            return self._entries.dim(tensor, axis)
        except UnknownError:
            return None

    def fixed(self, tensor: gs.Tensor) -> Hashable | None:
        if isinstance(tensor, gs.Constant) and tensor.name not in self._fixed:
            self._fixed[tensor.name] = _digest(tensor.values)
        if tensor.name not in self._fixed and (sizes := self.sizes(tensor)) is not None:
            is_constant = all(isinstance(size, int) for size in sizes)
            return (
                _digest(np.array(sizes, tensor.dtype).reshape(tensor.shape))
                if is_constant
                else None
            )
        return self._fixed.get(tensor.name)

    def is_data(self, tensor: gs.Tensor) -> bool:
        return not tensor.is_empty() and self.sizes(tensor) is None and self.fixed(tensor) is None

    def is_opaque(self, tensor: gs.Tensor, *, is_chosen: bool) -> bool:
        """Whether too little is known of its shape to resize it, or to choose between such."""
        if tensor.shape is None or tensor.dtype is None or tensor.name in self._read_shapes:
            return True
        unknown = [dim for axis, dim in enumerate(tensor.shape) if self.dim(tensor, axis) is None]
        # A size from the data is the same at whatever sizes its readers run.
        return any(is_chosen or not query.is_named(dim) for dim in unknown)

    def key(self, node: gs.Node) -> Hashable:
        """Nodes with equal keys can be one node, which reads either's operands."""
        if query.has_subgraphs(node):
            return id(node)
        operands = []
        for place, tensor in enumerate(node.inputs):
            is_free = place in _SIZE_OPERANDS.get(node.op, ()) and self.sizes(tensor) is not None
            if tensor.is_empty() or self.is_data(tensor):
                operands.append(_kind(tensor))
            else:
                operands.append(
                    (not is_free and self.fixed(tensor)) or (_kind(tensor), *tensor.shape)
                )
        return node.op, node.domain, _attributes(node), *operands, *map(_kind, node.outputs)

    def _is_fixed(self, node: gs.Node) -> bool:
        is_plain = node.op not in query.RANDOM and not query.has_subgraphs(node)
        return is_plain and all(self.fixed(t) is not None for t in query.operands(node))


def _kind(tensor: gs.Tensor) -> Hashable:
    return tensor.is_empty(), str(tensor.dtype), query.rank(tensor)


def _digest(values: np.ndarray) -> Hashable:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return str(values.dtype), values.shape, hashlib.sha256(data.data).digest()


def _attributes(node: gs.Node) -> Hashable:
    return tuple(
        (name, _digest(value.values) if isinstance(value, gs.Constant) else repr(value))
        for name, value in sorted(node.attrs.items())
    )


def operands(node: gs.Node) -> list[gs.Tensor]:
    return [*node.inputs, *query.captured(node)]


def aligned(graphs: Sequence[Graph]) -> list[Step]:
    """Every operation of every graph, in an order that suits them all."""
    steps: list[Step] = []
    keys: list[Hashable] = []
    for side, graph in enumerate(graphs):
        own = [graph.key(node) for node in graph.operations]
        blocks = difflib.SequenceMatcher(None, keys, own, autojunk=False).get_opcodes()
        rows: list[tuple[Hashable, Step]] = []
        for kind, start, end, first, last in blocks:
            old = list(zip(keys[start:end], steps[start:end], strict=True))
            new = [(own[i], {side: graph.operations[i]}) for i in range(first, last)]
            if kind == "equal":
                rows += [(key, a | b) for (key, a), (_, b) in zip(old, new, strict=True)]
            else:
                rows += old + new
        keys, steps = [key for key, _ in rows], [step for _, step in rows]
    while unshared := _better_apart(steps, graphs):
        steps = [
            part
            for step in steps
            for part in ([{s: n} for s, n in step.items()] if id(step) in unshared else [step])
        ]
    return steps


def _better_apart(steps: list[Step], graphs: Sequence[Graph]) -> set[int]:
    """Shared steps whose operands or results cannot be handed over, or that save nothing."""
    makers = {
        id(tensor): (step, place)
        for step in steps
        for node in step.values()
        for place, tensor in enumerate(node.outputs)
    }
    apart: list[Step] = []
    choosing: list[Step] = []
    read_together: set[int] = set()

    def read(tensors: Mapping[int, gs.Tensor], reader: Step) -> None:
        if not all(graphs[side].is_data(tensor) for side, tensor in tensors.items()):
            return
        sources = [makers.get(id(t), ({}, t.name)) for t in tensors.values()]
        is_chosen = len({(id(step) if step else 0, place) for step, place in sources}) > 1
        if is_chosen:
            choosing.append(reader)
        elif len(tensors) > 1:
            read_together.add(id(sources[0][0]))
        is_direct = not is_chosen and sources[0][0].keys() == tensors.keys()
        if not is_direct and any(
            graphs[s].is_opaque(t, is_chosen=is_chosen) for s, t in tensors.items()
        ):
            apart.extend([reader] if is_chosen and reader else [step for step, _ in sources])

    for step in steps:
        for tensors in columns({side: operands(node) for side, node in step.items()}):
            read(tensors, step)
    for tensors in columns({side: graph.model.graph.outputs for side, graph in enumerate(graphs)}):
        read(tensors, {})
    for step in choosing:
        is_light = all(node.op in query.ELEMENTWISE for node in step.values())
        if is_light and id(step) not in read_together:
            apart.append(step)
    return {id(step) for step in apart if len(step) > 1}


def columns(rows: Mapping[int, Sequence[gs.Tensor]]) -> Iterable[dict[int, gs.Tensor]]:
    return (dict(zip(rows, column, strict=True)) for column in zip(*rows.values(), strict=True))
