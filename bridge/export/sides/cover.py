"""From the explored paths to one graph, with what the caller and the report must know of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bridge import shapes
from bridge.errors import ExportError, summary
from bridge.export.dynamic import Axes
from bridge.export.exported import Side
from bridge.export.failures import UNTRANSLATABLE
from bridge.export.operators.rules import UnsupportedError
from bridge.export.shape_check import check_shapes
from bridge.export.sides.align import Graph
from bridge.export.sides.choices import Choices
from bridge.export.sides.explore import Explorer, Failure, Path, places_of
from bridge.export.sides.merge import merge
from bridge.export.sides.space import Space, any_of, holds
from bridge.shapes import Profile, Sizes
from bridge.signature import Rejection
from graph_fixes import Model, formulas, query, spans
from graph_fixes.formulas import Tree, make


@dataclass(frozen=True)
class Cover:
    model: Model
    paths: list[Path]
    sides: list[Side]
    # Without the ends at which the model raises.
    profiles: list[Profile]
    ties: dict[str, str]
    rejections: tuple[Rejection, ...]
    deciding_sizes: tuple[str, ...]
    notes: list[str]


def cover(explorer: Explorer, axes: Axes, example: Sizes) -> Cover:
    try:
        declared = explorer.space.profiles
        return _cover(explorer, explorer.explore(example), axes, declared)
    except spans.TooManySizesError:
        raise ExportError(
            "The model's conditions on sizes cannot be proved: that would take more than "
            f"{spans.MOST_EVALUATED} combinations of sizes.",
            "Narrow the profiles, or pin some of these sizes.",
            places_of(explorer.latest),
        ) from None


def _cover(explorer: Explorer, paths: list[Path], axes: Axes, declared: list[Profile]) -> Cover:
    space = explorer.space
    served = any_of(path.region for path in paths)
    profiles = space.narrowed(served) if explorer.failures else space.profiles
    accepted = make("and", served, any_of(map(_inside, space.profiles)))
    rejections = _rejections(explorer.failures, accepted, Space(declared, space.ties))
    notes = [f"{rejection.why} A call there is a CallError." for rejection in rejections]
    if profiles != declared:
        notes.append(f"So the engine is built for {'; '.join(map(str, profiles))}.")
    regions = [
        space.pruned(make("and", path.region, make("not", any_of(p.region for p in paths[:index]))))
        for index, path in enumerate(paths)
    ]
    ties = [make("eq", name, formulas.parse(dim)) for name, dim in space.ties.items()]
    for path, region in zip(paths, regions, strict=True):
        check_shapes(path.graph, profiles, make("and", region, *ties), path.known)
    sides = (
        [_side(explorer, *pair) for pair in zip(paths, regions, strict=True)]
        if len(paths) > 1
        else []
    )
    # TensorRT wants valid shapes at each profile's min and max, where no side may be taken.
    is_idle = not all(
        holds(served, point) for profile in profiles for point in profile.points()[1:3]
    )
    model = paths[0].graph
    if sides or is_idle:
        _require_like_results(explorer, paths, regions)
        regions += [space.pruned(make("not", served))] if is_idle else []
        choices = Choices(Space(profiles, space.ties), regions)
        model = _merged(paths, choices, axes, profiles)
        sides = sides if choices.are_made else []
    if sides:
        notes.append(f"The engine holds {len(sides)} sides of the model's branches on sizes.")
        notes += [f"Side {number} is for {side}." for number, side in enumerate(sides, 1)]
    deciding = tuple(formulas.names_in(("or", *regions))) if sides or rejections else ()
    return Cover(model, paths, sides, profiles, space.ties, rejections, deciding, notes)


def _merged(paths: list[Path], choices: Choices, axes: Axes, profiles: list[Profile]) -> Model:
    ranges = shapes.overall_ranges(profiles)
    graphs = [Graph(path.graph, ranges, path.known) for path in paths]
    try:
        return merge(graphs, choices, list(axes.dims.values()), ranges)
    except UnsupportedError as error:
        places = places_of([condition for path in paths for condition in path.conditions])
        raise ExportError(
            f"{UNTRANSLATABLE} {error.why}", f"Instead: {error.advice}", places
        ) from None


def _inside(profile: Profile) -> Tree:
    ends = profile.box.items()
    return make("and", *(("and", ("ge", n, low), ("le", n, high)) for n, (low, high) in ends))


def _side(explorer: Explorer, path: Path, region: Tree) -> Side:
    origins = dict.fromkeys(c.origin for c in explorer.branches_of(path) if c.origin)
    return Side(str(formulas.spelled(region)), tuple(origins))


def _rejections(failures: Sequence[Failure], served: Tree, space: Space) -> tuple[Rejection, ...]:
    inside = any_of(map(_inside, space.profiles))
    by_line: dict[str, list[Failure]] = {}
    for failure in failures:
        by_line.setdefault(str(failure.origin or "an unknown line"), []).append(failure)
    rejections = []
    for line, own in by_line.items():
        region = make("and", any_of(failure.region for failure in own), make("not", served))
        if space.reaches(region):
            region = space.pruned(region)
            why = f"Where {formulas.spelled(region)}, PyTorch raises at {line}: "
            why += f"{summary(own[0].error, 160).rstrip('.')}."
            rejections.append(Rejection(str(formulas.spelled(make("and", region, inside))), why))
    return tuple(rejections)


def _require_like_results(explorer: Explorer, paths: list[Path], regions: list[Tree]) -> None:
    def form(path: Path) -> tuple[object, ...]:
        ranks = [query.rank(tensor) for tensor in path.graph.graph.outputs]
        return path.trace.result, path.trace.output_types, ranks

    def described(path: Path) -> str:
        pairs = zip(path.trace.output_types.items(), path.graph.graph.outputs, strict=False)
        return ", ".join(f"{name} {dtype}{tensor.shape}" for (name, dtype), tensor in pairs)

    for path, region in zip(paths, regions, strict=True):
        if form(path) != form(paths[0]):
            alike = any_of(other.region for other in paths if form(other) == form(paths[0]))
            raise ExportError(
                "The sides of a branch on sizes return different things: "
                f"{described(paths[0])} where {formulas.spelled(regions[0])}, "
                f"and {described(path)} where {formulas.spelled(region)}. "
                "An engine has one nesting of results, each with one type and number of axes.",
                explorer.space.advice(alike, paths[0].sizes),
                places_of(explorer.branches_of(path)),
            )
