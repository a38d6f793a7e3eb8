"""Makes one graph of several sides' graphs, with no If, which TensorRT-RTX cannot run.

    y = self.head(self.short(h) if seq <= 8 else self.long(h))

What the sides share is computed once, and `Where` picks between what they do not. A step of a side
that is not taken must still run, although a reshape in it may be invalid at these sizes. So it then
runs at the smallest sizes of its own side, on operands that are cut or stretched to those.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from bridge.export.sides.align import Graph, Step, aligned, columns, operands
from bridge.export.sides.choices import Choices
from bridge.export.size_nodes import SizeNodes
from bridge.shapes import LARGEST_SIZE, Dim
from graph_fixes import Model, formulas, query, spans
from graph_fixes.build import Builder
from graph_fixes.formulas import Tree, make
from graph_fixes.passes.workarounds.branches import INDEXED, chosen

# Side number -> its tensor.
Column = Mapping[int, gs.Tensor]
# None for a size that has no formula.
Shape = list[Tree | None]


def merge(
    graphs: Sequence[Graph], choices: Choices, dims: Sequence[Sequence[Dim]], ranges: spans.Ranges
) -> Model:
    """`dims` are the inputs' shapes. The graphs are used up."""
    return _Merger(graphs, choices, dims, ranges).merged()


