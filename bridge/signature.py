"""How an engine is called: the one description that both backends obey, stored in the manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bridge import shapes
from bridge.errors import CallError
from bridge.nesting import RefusedForm, Tree
from bridge.shapes import Dim, Profile, Sizes

# The graph's output that holds the number of the first assertion to fail, from 1; or 0.
FAILED_CHECK = "failed_check"


@dataclass(frozen=True)
class Input:
    name: str
    # The caller's type, by its NumPy name, and the type that the graph takes it as.
    # The graph takes a complex tensor as a real one with a last axis of 2.
    dtype: str
    graph_dtype: str
    shape: tuple[Dim, ...]
    # The example held it on the CPU beside GPU tensors, as packed sequences do their lengths.
    stays_on_cpu: bool = False


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    graph_dtype: str
    # For people to read; None where a size has no expression.
    shape: tuple[Dim | None, ...] | None
    # (axis, name of the graph output that holds its true length), for each padded axis.
    trims: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Limit:
    """A size that depends on the data, and that the engine holds only up to `most`."""

    # The graph output (int64, one element) that holds the size.
    count: str
    most: int
    # The line that makes it.
    place: str


@dataclass(frozen=True)
class Assertion:
    """An assert or a raise on a tensor's values, which the graph evaluates."""

    # (place, text) of its test, and of its `raise`.
    lines: tuple[tuple[str, str], ...]

    def error(self) -> CallError:
        shown = "".join(f"\n  {place}\n      {text}" for place, text in self.lines)
        return CallError(
            f"The model rejects these inputs.{shown}",
            "Options(value_checks=False) converts it without its checks.",
        )


@dataclass(frozen=True)
class State:
    """A tensor that one call returns for the next to take."""

    input: str
    output: str


@dataclass(frozen=True)
class Rejection:
    """Sizes within the declared ranges at which the model itself raises."""

    # A formula of the sizes.
    condition: str
    # For people: the condition in short, the line, and PyTorch's error.
    why: str

    def holds(self, sizes: Sizes) -> bool:
        from graph_fixes import formulas  # It brings NumPy, which the command's help does without.

        return bool(formulas.value_of(formulas.parse(self.condition), sizes))


