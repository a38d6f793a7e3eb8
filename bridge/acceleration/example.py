"""The call that a form is exported with, in which the numbers that vary have become tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from bridge import nesting
from bridge.acceleration import numbers
from bridge.acceleration.axes import Size
from bridge.acceleration.numbers import Number
from bridge.acceleration.site import Site
from bridge.acceleration.trial import Meter, Trial, tensors_in
from bridge.acceleration.watch import MOST_FORMS, Call, Form, named
from bridge.errors import ExportError
from bridge.export.call import ExampleCall

_COPYING = ("_to_copy", "clone", "repeat")


def arguments(site: Site, call: Call) -> dict[str, Any]:
    return named(ExampleCall(site.model, call.args, call.kwargs), call.args, call.kwargs)


def device_of(site: Site, call: Call) -> torch.device:
    tensors = ExampleCall(site.model, call.args, call.kwargs).tensors.values()
    return max(tensors, key=lambda tensor: (tensor.dim() > 0, tensor.is_cuda)).device


def varying_numbers(form: Form) -> dict[str, str]:
    """Argument name -> the type of the tensor that carries it. The other numbers are built in."""
    calls = [arguments(form.site, call) for call in form.examples]
    found = {}
    for name in numbers.summary(calls[0]):
        values = [call[name] for call in calls]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if tensors or len(set(values)) > 1:
            widest = max(tensors, key=torch.Tensor.element_size, default=values[0])
            found[name] = numbers.carrier(str(numbers.spelling(widest)))
    return found


def widened(site: Site, call: Call, carriers: Mapping[str, str]) -> dict[str, str]:
    """An integer that is only ever cast to float32 is carried as that, and may so be a fraction."""
    found = dict(carriers)
    for name in (name for name, dtype in carriers.items() if numbers.kind(dtype) == "int"):
        whole, real = (
            Trial(site, with_numbers(site, call, {**found, name: dtype}))
            for dtype in (found[name], "float32")
        )
        tensors = whole.tensors({})
        uses = _Uses(dict(zip(whole.call.tensors, tensors, strict=True))[name])
        wanted = whole.outputs(tensors, uses)
        if uses.is_only_cast and _are_alike(real.outputs(real.tensors({}), Meter()), wanted):
            found[name] = "float32"
    return found


class _Uses(Meter):
    """Follows a tensor through its views and copies."""

    def __init__(self, source: torch.Tensor) -> None:
        super().__init__()
        self.is_only_cast = True
        self._copies = [source]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if any(tensor is own for tensor in tensors_in([args, kwargs]) for own in self._copies):
            is_copy = func.is_view or func.overloadpacket.__name__ in _COPYING
            dtype = getattr(result, "dtype", None)
            if is_copy and dtype == self._copies[0].dtype:
                self._copies.append(result)
            elif not is_copy or dtype != torch.float32:
                self.is_only_cast = False
        return result


def by_value(form: Form) -> list[Form]:
    """A form for each value of the numbers, for a model that needs them in Python. Or none."""
    if not 1 < len(form.values) <= MOST_FORMS:
        return []
    return [
        replace(form, key=f"{form.key} {values}", kept={values: form.kept[values]}, values={values})
        for values in sorted(form.values)
    ]


def with_numbers(
    site: Site, call: Call, spellings: Mapping[str, str], *, whole: bool = False
) -> Call:
    given, device = arguments(site, call), device_of(site, call)
    for name, spelling in spellings.items():
        given[name] = numbers.spelled(int(given[name]) if whole else given[name], spelling, device)
    values = list(given.values())
    return Call(tuple(values[: len(call.args)]), {name: given[name] for name in call.kwargs})


def tried_numbers(site: Site, example: Call, carriers: Mapping[str, str]) -> tuple[Number, ...]:
    """Each with the types in which the model gives the very same result."""

    def outputs(name: str, spelling: str, whole: bool) -> list[torch.Tensor] | None:
        trial = Trial(site, with_numbers(site, example, {name: spelling}, whole=whole))
        return trial.outputs(trial.tensors({}), Meter())

    found = []
    for name, dtype in carriers.items():
        kinds = {numbers.kind(twin) for twin in numbers.twins(dtype)}
        wanted = {kind: outputs(name, dtype, kind == "int") for kind in kinds}
        alike = [
            twin
            for twin in numbers.twins(dtype)
            if twin == dtype
            or _are_alike(
                outputs(name, twin, numbers.kind(twin) == "int"), wanted[numbers.kind(twin)]
            )
        ]
        found.append(Number(name, dtype, tuple(alike)))
    return tuple(found)


def unused_generators(form: Form, example: Call) -> tuple[str, ...]:
    """Keywords that take a random generator, which the method is shown not to draw from."""
    site, trial = form.site, Trial(form.site, example)
    optional = [n for n, value in trial.call.defaults.items() if value is None and "generator" in n]
    found = []
    for name in sorted(
        {*form.generators, *optional} - set(trial.call.positional[: len(example.args)])
    ):
        generator = torch.Generator(device_of(site, example))
        state = generator.get_state()
        with_it = trial.outputs(trial.tensors({}), Meter(), **{name: generator})
        is_alike = _are_alike(with_it, trial.outputs(trial.tensors({}), Meter()))
        if is_alike and torch.equal(state, generator.get_state()):
            found.append(name)
        elif name in form.generators:
            raise ExportError(f"It draws random numbers from its argument {name}.")
    return tuple(found)


def dynamic_shapes(call: ExampleCall, sizes: Sequence[Size]) -> dict[str, Any]:
    def nested(tree: nesting.Tree) -> Any:
        if tree.kind == "tensor":
            return {axis: s.name for s in sizes for name, axis in s.axes if name == tree.value}
        parts = list(map(nested, tree.children))
        return parts if tree.kind in ("tuple", "list") else dict(zip(tree.keys, parts, strict=True))

    return {name: nested(tree) for name, tree in call.arguments.items() if tree.names()}


def _are_alike(first: list[torch.Tensor] | None, second: list[torch.Tensor] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )
