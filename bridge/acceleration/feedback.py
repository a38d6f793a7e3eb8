"""Loops that feed a model its own results, as a denoiser's does, and so magnify any rounding.

Their end shows nothing of an engine. So each of its calls is compared on PyTorch's inputs, and the
application must give its first result when the engines' places answer with PyTorch's values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge.acceleration import patches, results
from bridge.acceleration.identity import digest
from bridge.acceleration.swap import Swap
from bridge.acceleration.variant import Variant, first_answer
from bridge.runtime import arrays

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def explains_difference(swaps: Sequence[Swap], problem: Callable[[], str]) -> bool:
    """`problem` runs the application, and says how its result differs. No swap is installed."""
    tapes = [_Tape(swap) for swap in swaps if not swap.site.generates]
    with patches.installed([*tapes, *(swap for swap in swaps if swap.site.generates)]):
        for way in (_Tape.record, _Tape.replay):
            for tape in tapes:
                tape.way = way
            if problem() or any(tape.has_differed for tape in tapes):
                return False
        for tape in tapes:
            tape.way = _Tape.run_freely
        problem()
    return any(tape.has_strayed and len(tape.answers) > 1 for tape in tapes)


class _Tape(patches.Patch):
    def __init__(self, swap: Swap) -> None:
        super().__init__(swap.module, swap.name)
        self.way: Callable[[_Tape, Variant, list[Any], Args, Kwargs], Any] = _Tape.record
        # PyTorch's, by a digest of the inputs.
        self.answers: dict[str, list[Any]] = {}
        self.has_differed = self.has_strayed = False
        self._swap = swap

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        with torch.no_grad():
            answer = first_answer(self._swap.variants, args, kwargs)
        if not answer:
            return self._in_pytorch(args, kwargs, has_engines_form=False)
        variant, outputs = answer.popitem()
        return self.way(self, variant, outputs, args, kwargs)

    def record(self, variant: Variant, outputs: list[Any], args: Args, kwargs: Kwargs) -> Any:
        key = _key(variant, args, kwargs)
        result = self._in_pytorch(args, kwargs, has_engines_form=True)
        self.answers[key] = expected = _copies(variant.leaves(result))
        if results.difference(results.frozen(outputs), results.frozen(expected), variant.tolerance):
            self.has_differed = True
        return result

    def replay(self, variant: Variant, outputs: list[Any], args: Args, kwargs: Kwargs) -> Any:
        known = self.answers.get(_key(variant, args, kwargs), outputs)
        return variant.nested(_copies(known), args, kwargs)

    def run_freely(self, variant: Variant, outputs: list[Any], args: Args, kwargs: Kwargs) -> Any:
        self.has_strayed |= _key(variant, args, kwargs) not in self.answers
        return variant.nested(outputs, args, kwargs)

    def _in_pytorch(self, args: Args, kwargs: Kwargs, *, has_engines_form: bool) -> Any:
        with self._swap.guard.excusing(has_engines_form=has_engines_form):
            return self.original(*args, **kwargs)


def _key(variant: Variant, args: Args, kwargs: Kwargs) -> str:
    inputs = map(arrays.to_numpy, variant.inputs(args, kwargs))
    return digest(*(part for array in inputs for part in (array.shape, array.tobytes())))


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