@dataclass(frozen=True)
class Signature:
    # The names that positional arguments take, in order.
    positional: tuple[str, ...]
    # The example call's arguments. Their tensors, in order, are the first of `inputs`.
    arguments: Mapping[str, Tree]
    # What the model takes for an argument that is left out, where that is a constant.
    defaults: Mapping[str, Any]
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    result: Tree
    # Size name -> the expression of other sizes that the model needs it to equal.
    ties: Mapping[str, str] = field(default_factory=dict)
    limits: tuple[Limit, ...] = ()
    rejections: tuple[Rejection, ...] = ()
    # The sizes that decide which side of a branch is taken, or whether the model raises.
    deciding_sizes: tuple[str, ...] = ()
    # Calls that equal the example's in form, and that the model treats otherwise.
    refused_forms: tuple[RefusedForm, ...] = ()
    assertions: tuple[Assertion, ...] = ()
    # The inputs that the engine supplies itself: state; three integers that all noise is made
    # from; and a vector of one entry at a stream's first call, and of two later.
    states: tuple[State, ...] = ()
    seed: str | None = None
    call_number: str | None = None
    # The model's config, device and type, for `Engine.as_module`.
    original: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Signature:
        def restored(spec: Mapping[str, Any]) -> dict[str, Any]:
            return {key: _tuples(value) for key, value in spec.items()}

        return cls(
            tuple(data["positional"]),
            {name: Tree.from_json(tree) for name, tree in data["arguments"].items()},
            data["defaults"],
            tuple(Input(**restored(spec)) for spec in data["inputs"]),
            tuple(Output(**restored(spec)) for spec in data["outputs"]),
            Tree.from_json(data["result"]),
            data["ties"],
            tuple(Limit(**limit) for limit in data["limits"]),
            tuple(Rejection(**rejection) for rejection in data.get("rejections", ())),
            tuple(data.get("deciding_sizes", ())),
            tuple(map(RefusedForm.from_json, data.get("refused_forms", ()))),
            tuple(Assertion(**restored(each)) for each in data.get("assertions", ())),
            tuple(State(**state) for state in data.get("states", ())),
            data.get("seed"),
            data.get("call_number"),
            original=data.get("original", {}),
        )

    @property
    def own_inputs(self) -> tuple[Input, ...]:
        """Those that the caller gives."""
        supplied = {self.seed, self.call_number, *(state.input for state in self.states)}
        return tuple(spec for spec in self.inputs if spec.name not in supplied)

    @property
    def own_outputs(self) -> tuple[Output, ...]:
        return self.outputs[: len(self.outputs) - len(self.states)]

    @property
    def graph_outputs(self) -> list[str]:
        """The outputs, then the integers that trim them or that the runtime must check."""
        counts = [count for output in self.outputs for _, count in output.trims]
        counts += [limit.count for limit in self.limits] + [FAILED_CHECK] * bool(self.assertions)
        return [*(output.name for output in self.outputs), *dict.fromkeys(counts)]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of `own_inputs`."""
        if len(args) > len(self.positional):
            raise CallError(f"Too many arguments: {len(args)} given by position. {self._usage()}")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise CallError(f"The argument {name} is given twice.")
            given[name] = value
        leaves: list[Any] = []
        for name, tree in self.arguments.items():
            if name in given:
                tree.collect(given.pop(name), name, leaves)
            elif tree.kind == "constant" and name in self.defaults:
                tree.collect(self.defaults[name], name, leaves)
            else:
                raise CallError(f"The argument {name} is missing. {self._usage()}")
        for name, value in given.items():
            if name not in self.defaults:
                raise CallError(
                    f"The engine was built without the argument {name}. {self._usage()}"
                )
            Tree("constant", self.defaults[name]).collect(value, name, leaves)
        for form in self.refused_forms:
            form.check(
                {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
            )
        return leaves

    def sizes(self, actual: Sequence[Sequence[int]]) -> Sizes:
        """The value of each size name, given the inputs' shapes."""
        axes = []
        for spec, shape in zip(self.inputs, actual, strict=True):
            if len(shape) != len(spec.shape):
                raise CallError(
                    f"Input {spec.name} has {len(shape)} axes, {list(shape)}, "
                    f"but the engine takes {len(spec.shape)}: {_bracketed(spec.shape)}."
                )
            axes += [(spec, axis, dim, shape[axis]) for axis, dim in enumerate(spec.shape)]
        sizes = shapes.solve([(dim, size) for _, _, dim, size in axes])
        for spec, axis, dim, size in axes:
            for required in (dim, self.ties.get(str(dim), dim)):
                if size != (wanted := shapes.evaluate(required, sizes)):
                    rule = (
                        f"takes {wanted}"
                        if isinstance(required, int)
                        else f"needs {required} = {wanted}"
                    )
                    others = (
                        "" if isinstance(required, int) else f", going by {self._source(required)}"
                    )
                    raise CallError(
                        f"Input {spec.name} has size {size} on axis {axis}, "
                        f"but the engine {rule}{others}."
                    )
        return sizes

    def choose_profile(self, sizes: Sizes, profiles: Sequence[Profile]) -> int:
        for rejection in self.rejections:
            if rejection.holds(sizes):
                raise CallError(
                    f"The model does not run at {shapes.describe(sizes)}. {rejection.why}",
                    "Cut or pad the input to sizes that the model takes.",
                )
        index = shapes.tightest(profiles, sizes)
        if index is not None:
            return index

        def outside(profile: Profile) -> list[str]:
            return [
                name
                for name, span in profile.ranges.items()
                if not span[0] <= sizes[name] <= span[2]
            ]

        nearest = min(profiles, key=lambda profile: (len(outside(profile)), -profile.volume))
        name = outside(nearest)[0]
        spec, axis = self._first_axis(name)
        low, _, high = nearest.range_of(spec.shape[axis])
        listed = f" Its profiles: {'; '.join(map(str, profiles))}." if len(profiles) > 1 else ""
        raise CallError(
            f"Input {spec.name} has size {shapes.evaluate(spec.shape[axis], sizes)} on axis {axis} "
            f"({spec.shape[axis]}), but the engine takes {low} to {high}.{listed}",
            "Split or pad the input, or build again with a profile that holds it.",
        )

    def input_ranges(self, profile: Profile) -> dict[str, list[tuple[int, ...]]]:
        """Input name -> its min, opt and max shapes in the graph."""
        ranges = {}
        for spec in self.inputs:
            dims = [*spec.shape, 2] if spec.dtype.startswith("complex") else spec.shape
            spans = [profile.range_of(dim) for dim in dims]
            ranges[spec.name] = [tuple(span[which] for span in spans) for which in range(3)]
        return ranges

    def with_ties(self, sizes: Sizes) -> Sizes:
        return {**sizes, **{name: shapes.evaluate(dim, sizes) for name, dim in self.ties.items()}}

    def _first_axis(self, name: str) -> tuple[Input, int]:
        axes = [(spec, axis) for spec in self.inputs for axis in range(len(spec.shape))]
        holding = [
            (spec, axis) for spec, axis in axes if name in shapes.names_in([spec.shape[axis]])
        ]
        return min(holding, key=lambda found: found[0].shape[found[1]] != name)

    def _source(self, dim: str) -> str:
        found = map(self._first_axis, shapes.names_in([dim]))
        return " and ".join(f"axis {axis} of {spec.name}" for spec, axis in found)

    def _usage(self) -> str:
        return f"The engine takes ({', '.join(self.arguments)})."


def _bracketed(shape: Sequence[Dim | None]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
