"""Shapes as people type them for trtexec and Polygraphy, and sizes by name."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from bridge import shapes
from bridge.errors import ProfileError, UsageError
from bridge.shapes import Dim, Range

_BOUNDS = ("min", "opt", "max")
_FLAGS = {
    "size": ("--size",),
    "shapes": ("--shapes", "--input-shapes"),
    **{bound: (f"--{bound}Shapes", f"--trt-{bound}-shapes") for bound in _BOUNDS},
}
_SHAPE = r"\[\s*(?:\d+\s*(?:[,x]\s*\d+\s*)*,?\s*)?\]|\d+(?:[xX]\d+)*|scalar"
# A name may hold colons, so the shape is what follows the last one.
_SHAPE_ENTRY = re.compile(rf"""('[^']+'|"[^"]+"|[^,\s]+?):\s*({_SHAPE})(?:[,\s]+|$)""", re.ASCII)
_SIZE_ENTRY = re.compile(r"([^=,]+?)\s*=\s*(\d+(?::\d+:\d+)?)(?:[,\s]+|$)", re.ASCII)

Shape = tuple[int, ...]
# Where it was given, what the model declares there, and the size.
_Axis = tuple[str, Dim, int]
_Value = TypeVar("_Value")


@dataclass
class TypedProfile:
    """One profile as it was typed."""

    sizes: dict[str, Range] = field(default_factory=dict)
    # Input name -> "min", "opt", "max" or "shapes" -> its shape.
    inputs: dict[str, dict[str, Shape]] = field(default_factory=dict)


class _InOrder(argparse.Action):
    """Which profile a flag belongs to follows from the flags before it."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        namespace.shape_flags = [*namespace.shape_flags, (self.const, flag, value)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "shapes", "SHAPES is x:1x3x224x224,y:1 or x:[1,3,224,224] y:[1], in any of these flags."
    )
    shared: dict[str, Any] = {"action": _InOrder, "dest": "shape_flags", "default": []}
    helps = {
        "size": ("NAME=MIN:OPT:MAX", "the range of a dynamic size, or NAME=N for one value"),
        "shapes": ("SHAPES", "one shape for each input"),
        "min": ("SHAPES", "the smallest shapes"),
        "opt": ("SHAPES", "the shapes to tune for"),
        "max": ("SHAPES", "the largest shapes"),
    }
    for kind, (metavar, text) in helps.items():
        group.add_argument(*_FLAGS[kind], const=kind, metavar=metavar, help=text, **shared)
    text = "start another profile, as repeating a size or an input also does"
    group.add_argument("--profile", const="profile", metavar="N", type=int, help=text, **shared)


def gathered(words: Sequence[str]) -> list[str]:
    """Join the several words that one shape flag takes, and leave a model's name after them."""
    flags = {flag for spellings in _FLAGS.values() for flag in spellings}
    result: list[str] = []
    for word in words:
        last = result[-1] if result else ""
        if word.startswith("-"):
            result.append(word)
        elif last in flags:
            result[-1] = f"{last}={word}"
        elif last.partition("=")[0] in flags and (
            last.count("[") > last.count("]") or _SHAPE_ENTRY.match(word) or _SIZE_ENTRY.match(word)
        ):
            result[-1] = f"{last} {word}"
        else:
            result.append(word)
    return result


def read(args: argparse.Namespace) -> list[TypedProfile]:
    profiles: list[TypedProfile] = []
    sections = 0
    for kind, flag, text in args.shape_flags:
        if kind == "profile":
            sections = len(profiles)
        elif kind == "size":
            for name, value in _entries(_SIZE_ENTRY, flag, text, "batch=1:8:32 or batch=8"):
                profile = _first_without(profiles, sections, kind, name)
                profile.sizes[name] = _ordered(name, _numbers(value) * 3)
        else:
            for name, value in _entries(
                _SHAPE_ENTRY, flag, text, "x:1x3x224x224 or x:[1,3,224,224]"
            ):
                profile = _first_without(profiles, sections, kind, name)
                profile.inputs.setdefault(name, {})[kind] = _numbers(value)
    return profiles


def read_one(args: argparse.Namespace) -> TypedProfile | None:
    profiles = read(args)
    if len(profiles) > 1:
        raise UsageError("This command takes one profile, but a size or an input is given twice.")
    return profiles[0] if profiles else None


