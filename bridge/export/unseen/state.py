"""What a call leaves behind for the next one, which an engine would not."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridge.errors import ExportError, Place
from bridge.export import holders
from bridge.export.snapshot import Slot
from bridge.export.unseen import lines, stress
from bridge.export.unseen.rehearsal import Rehearsal, Result, Session, Tensors
from bridge.export.unseen.tensor_state import tensor_state, written_in_place
from bridge.export.unseen.unknown import Forks, NoValueError, Unknown, dependence, shadowing
from bridge.shapes import Sizes
from graph_fixes import Origin

# Hooks, and the lists in which a recurrent layer keeps its weights at hand.
_TORCHS_OWN = frozenset({*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"})
# Each is looked at after every line of the model.
_MOST_LOCATED = 16
_DEEPEST_SEQUENCE = 3


class TensorStateError(ExportError):
    """The model keeps tensors between calls. It may convert once they are inputs and outputs."""

    def __init__(self, refused: ExportError, names: Collection[str], sizes: Sizes) -> None:
        super().__init__(refused.cause, refused.advice, refused.places)
        self.refused, self.names, self.sizes = refused, names, sizes


def is_torchs(slot: Slot) -> bool:
    return slot.name.rpartition(".")[2].partition("[")[0] in _TORCHS_OWN


def refusal(
    written: Mapping[str, Origin | None], read: Origin | None = None, buffers: Collection[str] = ()
) -> ExportError:
    by_line: dict[Origin | None, list[str]] = {}
    for name, origin in written.items():
        kind = "the buffer " if name in buffers else ""
        by_line.setdefault(origin, []).append(kind + name.removeprefix("self."))
    places = [Place(origin, f"This changes {names[0]}.") for origin, names in by_line.items()]
    if read is not None and read not in by_line:
        places.append(Place(read, "A later call depends on it here."))
    first = ", ".join(names[0] for names in by_line.values()) or "what it holds"
    return ExportError(
        f"forward changes {first}, which is state that an engine cannot keep between calls.",
        "An engine keeps tensors that lie in the model's attributes, alone or in tuples, lists and "
        "dicts of a fixed length. Make the state such a tensor, or pass it in as an argument and "
        "return the new state.",
        places,
    )


def refuse_state(rehearsal: Rehearsal, others: Sequence[Sizes], buffers: Collection[str]) -> None:
    """A cache is harmless if no result shows whether it was filled, and a log if nothing reads it.

    `others` are sizes for calls to come before and after. No engine writes into `buffers`.
    """
    with rehearsal.session() as session:
        first = session.call(rehearsal.inputs)
        changes = [slot for slot in session.start.changes() if not is_torchs(slot)]
        if not changes and not session.recording.writes:
            return
        try:
            second = session.call(rehearsal.inputs)
            earlier = _facts(session)
            third = session.call(rehearsal.inputs)
        except Exception as error:
            failure: Exception | None = error
        else:
            failure, later = None, _facts(session)

    def located(names: Collection[str] = ()) -> dict[str, Origin | None]:
        return _located(rehearsal, changes, names)

    if failure is not None:
        raise refusal(located()) from failure
    if names := [*(state.name for state in tensor_state(rehearsal)), *buffers]:
        raise TensorStateError(refusal(located(names), buffers=buffers), names, rehearsal.sizes)
    moving = {
        name: (old, later[name]) for name, old in earlier.items() if later.get(name, old) != old
    }
    if second.formula.digest != third.formula.digest or not stress.are_close(first, second):
        raise refusal(located(moving))
    if moving and (forks := _dependence_on(rehearsal, moving, third)):
        raise refusal(located(moving), forks.use or forks.first)
    if _remembers_calls(rehearsal.off_gpu(), others):
        raise refusal(located())


def _facts(session: Session) -> dict[str, Any]:
    """By name, what Python can read without looking into a tensor."""
    first = {id(holder.owner) for holder in session.start.holders}
    slots = (pair for pair in session.snapshot().slots() if not is_torchs(pair[0]))
    return {slot.name: _fact(value, first) for slot, value in slots}


def _fact(value: Any, first: Collection[int], depth: int = 0) -> Any:
    kind = type(value)
    if issubclass(kind, dict):
        return len(value)
    if issubclass(kind, (tuple, *holders.SEQUENCES)) and depth < _DEEPEST_SEQUENCE:
        return [_fact(item, first, depth + 1) for item in value]
    if issubclass(kind, torch.Tensor):
        # In a queue of fixed length, new tensors move up to the end that is read.
        return id(value) in first
    if issubclass(kind, np.ndarray):
        return hash(value.tobytes())
    return repr(value) if issubclass(kind, holders.PLAIN) else None


def _dependence_on(
    rehearsal: Rehearsal, moving: Mapping[str, tuple[Any, Any]], usual: Result
) -> Forks | None:
    """A counter or a list may change the result only after any number of calls."""

    def run(forks: Forks) -> object:
        with rehearsal.session() as session:
            for _ in range(2):
                session.call(rehearsal.inputs)
            now = session.snapshot()
            now.substitute(
                lambda slot, value: (
                    _unknown(value, *moving[slot.name], forks) if slot.name in moving else None
                )
            )
            try:
                # Twice, since a branch may only set something for the next call.
                with shadowing(now, {"len": _length}):
                    digests = {session.call(rehearsal.inputs).formula.digest for _ in range(2)}
            finally:
                now.restore()
        if digests != {usual.formula.digest}:
            raise NoValueError
        return usual.formula.digest

    return dependence(run)


def _unknown(value: Any, earlier: Any, later: Any, forks: Forks) -> Any:
    """Of a tuple, just the items that move."""
    if earlier == later:
        return value
    facts = earlier, later
    if type(value) is tuple and all(type(f) is list and len(f) == len(value) for f in facts):
        return tuple(_unknown(*parts, forks) for parts in zip(value, *facts, strict=True))
    return Unknown(forks)


def _length(value: Any) -> Any:
    return value if isinstance(value, Unknown) else len(value)


def _remembers_calls(rehearsal: Rehearsal, others: Sequence[Sizes]) -> bool:
    """Whether a result is another after a call of other sizes and values."""

    def after(earlier: Tensors) -> stress.Run:
        def run(inputs: Tensors) -> Result | None:
            with rehearsal.session() as session, contextlib.suppress(Exception):
                session.call(earlier)
                return session.call(inputs)
            return None

        return run

    own = rehearsal.inputs
    calls = [stress.other_values(own), *map(rehearsal.inputs_at, others)]
    calls = [[new.to(old.device) for new, old in zip(call, own, strict=True)] for call in calls]
    pairs = [(own, call) for call in calls] + [(call, own) for call in calls[1:]]
    return any(stress.differ(rehearsal.once, after(earlier), last) for earlier, last in pairs)


def _located(
    rehearsal: Rehearsal, changes: Sequence[Slot], names: Collection[str]
) -> dict[str, Origin | None]:
    """The line that writes each of `names`; or each of `changes`, if none is among them."""

    def is_named(name: str) -> bool:
        pairs = (sorted((name, other), key=len) for other in names)
        return any(
            long == short or long.startswith((f"{short}.", f"{short}[")) for short, long in pairs
        )

    in_place = written_in_place(rehearsal)
    found: dict[str, Origin | None] = {n: at for n, at in in_place.items() if is_named(n)}
    slots = [slot for slot in changes if is_named(slot.name)]
    if not slots and not found:
        slots, found = list(changes), dict(in_place)
    slots = [slot for slot in slots if slot.name not in found][:_MOST_LOCATED]
    with rehearsal.session() as session, lines.finding_writes(slots) as writes:
        session.call(rehearsal.inputs)
    return {**found, **{slot.name: writes.get(slot.name) for slot in slots}}