class _Merger:
    def __init__(
        self,
        graphs: Sequence[Graph],
        choices: Choices,
        dims: Sequence[Sequence[Dim]],
        ranges: spans.Ranges,
    ) -> None:
        self._graphs, self._choices = graphs, choices
        # By the id of a side's tensor: its counterpart.
        self._new: dict[int, gs.Tensor] = {}
        # By the name of a new tensor.
        self._shapes: dict[str, Shape] = {}
        self._made: dict[Hashable, gs.Tensor] = {}
        self._unknown: dict[Hashable, str] = {}
        inputs = []
        own = columns({side: graph.model.graph.inputs for side, graph in enumerate(graphs)})
        for column, declared in zip(own, dims, strict=True):
            # A complex input has one more axis than was declared.
            shape = [formulas.parse(dim) for dim in (*declared, *column[0].shape[len(declared) :])]
            inputs.append(gs.Variable(column[0].name, column[0].dtype))
            self._describe(inputs[-1], shape)
            self._new |= dict.fromkeys(map(id, column.values()), inputs[-1])
        self._model = Model(gs.Graph([], inputs, [], name="main_graph"), graphs[0].model.header)
        self._sizes = SizeNodes(self._model, dims, ranges)
        self._edit = Builder(self._model, None)

    def merged(self) -> Model:
        for step in aligned(self._graphs):
            self._add(step)
        outputs = columns({side: g.model.graph.outputs for side, g in enumerate(self._graphs)})
        self._model.graph.outputs = [self._operand(column) for column in outputs]
        self._model.graph.nodes = [*self._sizes.edit.nodes, *self._edit.nodes]
        self._model.remove_dead_nodes()
        return self._model

    def _add(self, step: Step) -> None:
        side, node = min(step.items(), key=lambda entry: entry[0])
        made = self._like(side, node)
        self._edit.anchor = self._sizes.edit.anchor = made
        read = list(columns({side: operands(node) for side, node in step.items()}))
        results = list(columns({side: node.outputs for side, node in step.items()}))
        shape = self._shape_as_it_comes(node, read)
        inputs = [
            self._operand(
                column,
                is_resized=shape is None,
                reshaped=results[0] if (node.op, place) == ("Reshape", 1) else None,
            )
            for place, column in enumerate(read)
        ]
        if query.has_subgraphs(node):
            self._adopt_subgraphs(
                side, node, dict(zip(map(id, operands(node)), inputs, strict=True))
            )
        if _is_risky(node) and self._graphs[side].is_data(node.inputs[1]):
            # The branch may be all that keeps an index in range, or a divisor from zero.
            is_taken = self._choices.is_among(frozenset(step))
            if is_taken is not True:
                safe = int(node.op in ("Div", "Mod"))
                inputs[1] = self._edit.op("Where", self._sizes.scalar(is_taken), inputs[1], safe)
        made.inputs = inputs[: len(node.inputs)]
        made.outputs = [self._result(column, shape) for column in results]
        self._edit.nodes.append(made)

    def _like(self, side: int, node: gs.Node) -> gs.Node:
        made = self._model.new_node(node.op, [], [], dict(node.attrs), like=None)
        made.domain = node.domain
        if origin := self._graphs[side].model.origins.get(node.name):
            self._model.origins[made.name] = origin
        return made

    def _shape_as_it_comes(self, node: gs.Node, read: list[dict[int, gs.Tensor]]) -> Shape | None:
        """The result's shape, for an elementwise step that can run on its operands as they are."""
        if node.op not in query.ELEMENTWISE or _is_risky(node):
            return None
        shapes: list[Shape] = []
        for column in read:
            side, tensor = next(iter(column.items()))
            if not self._graphs[side].is_data(tensor):
                if not query.is_static(tensor.shape) and not tensor.is_empty():
                    return None
                shapes.append(list(tensor.shape or ()))
            elif len({self._new[id(own)].name for own in column.values()}) > 1:
                return None
            else:
                shapes.append(self._shapes.get(self._new[id(tensor)].name, [None]))
        axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        lengths = [set(axis) - {1} or {1} for axis in axes][::-1]
        is_clear = all(len(own) == 1 and None not in own for own in lengths)
        return [own.pop() for own in lengths] if is_clear else None

    def _shape(self, column: Column) -> Shape:
        shape: Shape = []
        for axis in range(len(next(iter(column.values())).shape)):
            own = {side: self._graphs[side].dim(tensor, axis) for side, tensor in column.items()}
            shape.append(None if None in own.values() else self._choices.size(own))
        return shape

    def _describe(self, tensor: gs.Tensor, shape: Shape, column: Column | None = None) -> gs.Tensor:
        self._shapes[tensor.name] = shape
        tensor.shape = [
            formulas.spelled(dim) if dim is not None else self._unknown_size(column, axis)
            for axis, dim in enumerate(shape)
        ]
        return tensor

    def _unknown_size(self, column: Column | None, axis: int) -> str:
        """Sizes that are equal on every side keep one name."""
        name = self._model.fresh_name(query.UNKNOWN_SIZE)
        own = tuple((side, tensor.shape[axis]) for side, tensor in (column or {}).items())
        is_named = own and all(dim is not None for _, dim in own)
        return self._unknown.setdefault(own, name) if is_named else name

    def _result(self, column: Column, shape: Shape | None) -> gs.Tensor:
        old = next(iter(column.values()))
        if old.is_empty():
            return gs.Variable.empty()
        new = gs.Variable(self._model.fresh_name(old.name), old.dtype, type=old.type)
        if all(tensor.shape is not None for tensor in column.values()):
            self._describe(new, self._shape(column) if shape is None else shape, column)
        self._new |= dict.fromkeys(map(id, column.values()), new)
        return new

    def _operand(
        self, column: Column, *, is_resized: bool = True, reshaped: Column | None = None
    ) -> gs.Tensor:
        first = next(iter(column.values()))
        if first.is_empty():
            return gs.Variable.empty()
        sizes = {side: self._graphs[side].sizes(tensor) for side, tensor in column.items()}
        known = {side: own for side, own in sizes.items() if own is not None}
        if len(known) == len(sizes) and len(set(map(len, known.values()))) == 1:
            return self._size_tensor(self._joined(known, reshaped), first)
        sources: dict[str, tuple[gs.Tensor, set[int]]] = {}
        for side, tensor in column.items():
            source = self._counterpart(side, tensor)
            sources.setdefault(source.name, (source, set()))[1].add(side)
        (result, _), *others = sources.values()
        if not others and (not is_resized or result.name not in self._shapes):
            return result
        shape = self._shape(column)
        if others and None in shape:
            return self._chosen_at_run_time(list(sources.values()))
        result = self._resized(result, shape)
        for source, sides in others:
            is_taken = self._sizes.scalar(self._choices.is_among(frozenset(sides)))
            chosen = self._edit.op("Where", is_taken, self._resized(source, shape), result)
            result = self._describe(chosen, shape)
        return result

    def _joined(self, sizes: dict[int, list[Tree]], reshaped: Column | None) -> list[Tree]:
        entries = []
        for place, values in enumerate(zip(*sizes.values(), strict=True)):
            own = dict(zip(sizes, values, strict=True))
            for side, value in own.items() if len(set(values)) > 1 else ():
                if value == -1 and reshaped and reshaped[side].shape is not None:
                    dim = self._graphs[side].dim(reshaped[side], place)
                    own[side] = -1 if dim is None else dim
                elif type(value) is int and abs(value) > 2**62:  # The open end of a slice.
                    own[side] = LARGEST_SIZE if value > 0 else -LARGEST_SIZE
            entries.append(self._choices.size(own))
        return entries

    def _size_tensor(self, entries: list[Tree], like: gs.Tensor) -> gs.Tensor:
        if (key := (repr(entries), str(like.dtype), len(like.shape))) not in self._made:
            if all(isinstance(entry, int) for entry in entries):
                made = self._edit.const(np.array(entries, like.dtype).reshape(like.shape))
            elif like.shape:
                made = self._sizes.vector(entries, like.dtype)
            else:
                made = self._sizes.edit.cast(self._sizes.scalar(entries[0]), like.dtype)
            self._made[key] = made
            self._shapes[made.name] = list(like.shape)
        return self._made[key]

    def _counterpart(self, side: int, tensor: gs.Tensor) -> gs.Tensor:
        graph = self._graphs[side]
        if tensor.is_empty():
            return gs.Variable.empty()
        if (sizes := graph.sizes(tensor)) is not None:
            return self._size_tensor(sizes, tensor)
        if (key := graph.fixed(tensor)) is None:
            return self._new[id(tensor)]
        # One copy of each weight, and of what is computed from weights alone.
        if key not in self._made and isinstance(tensor, gs.Constant):
            self._made[key] = gs.Constant(self._model.fresh_name(tensor.name), tensor.values)
            self._shapes[self._made[key].name] = list(tensor.shape)
        elif key not in self._made:
            node = tensor.inputs[0]
            made = self._like(side, node)
            made.inputs = [self._counterpart(side, operand) for operand in node.inputs]
            made.outputs = [self._result({side: result}, None) for result in node.outputs]
            self._edit.nodes.append(made)
            self._made |= dict(zip(map(graph.fixed, node.outputs), made.outputs, strict=True))
        return self._made[key]

    def _resized(self, tensor: gs.Tensor, shape: Shape) -> gs.Tensor:
        """Cut, or with its last entries repeated, which keeps ids and masks valid."""
        always, edit = self._choices.always, self._edit
        for axis, wanted in enumerate(shape):
            own = self._shapes[tensor.name]
            if wanted is None or own[axis] is None or always(make("eq", own[axis], wanted)):
                continue
            if (key := (tensor.name, axis, wanted)) not in self._made:
                size, length = self._sizes.vector([wanted]), own[axis]
                if always(make("le", wanted, length)):
                    made = edit.slice(tensor, axis, 0, size)
                else:
                    is_filled = always(make("ge", length, 1))
                    last = self._sizes.vector([make("sub", length, int(is_filled))])
                    source = tensor if is_filled else edit.with_spare(tensor, axis)
                    made = edit.op(
                        "Gather", source, edit.op("Min", edit.arange(size), last), axis=axis
                    )
                self._shapes[made.name] = [*own[:axis], wanted, *own[axis + 1 :]]
                made.shape = [
                    *tensor.shape[:axis],
                    formulas.spelled(wanted),
                    *tensor.shape[axis + 1 :],
                ]
                self._made[key] = made
            tensor = self._made[key]
        return tensor

    def _chosen_at_run_time(self, sources: list[tuple[gs.Tensor, set[int]]]) -> gs.Tensor:
        """Between results whose sizes depend on the data."""
        (result, _), *others = sources
        for source, sides in others:
            is_taken = self._sizes.scalar(self._choices.is_among(frozenset(sides)))
            result = chosen(is_taken, source, result, self._edit)  # type: ignore[arg-type]
        return result

    def _adopt_subgraphs(self, side: int, node: gs.Node, outer: dict[int, gs.Tensor]) -> None:
        for graph in (value for value in node.attrs.values() if isinstance(value, gs.Graph)):
            graph.outputs = [outer.get(id(tensor), tensor) for tensor in graph.outputs]
            for tensor in (*graph.inputs, *(t for inner in graph.nodes for t in inner.outputs)):
                tensor.name = tensor.name and self._model.fresh_name(tensor.name)
                if tensor.shape is not None:
                    tensor.shape = [dim if isinstance(dim, int) else None for dim in tensor.shape]
            for inner in graph.nodes:
                inner.name = self._like(side, inner).name
                inner.inputs = [outer.get(id(tensor), tensor) for tensor in inner.inputs]
                self._adopt_subgraphs(side, inner, outer)


def _is_risky(node: gs.Node) -> bool:
    is_division = node.op in ("Div", "Mod") and node.inputs[1].dtype not in query.FLOAT_TYPES
    return is_division or node.op in INDEXED
