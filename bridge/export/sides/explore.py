"""Traces the model again wherever the traces so far do not hold, until the range is covered."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from bridge import shapes
from bridge.errors import BridgeError, ExportError, Place, UsageError, summary
from bridge.export import custom, failures, guards
from bridge.export.call import ExampleCall
from bridge.export.dynamic import Axes
from bridge.export.exported import Request
from bridge.export.guards import Condition, SizeFindings
from bridge.export.operators.rules import UnsupportedError
from bridge.export.profiles import require_equal
from bridge.export.retracing import Retracer
from bridge.export.sides.limits import limits
from bridge.export.sides.outline import are_alike
from bridge.export.sides.space import Space, any_of, holds
from bridge.export.symbols import Symbols
from bridge.export.tracing import Aids, Trace, trace
from bridge.export.translate import translate
from bridge.export.trial import eager_error
from bridge.export.unseen import refuse_unseen
from bridge.shapes import Profile, Sizes
from bridge.signature import Assertion
from graph_fixes import Model, Origin, formulas, spans
from graph_fixes.formulas import Tree, make

MOST_TRACES = 32
# Lengths that are traced one by one, for a loop that no graph holds.
_MOST_UNROLLED = 8
# For eager calls: quick, and enough to tell positions apart.
_SMALL = 4
_fewer_traces: ContextVar[int | None] = ContextVar("fewer_traces", default=None)


@contextlib.contextmanager
def giving_up_after(traces: int | None) -> Iterator[None]:
    """For ranges that are a guess, and not worth MOST_TRACES."""
    token = _fewer_traces.set(traces)
    try:
        yield
    finally:
        _fewer_traces.reset(token)


@dataclass(eq=False)
class Path:
    """One trace, and where it is true."""

    sizes: Sizes
    trace: Trace
    symbols: Symbols
    # Those that do not hold over the whole range.
    conditions: list[Condition] = field(default_factory=list)
    # Where else the model was seen to make the same calls.
    also: list[Tree] = field(default_factory=list)
    # What came to light in translating. It binds those places too.
    later: list[Condition] = field(default_factory=list)
    found: SizeFindings = field(default_factory=SizeFindings)
    model: Model | None = None
    # The formulas of some of the graph's integers, by tensor name.
    known: dict[str, Tree] = field(default_factory=dict)

    @property
    def graph(self) -> Model:
        assert self.model is not None
        return self.model

    @property
    def region(self) -> Tree:
        return make("and", any_of([_all(self.conditions), *self.also]), _all(self.later))


@dataclass(frozen=True)
class Failure:
    """Where PyTorch itself raises."""

    region: Tree
    origin: Origin | None
    error: Exception


def _all(conditions: Sequence[Condition]) -> Tree:
    return make("and", *(condition.formula for condition in conditions))


def _not_broadcast(path: Path) -> list[Tree]:
    """A trace that fails on unequal sizes says nothing of 1, which torch does not ask about."""
    last = path.conditions[-1].formula if path.conditions else None
    if not isinstance(last, tuple) or last[0] != "ne" or 0 in last[1:]:
        return []
    tests = (make("ne", size, 1) for size in last[1:])
    return [test for test in tests if holds(test, path.sizes)]


class Explorer:
    def __init__(
        self,
        module: torch.nn.Module,
        call: ExampleCall,
        axes: Axes,
        profiles: Sequence[Profile],
        request: Request,
    ) -> None:
        self.space = Space(profiles)
        self.paths: list[Path] = []
        self.failures: list[Failure] = []
        self.assertions: list[Assertion] = []
        self._module, self._call, self._axes, self._opset = module, call, axes, request.opset
        self._decompositions = custom.by_overload(request.options.decompositions)
        assertions = self.assertions if request.options.value_checks else None
        self._retracer = Retracer(Aids(assertions, self._decompositions))
        self._count, self._most = 0, _fewer_traces.get() or MOST_TRACES
        # Paths that make the calls of a known one, and leave something else behind in Python.
        self._unlike_in_python: list[Path] = []
        # Why sizes had to be traced one by one.
        self._first_refusal: BridgeError | None = None
        # The conditions of the last trace, for a refusal to point at.
        self.latest: list[Condition] = []
        # torch takes every dynamic size to be 1 or more, and records no guard for that.
        self._not_empty = [
            make("ne", formulas.parse(dim), 0)
            for dim in dict.fromkeys(axes.all_dims())
            if isinstance(dim, str)
            and (span := spans.span(dim, self.space.ranges))
            and span[0] == 0 < span[1]
        ]

    def explore(self, example: Sizes) -> list[Path]:
        """Translated paths that hold at every size at which the model runs."""
        ranges = self.space.ranges
        # A size of 1 broadcasts, and models branch on it.
        near = {name: min(max(example[name], low, 2), high) for name, (low, high) in ranges.items()}
        elsewhere = _other_sizes(near, self.space.profiles)
        first = self._follow(self.space.find(near=near) or near)
        if first and (first.found.frozen or first.found.ties):
            self._test_narrowing(first, self.space.find(near=elsewhere) or elsewhere)
        middle = {name: (low + high + 1) // 2 for name, (low, high) in ranges.items()}
        while True:
            covered = any_of(part.region for part in [*self.paths, *self.failures])  # type: ignore[attr-defined]
            if (sizes := self.space.find(make("not", covered), near=middle)) is not None:
                self._follow(sizes, [name for name, size in sizes.items() if size == 1])
                continue
            needed = self._needed()
            self._require_range(needed)
            if self._starts_over(needed):
                self._follow(self.space.find(any_of(p.region for p in needed), near=near) or near)
                continue
            if all(path.model is not None for path in needed):
                return needed
            new = [path for path in needed if path.model is None]
            self._refuse_unseen([*new, *self._unlike_in_python])
            for path in needed:
                if path.model is None:
                    self._translate(path)

    def samples(self, path: Path) -> list[Sizes]:
        """Small sizes at which the path holds, and those that it was traced at."""
        near = {name: min(size, _SMALL) for name, size in path.sizes.items()}
        return [self.space.find(path.region, near=near) or path.sizes, path.sizes]

    def _refuse_unseen(self, paths: Sequence[Path]) -> None:
        model = self._module, self._call, self._axes, self.space.ranges
        samples = list(map(self.samples, paths))
        for path, own in zip(paths, samples, strict=True):
            sides = [other[0] for other in samples if other != own]
            try:
                refuse_unseen(*model, path.trace.sightings, own, sides)
            except ExportError as refusal:
                if self._is_other_side(path):
                    self._name_side(refusal, path)
                raise

    def branches_of(self, path: Path) -> list[Condition]:
        """A size of 1 is traced as a plain number, so other traces must tell where it branches."""
        others = (c for other in self.paths for c in other.conditions)
        broken = [
            c for c in others if not holds(c.formula, path.sizes) and 1 in path.sizes.values()
        ]
        opposites = [Condition(make("not", c.formula), c.origin) for c in broken[:1]]
        return [c for c in (*path.conditions, *path.later, *opposites) if c.origin]

    def _follow(self, sizes: Sizes, fixed: Sequence[str] = ()) -> Path | None:
        """The new path; None if the model raises here, or does what a known path does."""
        if self._count == self._most or self._is_hopeless():
            raise self._first_refusal or ExportError(
                f"The model's branches on sizes have more than {self._most} sides.",
                self._what_works(),
                places_of(self.latest),
            )
        self._count += 1
        empty = [needed for needed in self._not_empty if not holds(needed, sizes)]
        pinned = {name: sizes[name] for needed in empty for name in formulas.names_in(needed)}
        pinned |= {name: sizes[name] for name in fixed}
        ranges = self.space.ranges | {name: (size, size) for name, size in pinned.items()}
        like = self.paths[0].trace.result if self.paths else None
        traced = self._retracer.traced(
            lambda aids: trace(self._module, self._call, self._axes, ranges, sizes, like, aids)
        )
        path = Path(sizes, traced, guards.symbols_of(traced, self._axes))
        assumed = [make("eq", *pin) for pin in pinned.items()]
        assumed += [needed for needed in self._not_empty if needed not in empty]
        path.conditions = self._unproved(path, list(map(Condition, assumed)))
        if traced.error is not None:
            return self._failed(path, traced.error, pinned, is_empty=bool(empty))
        if not traced.output_types:
            raise UsageError(
                "The model returns no tensor, so there is nothing for an engine to compute."
            )
        self._examine(path)
        for other in self.paths:
            firm = [c for c in other.conditions if not self._is_slight(c.formula)]
            pair = [(p.trace, p.symbols) for p in (other, path)]
            is_special = holds(_all([*firm, *other.later]), sizes)
            if is_special and are_alike(pair, self._single_values(path)):
                other.also.append(make("and", path.region, _all(firm)))
                if traced.sightings != other.trace.sightings:
                    self._unlike_in_python.append(path)
                return None
        self.paths.append(path)
        return path

    def _is_hopeless(self) -> bool:
        """Two traces each met conditions that combine in far more ways than there are traces."""
        tests = ([condition.formula for condition in path.conditions] for path in self.paths[:2])
        return len(self.paths) == 2 and all(
            self.space.outcomes(own) > 4 * self._most for own in tests
        )

    def _examine(self, path: Path) -> None:
        """A line that needs a size's value at two sizes far apart would use up all traces."""
        found = path.found = guards.examine(path.trace, self._axes, path.symbols, self.space.ranges)
        for other in (known.found for known in self.paths):
            names = [
                name
                for name in found.counted & other.counted
                if found.culprits[name] == other.culprits[name]
                and abs(found.frozen[name] - other.frozen[name]) > MOST_TRACES
            ]
            _refuse_frozen(other, names)

    def _is_slight(self, formula: Tree) -> bool:
        """It sets aside single values, or sizes below 2, which no translation builds on."""
        are_large = make("and", *(("ge", name, 2) for name in formulas.names_in(formula)))
        is_unequal = isinstance(formula, tuple) and formula[0] == "ne"
        return is_unequal or self.space.implies(are_large, formula)

    def _single_values(self, path: Path) -> Sizes:
        sizes = path.sizes.items()
        return {n: size for n, size in sizes if self.space.implies(path.region, ("eq", n, size))}

    def _unproved(self, path: Path, assumed: list[Condition]) -> list[Condition]:
        kept: list[Condition] = []
        for condition in [*assumed, *guards.conditions(path.trace, path.symbols, path.sizes)]:
            if not holds(condition.formula, path.sizes):
                # Its floats round otherwise than the model's did. The trace is true of these sizes.
                names = formulas.names_in(condition.formula)
                pins = make("and", *(make("eq", name, path.sizes[name]) for name in names))
                condition = Condition(pins, condition.origin)
            self.latest = [*kept, condition]
            so_far = make("and", path.region, _all(kept))
            is_proved = self.space.implies(True, condition.formula)
            if not is_proved and not self.space.implies(so_far, condition.formula):
                kept.append(condition)
        self.latest = kept
        return kept

    def _failed(
        self, path: Path, error: Exception, pinned: Sizes, *, is_empty: bool
    ) -> Path | None:
        if isinstance(error, ExportError):  # Running the model would change what it holds.
            raise self._refusal(path, error)
        if not self.paths and (own := eager_error(self._module, self._call)):
            raise failures.example_error(own, self._module) from own
        is_ours = failures.is_limit_of_tracing(error)
        if not is_ours and (own := self._eager_error(path.sizes)):
            region = make("and", path.region, *_not_broadcast(path))
            self.failures.append(self._failure(region, own))
            return None
        for other in self.paths if is_empty and not is_ours else ():
            # torch cannot trace all operators on empty tensors. The graph is checked there anyway.
            rest = [
                c for c in [*other.conditions, *other.later] if c.formula not in self._not_empty
            ]
            if holds(_all(rest), path.sizes):
                other.also.append(make("and", path.region, _all(rest)))
                return None
        # torch fails on some shapes that are 1 at these sizes alone, unless they are plain numbers.
        last = [name for c in path.conditions[-1:] for name in formulas.names_in(c.formula)]
        if self.paths and not is_ours and not pinned.keys() >= set(last):
            self._first_refusal = self._first_refusal or self._refusal(path, error)
            return self._follow(path.sizes, [*pinned, *last])
        # State can fail torch's export in ways that name no line.
        self._refuse_unseen([path])
        raise self._refusal(path, error)

    def _eager_error(self, sizes: Sizes) -> Exception | None:
        dims = self._axes.dims.values()
        wanted = [[shapes.evaluate(dim, sizes) for dim in shape] for shape in dims]
        return eager_error(self._module, self._call, wanted)

    def _failure(self, region: Tree, error: Exception) -> Failure:
        return Failure(region, failures.origin_of([error], self._module), error)

    def _refusal(self, path: Path, error: Exception) -> BridgeError:
        refusal = (
            error if isinstance(error, BridgeError) else failures.export_error(error, self._module)
        )
        if refusal is not error:
            refusal.__cause__ = error
        if self._is_other_side(path):
            self._name_side(refusal, path, self._what_works(path))
        return refusal

    def _is_other_side(self, path: Path) -> bool:
        return bool(self.paths and path is not self.paths[0] and path.conditions)

    def _name_side(self, refusal: BridgeError, path: Path, advice: str = "") -> None:
        side = _all(path.conditions)
        where = formulas.spelled(self.space.pruned(side))
        refusal.advice = f"{refusal.advice} That is where {where}. {advice}".strip()
        if isinstance(refusal, ExportError):
            refusal.other_sizes = self.space.around(make("not", side), self.paths[0].sizes).ranges

    def _what_works(self, without: Path | None = None) -> str:
        """Ranges around the first trace, within which nothing was refused."""
        paths = [path for path in self.paths if path is not without]
        if not paths:
            return ""
        return self.space.advice(any_of(path.region for path in paths), paths[0].sizes)

    def _test_narrowing(self, first: Path, sizes: Sizes) -> None:
        """Whether the first trace met a special case, or the model always freezes or ties sizes."""
        found, ranges = first.found, self.space.ranges
        second, refusal = None, None
        try:
            second = self._follow(sizes)
        except ExportError as error:
            # Eager mode may skip the line, as transformers skips a mask of all ones.
            refusal = error
        counted = found.counted & second.found.counted if second else set()
        most = _MOST_UNROLLED if found.loop_error else 2
        _refuse_frozen(found, [n for n in counted if ranges[n][1] - ranges[n][0] >= most])
        tied = make("and", *(make("eq", n, formulas.parse(dim)) for n, dim in found.ties.items()))
        own = [self.space.implies(tied, c.formula) for c in first.conditions]
        before = first.conditions[: max((i for i, is_own in enumerate(own) if is_own), default=0)]
        is_unconditional = all(
            is_own or self._is_slight(c.formula) for c, is_own in zip(before, own, strict=False)
        )
        is_needed = (
            second is None
            and (refusal or self.failures)
            and not self.space.reaches(_all(self.latest), tied)
        )
        if found.ties and is_unconditional and (is_needed or holds(tied, sizes)):
            for (name, dim), profile in itertools.product(found.ties.items(), self.space.profiles):
                place = Place(found.culprits[name], f"Here {name} must equal {dim}.")
                why = f"the model needs {name} to equal {dim}"
                require_equal(profile, dim, profile.ranges[name], why, place)
            self.space = Space(self.space.profiles, found.ties)
        elif refusal:
            raise refusal

    def _starts_over(self, paths: list[Path]) -> bool:
        """With narrower ranges if the model raises at their ends, which spares torch guards."""
        if not self.failures or any(path.model is not None for path in paths):
            return False
        if self._count + len(paths) > self._most // 2:
            return False
        narrowed = Space(self.space.narrowed(any_of(p.region for p in paths)), self.space.ties)
        if all(span[1] == self.space.ranges[name][1] for name, span in narrowed.ranges.items()):
            return False
        self.space, self.paths = narrowed, []
        return True

    def _needed(self) -> list[Path]:
        """Without those that the others cover, such as one for a special example."""
        needed = list(self.paths)
        for path in sorted(self.paths, key=lambda p: (p.model is not None, -len(p.found.frozen))):
            if self.space.implies(path.region, any_of(p.region for p in needed if p is not path)):
                needed.remove(path)
        return needed

    def _require_range(self, paths: list[Path]) -> None:
        """A model that runs at one value of a size alone has frozen it."""
        if not paths:
            failure = self.failures[0]
            raise ExportError(
                "The model itself fails at every size of the profiles.",
                "Give profiles that hold the example's sizes.",
                [Place(failure.origin, summary(failure.error))],
            ) from failure.error
        served, found = any_of(path.region for path in paths), paths[0].found
        # A size of 1 may broadcast against the frozen one.
        pins = {n: any_of([("eq", n, size), ("eq", n, 1)]) for n, size in found.frozen.items()}
        wide = [n for n in pins if not self.space.implies(True, pins[n])]
        _refuse_frozen(found, [name for name in wide if self.space.implies(served, pins[name])])

    def _translate(self, path: Path) -> None:
        dims, ranges = list(self._axes.dims.values()), self.space.ranges
        try:
            path.model, path.known = translate(
                path.trace, self._opset, path.symbols, dims, ranges, self._decompositions
            )
        except Exception as error:
            if not isinstance(error, BridgeError) and (
                own := eager_error(self._module, self._call)
            ):
                raise failures.example_error(own, self._module) from own
            if not failures.is_limit_of_tracing(error) and (own := self._eager_error(path.sizes)):
                path.also = []
                region = make("and", path.region, _all(self._unproved(path, [])))
                self.failures.append(self._failure(region, own))
                self.paths.remove(path)
                return
            refusal = self._refusal(path, error)
            raise refusal from refusal.__cause__
        self._examine(path)
        also, path.also = path.also, []
        path.later, path.also = self._unproved(path, []), also
        divisors = [Condition(make("ne", tree, 0)) for tree in path.symbols.divisors]
        for limit in [*divisors, *limits(path.model, ranges, path.known)]:
            beyond = make("and", path.region, make("not", limit.formula))
            # Padding in the example may keep positions low, until it is repeated.
            ends = ({name: max(span[end], 1) for name, span in ranges.items()} for end in (0, 1))
            points = filter(None, (self.space.find(beyond, near=near) for near in ends))
            if own := next(filter(None, map(self._eager_error, points)), None):
                self.failures.append(self._failure(beyond, own))
                path.later.append(limit)