def input_shapes(profile: TypedProfile, names: Sequence[str]) -> dict[str, dict[str, Shape]]:
    """Input name -> "min", "opt" or "max" -> the shape given. In a flag, `*` is a wildcard."""
    found: dict[str, dict[str, Shape]] = {}
    # An input's own entry comes last, and so wins over a pattern.
    for typed in sorted(profile.inputs, key=lambda name: name in names):
        pattern = re.escape(typed).replace(r"\*", ".*")
        if not (matches := [name for name in names if re.fullmatch(pattern, name)]):
            raise UsageError(f"There is no input {typed}; the inputs are {', '.join(names)}.")
        given = dict(profile.inputs[typed])
        if "shapes" in given:
            given.setdefault("opt", given.pop("shapes"))
        for name in matches:
            found[name] = {**found.get(name, {}), **given}
    return found


def by_size(profile: TypedProfile, dims: Mapping[str, Sequence[Dim]]) -> dict[str, Range]:
    """The profile in the model's own size names, given the shape that each input declares."""
    from graph_fixes.files import size_name

    known = shapes.names_in(dim for shape in dims.values() for dim in shape)
    sizes = {size_name(name): span for name, span in profile.sizes.items()}
    if unknown := [name for name in sizes if name not in known]:
        there = f"the dynamic sizes are {', '.join(known)}" if known else "no size is dynamic"
        raise ProfileError(f"--size names {', '.join(unknown)}, but {there}.")
    given = input_shapes(profile, list(dims))
    values: dict[str, dict[str, int]] = {}
    for index, bound in enumerate(_BOUNDS):
        axes: list[_Axis] = [("--size", name, span[index]) for name, span in sizes.items()]
        for name, shape in ((name, own[bound]) for name, own in given.items() if bound in own):
            if len(shape) != len(dims[name]):
                raise ProfileError(f"{name} has {len(dims[name])} axes, not {len(shape)}.")
            axes += [(f"axis {i} of {name}", dims[name][i], size) for i, size in enumerate(shape)]
        for name, size in _solved(axes).items():
            values.setdefault(name, {})[bound] = size
    return {name: _ordered(name, completed(found)) for name, found in values.items()}


def completed(given: Mapping[str, _Value]) -> tuple[_Value, _Value, _Value]:
    """Min, opt and max. As for trtexec, what is left out equals opt, and that the max."""
    opt = next(given[bound] for bound in ("opt", "max", "min") if bound in given)
    return given.get("min", opt), opt, given.get("max", opt)


def _solved(axes: Sequence[_Axis]) -> shapes.Sizes:
    sizes = shapes.solve([(dim, size) for _, dim, size in axes])
    for place, dim, size in axes:
        if not set(shapes.names_in([dim])) <= set(sizes):
            raise ProfileError(f"The shapes do not tell apart the sizes in {dim}; use --size.")
        if (implied := shapes.evaluate(dim, sizes)) != size:
            rule = "the model fixes it at" if isinstance(dim, int) else f"elsewhere {dim} is"
            raise ProfileError(f"The flags give {size} for {place}, but {rule} {implied}.")
    return sizes


def _entries(pattern: re.Pattern[str], flag: str, text: str, form: str) -> list[tuple[str, str]]:
    entries: list[tuple[str, str]] = []
    rest = text.strip()
    while rest or not entries:
        if (entry := pattern.match(rest)) is None:
            raise UsageError(f"{flag} cannot read {rest!r}; write it like {form}.")
        entries.append((entry[1].strip("'\""), entry[2]))
        rest = rest[entry.end() :]
    return entries


def _first_without(profiles: list[TypedProfile], start: int, kind: str, name: str) -> TypedProfile:
    for profile in profiles[start:]:
        if (
            name not in profile.sizes
            if kind == "size"
            else kind not in profile.inputs.get(name, {})
        ):
            return profile
    profiles.append(TypedProfile())
    return profiles[-1]


def _numbers(text: str) -> Shape:
    return tuple(map(int, re.findall(r"\d+", text)))


def _ordered(what: str, numbers: Sequence[int]) -> Range:
    low, opt, high = span = numbers[0], numbers[1], numbers[2]
    if not low <= opt <= high:
        raise ProfileError(
            f"The flags give {low}:{opt}:{high} for {what}; it must be min <= opt <= max."
        )
    if high > shapes.LARGEST_SIZE:
        raise ProfileError(f"The flags give {high} for {what}; the most is {shapes.LARGEST_SIZE}.")
    return span
