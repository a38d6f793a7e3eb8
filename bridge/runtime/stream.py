"""What an engine supplies to its graph beyond a call's tensors: state, and a seed for noise."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bridge import shapes
from bridge.errors import CallError
from bridge.runtime import arrays
from bridge.shapes import Profile
from bridge.signature import Input, Signature

Run = Callable[[Sequence[Any]], list[Any]]

_SEED_SHAPE, _SEED_LIMIT = 3, 2**31


def new_seed(generator: np.random.Generator) -> np.ndarray:
    return generator.integers(_SEED_LIMIT, size=_SEED_SHAPE)


class Stream:
    """One caller's calls in a row. The state is the last call's outputs, wherever those lie."""

    def __init__(
        self, signature: Signature, profiles: Sequence[Profile], initial: Mapping[str, np.ndarray]
    ) -> None:
        self._signature, self._profiles, self.initial = signature, profiles, initial
        self._own = replace(signature, inputs=signature.own_inputs, ties={})
        self._supplied = signature.inputs[len(self._own.inputs) :]
        self._main = next((i for i, s in enumerate(self._own.inputs) if not s.stays_on_cpu), None)
        self._lock = threading.Lock()
        self._state: dict[str, Any] | None = None
        self.generator = np.random.default_rng()

    def reset(self) -> None:
        with self._lock:
            self._state = None

    def call(self, run: Run, inputs: Sequence[Any]) -> list[Any]:
        """A call that fails leaves the state as it was."""
        signature = self._signature
        if not signature.states:
            return run([*inputs, _like(new_seed(self.generator), self._main_of(inputs))])
        with self._lock:
            values = dict(self._state or self._first_state(inputs))
            values |= {signature.seed: new_seed(self.generator)} if signature.seed else {}
            main = self._main_of(inputs)
            values = {spec.name: _like(values[spec.name], main) for spec in self._supplied}
            try:
                outputs = run([*inputs, *values.values()])
            except CallError as error:
                if self._state and any(state.input in error.cause for state in signature.states):
                    error.advice = (
                        "That is state from earlier calls. engine.reset_state() drops it."
                    )
                raise
            count = len(signature.own_outputs)
            if signature.call_number and self._state is None:
                values[signature.call_number] = np.zeros(2, np.float32)
            names = (state.input for state in signature.states)
            self._state = values | dict(zip(names, outputs[count:], strict=True))
            return outputs[:count]

    def _main_of(self, inputs: Sequence[Any]) -> Any:
        return inputs[self._main] if self._main is not None and self._main < len(inputs) else None

    def _first_state(self, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
        """Zeros stand for what the first call makes itself, and does not read."""
        if len(inputs) != len(self._own.inputs):
            raise CallError(f"The engine takes {len(self._own.inputs)} tensors, not {len(inputs)}.")
        sizes = {name: span[0] for name, span in self._profiles[0].ranges.items()}
        sizes |= self._own.sizes([np.shape(value) for value in inputs])

        def zeros(spec: Input) -> np.ndarray:
            shape = [shapes.evaluate(dim, sizes) for dim in spec.shape]
            return np.zeros(shape, arrays.numpy_dtype(spec.dtype))

        return {
            s.name: self.initial[s.name] if s.name in self.initial else zeros(s)
            for s in self._supplied
        }


def _like(value: Any, main: Any) -> Any:
    """In the caller's kind of array, and on its device."""
    if not arrays.is_torch(main):
        return arrays.to_numpy(value)
    return value.to(main.device) if arrays.is_torch(value) else arrays.to_torch(value, main.device)