def places_of(conditions: Sequence[Condition]) -> list[Place]:
    return [
        Place(condition.origin, f"This side is for {formulas.spelled(condition.formula)}.")
        for condition in conditions
    ]


def _refuse_frozen(found: SizeFindings, names: list[str]) -> None:
    if frozen := {name: size for name, size in found.frozen.items() if name in names}:
        places = [Place(found.culprits[n], f"Here {n} becomes {at}.") for n, at in frozen.items()]
        if isinstance(error := found.loop_error, UnsupportedError):
            places.append(
                Place(
                    places[0].origin, f"It cannot be a loop in the graph. {error.why}", error.advice
                )
            )
        elif error is not None:
            places.append(
                Place(places[0].origin, f"It cannot be a loop in the graph. {summary(error)}")
            )
        raise ExportError(
            f"The model freezes {shapes.describe(frozen)}, which dynamic_shapes declares dynamic.",
            "Keep the size symbolic (no fixed reshape), or pin it in the profiles.",
            places,
        )


def _other_sizes(tried: Sizes, profiles: Sequence[Profile]) -> Sizes:
    """Sizes that differ from those tried and from each other; the user's own numbers if they do."""
    sizes: Sizes = {}
    ranges = shapes.overall_ranges(profiles)
    for name, (low, high) in ranges.items():
        own = [profile.ranges[name][which] for which in (1, 2, 0) for profile in profiles]
        candidates = itertools.chain(own, range(high, max(low, high - len(ranges) - 2), -1))
        is_new = (n for n in candidates if n > 1 and n != tried[name] and n not in sizes.values())
        sizes[name] = next(is_new, tried[name])
    return sizes
