"""The entries of a tensor that is computed from sizes alone, as formulas of sizes and indices.

    mask = torch.arange(seq)[:, None] >= torch.arange(seq)         # entry (i, j) is `i >= j`

What is shown of such a formula holds for the tensor at every size.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import formulas, query, spans
from graph_fixes.formulas import Tree, make

Index = tuple[Tree, ...]

_DEEPEST = 120
_LONGEST_VECTOR = 16
_SAME_MEANING = {
    "Abs": "abs",
    "Add": "add",
    "And": "and",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
    "Max": "max",
    "Min": "min",
    "Mul": "mul",
    "Neg": "neg",
    "Not": "not",
    "Or": "or",
    "Sub": "sub",
    "Where": "if",
    "Xor": "ne",
}
_ON_BOOLEANS = {"Add": "or", "Mul": "and", "BitwiseAnd": "and", "BitwiseOr": "or"}


class UnknownError(Exception):
    """The tensor depends on data, or on an operator that has no formula here."""


class Entries:
    def __init__(self, ranges: spans.Ranges, known: Mapping[str, Tree] | None = None) -> None:
        """`known` gives the formulas of some scalars, by their names."""
        # Also holds the ranges of the indices that `indices` hands out.
        self.ranges = dict(ranges)
        self._sizes = frozenset(ranges)
        self._known = {} if known is None else known
        # Formulas that the caller has found for dimensions with meaningless names.
        self.dims: dict[str, Tree] = {}
        self._found: dict[tuple[str, Index], Tree] = {}
        self._unknown: set[str] = set()
        self._depth = 0

    def dim(self, tensor: gs.Tensor, axis: int) -> Tree:
        dim = None if tensor.shape is None else tensor.shape[axis]
        if isinstance(dim, int) or dim in self._sizes:
            return dim
        if dim in self.dims:
            return self.dims[dim]
        with contextlib.suppress(ValueError):
            tree = formulas.parse(dim or "")
            if self._sizes.issuperset(formulas.names_in(tree)):
                return tree
        raise UnknownError

    def shape(self, tensor: gs.Tensor) -> list[Tree]:
        return [self.dim(tensor, axis) for axis in range(_rank(tensor))]

    def indices(self, tensor: gs.Tensor) -> tuple[Index, Tree]:
        """A new name for the index on each axis, and the condition that they lie in the tensor."""
        names, inside = [], []
        for dim in self.shape(tensor):
            names.append(name := f"index {len(self.ranges)}")
            self.ranges[name] = 0, max(self.span(dim)[1] - 1, 0)
            inside.append(make("lt", name, dim))
        return tuple(names), make("and", *inside)

    def always(self, condition: Tree, inside: Tree) -> bool:
        """Most masks follow from the indices alone, and the sizes then need no search."""
        fails = make("not", condition)
        return spans.never(fails, self.ranges) or spans.never(
            make("and", inside, fails), self.ranges
        )

    def span(self, tree: Tree) -> tuple[int, int]:
        if (found := spans.span_of(tree, self.ranges)) is None:
            raise UnknownError
        return found

    def vector(self, tensor: gs.Tensor | None) -> list[Tree]:
        """All entries of a scalar or a short vector of integers or booleans."""
        if tensor is None or not is_short(tensor):
            raise UnknownError
        if not tensor.shape:
            return [self.at(tensor, ())]
        return [self.at(tensor, (place,)) for place in range(tensor.shape[0])]

    def at(self, tensor: gs.Tensor, index: Sequence[Tree]) -> Tree:
        key = tensor.name, tuple(index)
        if tensor.name in self._known:
            return self._known[tensor.name]
        if isinstance(tensor, gs.Constant):
            return _constant(tensor.values, key[1])
        if key not in self._found:
            node = query.producer(tensor)
            if node is None or tensor.name in self._unknown or self._depth > _DEEPEST:
                raise UnknownError
            self._depth += 1
            try:
                self._found[key] = self.plain(self.computed(node, key[1]))
            except UnknownError:
                # One entry of a shape may be known where another is not.
                if not is_short(tensor):
                    self._unknown.add(tensor.name)
                raise
            finally:
                self._depth -= 1
        return self._found[key]

    def plain(self, tree: Tree) -> Tree:
        return spans.simplified(tree, self.ranges)

    def slices(self, node: gs.Node) -> dict[int, tuple[Tree, Tree, int]]:
        """For each axis of a Slice with positive steps: its start, its end and its step."""
        source = node.inputs[0]
        starts, ends = self.vector(node.inputs[1]), self.vector(node.inputs[2])
        axes, steps = (
            self.vector(node.inputs[i]) if query.operand(node, i) else default
            for i, default in ((3, list(range(len(starts)))), (4, [1] * len(starts)))
        )
        if not all(isinstance(n, int) for n in (*axes, *steps)) or min(steps, default=1) < 1:
            raise UnknownError

        def place(given: Tree, length: Tree) -> Tree:
            if isinstance(given, int) and abs(given) >= 2**31 - 1:
                return length if given > 0 else 0
            return self.plain(make("max", make("min", self._wrapped(given, length), length), 0))

        found = {}
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            length = self.dim(source, axis)
            found[axis % _rank(source)] = place(start, length), place(end, length), step
        return found

    def computed(self, node: gs.Node, index: Index) -> Tree:
        if node.op in query.ELEMENTWISE or node.op == "CastLike":
            return self._elementwise(node, index)
        if (rule := getattr(self, f"_op_{node.op}", None)) is None or len(node.outputs) > 1:
            raise UnknownError
        return rule(node, index)

    def _wrapped(self, place: Tree, length: Tree) -> Tree:
        return self.plain(make("if", make("lt", place, 0), make("add", place, length), place))

    def _broadcast(self, tensor: gs.Tensor, result: gs.Tensor, index: Index) -> Tree:
        own = []
        for back in range(-_rank(tensor), 0):
            if tensor.shape[back] == 1 or query.same_dim(tensor.shape[back], result.shape[back]):
                own.append(0 if tensor.shape[back] == 1 else index[back])
            else:
                is_one = make("eq", self.dim(tensor, back), 1)
                own.append(self.plain(make("if", is_one, 0, index[back])))
        return self.at(tensor, own)

    def _elementwise(self, node: gs.Node, index: Index) -> Tree:
        result = node.outputs[0]
        inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
        if _rank(result) != len(index) or any(t.dtype is None for t in (*inputs, result)):
            raise UnknownError
        parts = [self._broadcast(tensor, result, index) for tensor in inputs]
        if node.op in ("Cast", "CastLike", "Identity"):
            return self._cast(parts[0], np.dtype(inputs[0].dtype), np.dtype(result.dtype))
        if result.dtype == np.bool_ and node.op in _ON_BOOLEANS:
            return make(_ON_BOOLEANS[node.op], *parts)
        if node.op in ("Div", "Mod") and result.dtype in (np.int32, np.int64):
            if node.op == "Mod" and not node.attrs.get("fmod"):
                return make("mod", *parts)
            quotient = _truncated(*parts)
            return (
                quotient
                if node.op == "Div"
                else make("sub", parts[0], make("mul", quotient, parts[1]))
            )
        if node.op not in _SAME_MEANING:
            raise UnknownError
        found = make(_SAME_MEANING[node.op], *parts)
        if node.op in ("Add", "Sub", "Mul", "Neg") and result.dtype != np.int64:
            # Multiplying by 0 or 1 is how masks get their fill, and rounds nothing.
            is_switch = node.op == "Mul" and any(self._is_bit(part) for part in parts)
            if not is_switch:
                self._require_exact(found, np.dtype(result.dtype))
        return found

    def _is_bit(self, tree: Tree) -> bool:
        is_bit = make("or", make("eq", tree, 0), make("eq", tree, 1))
        return spans.never(make("not", is_bit), self.ranges)

    def _cast(self, value: Tree, old: np.dtype, new: np.dtype) -> Tree:
        if old == new:
            return value
        if new == np.bool_:
            return make("ne", value, 0)
        if old == np.bool_:
            return make("if", value, 1, 0)
        if not formulas.is_float(value):
            self._require_exact(value, new)
            return value
        if new not in query.FLOAT_TYPES or new.itemsize <= old.itemsize:
            raise UnknownError
        return value

    def _require_exact(self, value: Tree, dtype: np.dtype) -> None:
        """A formula neither rounds nor overflows, and so the tensor must not."""
        if dtype == np.int64:
            return
        low, high = (-256, 256) if dtype in query.HALF_TYPES else (-(2**24), 2**24)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        least, most = self.span(value)
        is_whole = dtype.kind in "iu" or not formulas.is_float(value)
        if least < low or most > high or not is_whole:
            raise UnknownError

    def _op_Shape(self, node: gs.Node, index: Index) -> Tree:
        axes = range(_rank(node.inputs[0]))[node.attrs.get("start", 0) : node.attrs.get("end")]
        if not isinstance(index[0], int):
            raise UnknownError
        return self.dim(node.inputs[0], axes[index[0]])

    def _op_Size(self, node: gs.Node, index: Index) -> Tree:
        return product(self.shape(node.inputs[0]))

    def _op_ReduceProd(self, node: gs.Node, index: Index) -> Tree:
        if node.attrs.get("noop_with_empty_axes"):
            raise UnknownError
        return product(self.vector(node.inputs[0]))

    def _op_Range(self, node: gs.Node, index: Index) -> Tree:
        start, step = (self.at(t, (0,) * _rank(t)) for t in node.inputs[::2])
        found = make("add", start, make("mul", index[0], step))
        self._require_exact(found, np.dtype(node.outputs[0].dtype))
        return found

    def _op_ConstantOfShape(self, node: gs.Node, index: Index) -> Tree:
        return _constant(node.attrs["value"].values.reshape(()), ()) if "value" in node.attrs else 0

    def _op_Expand(self, node: gs.Node, index: Index) -> Tree:
        return self._broadcast(node.inputs[0], node.outputs[0], index)

    def _op_Transpose(self, node: gs.Node, index: Index) -> Tree:
        order = list(node.attrs.get("perm", reversed(range(len(index)))))
        return self.at(node.inputs[0], [index[order.index(a)] for a in range(len(index))])

    def _op_Reshape(self, node: gs.Node, index: Index) -> Tree:
        source, result = node.inputs[0], node.outputs[0]
        kept = [[a for a in range(_rank(t)) if t.shape[a] != 1] for t in (source, result)]
        own: list[Tree] = [0] * _rank(source)
        if query.same_shape([source.shape[a] for a in kept[0]], [result.shape[a] for a in kept[1]]):
            for before, after in zip(*kept, strict=True):
                own[before] = index[after]
            return self.at(source, own)
        flat: Tree = 0
        for axis in kept[1]:
            flat = make("add", make("mul", flat, self.dim(result, axis)), index[axis])
        for axis in reversed(kept[0]):
            length = self.dim(source, axis)
            own[axis] = flat if axis == kept[0][0] else make("mod", flat, length)
            flat = make("floordiv", flat, length)
        return self.at(source, own)

    _op_Flatten = _op_Squeeze = _op_Unsqueeze = _op_Reshape

    def _op_Slice(self, node: gs.Node, index: Index) -> Tree:
        own = list(index)
        for axis, (start, _, step) in self.slices(node).items():
            own[axis] = make("add", start, make("mul", index[axis], step))
        return self.at(node.inputs[0], own)

    def _op_Concat(self, node: gs.Node, index: Index) -> Tree:
        axis = node.attrs["axis"] % len(index)
        place, choices = index[axis], []
        for number, part in enumerate(node.inputs, 1):
            is_last = number == len(node.inputs)
            is_here = is_last or self.plain(make("lt", place, self.dim(part, axis)))
            if is_here:
                choices.append((is_here, self.at(part, (*index[:axis], place, *index[axis + 1 :]))))
            if is_here is True:
                break
            place = make("sub", place, self.dim(part, axis))
        return functools.reduce(
            lambda rest, c: make("if", *c, rest), choices[-2::-1], choices[-1][1]
        )

    def _op_Gather(self, node: gs.Node, index: Index) -> Tree:
        data, places = node.inputs
        axis = node.attrs.get("axis", 0) % _rank(data)
        end = axis + _rank(places)
        place = self._wrapped(self.at(places, index[axis:end]), self.dim(data, axis))
        return self.at(data, (*index[:axis], place, *index[end:]))

    def _op_GatherND(self, node: gs.Node, index: Index) -> Tree:
        data, places = node.inputs
        lead = _rank(places) - 1
        if node.attrs.get("batch_dims") or not isinstance(places.shape[-1], int):
            raise UnknownError
        own = [
            self._wrapped(self.at(places, (*index[:lead], axis)), self.dim(data, axis))
            for axis in range(places.shape[-1])
        ]
        return self.at(data, (*own, *index[lead:]))

    def _op_Trilu(self, node: gs.Node, index: Index) -> Tree:
        shift = self.vector(node.inputs[1])[0] if query.operand(node, 1) else 0
        keeps = "ge" if node.attrs.get("upper", 1) else "le"
        is_kept = make(keeps, index[-1], make("add", index[-2], shift))
        nothing = False if node.outputs[0].dtype == np.bool_ else 0
        return make("if", is_kept, self.at(node.inputs[0], index), nothing)

    def _op_CumSum(self, node: gs.Node, index: Index) -> Tree:
        """Of a tensor whose entries are all alike."""
        source, axis = node.inputs[0], query.scalar(node.inputs[1])
        low, high = self.span(self.at(source, self.indices(source)[0]))
        if low != high or axis is None or node.attrs.get("reverse"):
            raise UnknownError
        count = make("add", index[int(axis)], 1 - node.attrs.get("exclusive", 0))
        self._require_exact(found := low and make("mul", count, low), np.dtype(source.dtype))
        return found

    def _op_ReduceMax(self, node: gs.Node, index: Index) -> Tree:
        """Of rows that all reach the same top: at their start, their end or the diagonal."""
        source = node.inputs[0]
        if query.reduced_axes(node) != [_rank(source) - 1] or source.dtype in query.FLOAT_TYPES:
            raise UnknownError
        own, inside = self.indices(source)
        length, top = self.dim(source, -1), self.span(self.at(source, own))[1]
        inside = formulas.substituted(inside, {own[-1]: -1})
        for place in (0, *own[-2:-1], make("sub", length, 1)):
            is_there = self.plain(make("and", make("ge", place, 0), make("lt", place, length)))
            is_top = make("eq", self.at(source, (*own[:-1], place)), top)
            if self.always(is_top, inside) and self.always(is_there, inside):
                return bool(top) if source.dtype == np.bool_ else top
        raise UnknownError


def is_short(tensor: gs.Tensor) -> bool:
    if tensor.dtype not in (np.int64, np.int32, np.bool_) or not query.is_static(tensor.shape):
        return False
    return len(tensor.shape) <= 1 and math.prod(tensor.shape) <= _LONGEST_VECTOR


def product(factors: Sequence[Tree]) -> Tree:
    return functools.reduce(functools.partial(make, "mul"), factors, 1)


def _rank(tensor: gs.Tensor) -> int:
    if tensor.shape is None:
        raise UnknownError
    return len(tensor.shape)


def _truncated(top: Tree, bottom: Tree) -> Tree:
    """ONNX divides integers towards zero."""
    is_positive = make("eq", make("ge", top, 0), make("gt", bottom, 0))
    towards_zero = make("neg", make("floordiv", make("neg", top), bottom))
    return make("if", is_positive, make("floordiv", top, bottom), towards_zero)


def _constant(values: np.ndarray, index: Index) -> Tree:
    """A table has a formula if it is uniform, evenly spaced, or a triangle."""
    if values.dtype.kind not in "biu" and values.dtype not in query.FLOAT_TYPES:
        raise UnknownError
    if not values.size:
        return 0
    open_axes = [a for a, i in enumerate(index) if not isinstance(i, int) and values.shape[a] > 1]
    places = [
        min(max(i, 0), n - 1) if isinstance(i, int) else 0
        for i, n in zip(index, values.shape, strict=True)
    ]
    table = values[tuple(slice(None) if a in open_axes else i for a, i in enumerate(places))]
    own, first = [index[axis] for axis in open_axes], _number(table.flat[0])
    if np.all(table == table.flat[0]):
        return first
    if table.ndim == 1 and isinstance(first, int) and table.dtype != np.bool_:
        steps = np.diff(table.astype(np.float64))
        if np.all(steps == steps[0]) and steps[0] % 1 == 0:
            return make("add", first, make("mul", own[0], int(steps[0])))
    if table.ndim == 2:
        below, above = table[-1, 0], table[0, -1]
        if np.all(table == np.where(np.tri(*table.shape, dtype=np.bool_), below, above)):
            return make("if", make("le", own[1], own[0]), _number(below), _number(above))
    raise UnknownError


def _number(value: np.generic) -> Tree:
    """Small whole floats become integers, with which sums stay exact."""
    if value.dtype.kind in "biu":
        return value.item()
    number = float(value)  # type: ignore[arg-type]
    return int(number) if abs(number) <= 2**24 and number % 1 == 0 else number
