"""Turns an exception from inside torch into an ExportError at the user's line."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import FrameType

import torch

from bridge.errors import BridgeError, ExportError, Place, summary
from bridge.export.operators.rules import UnsupportedError
from graph_fixes import Origin
from graph_fixes.origin import is_user_file

UNTRANSLATABLE = "The model uses operators that cannot be exported."

# By name, since torch keeps some of these in private modules.
_NEEDS_VALUE = {"GuardOnDataDependentSymNode", "DataDependentOutputException"}
_UNKNOWN_SHAPE = {"DynamicOutputShapeException"}


def export_error(error: Exception, model: torch.nn.Module) -> ExportError:
    chain = list(_causes(error))
    origin = origin_of(chain, model)
    if isinstance(chain[-1], UnsupportedError):
        place = Place(origin, chain[-1].why, chain[-1].advice)
        return ExportError(UNTRANSLATABLE, places=[place])
    if needs_value(error):
        why = "Python needs a tensor's value here, but a traced model has shapes alone."
        advice = "compute both sides and choose with torch.where, or use torch.cond."
        if any("specialized integer" in str(cause) for cause in chain):
            advice = "run a fixed number of steps, or keep the whole tensor, and mask the rest."
        return ExportError(
            "The model's control flow depends on its data.", places=[Place(origin, why, advice)]
        )
    if _kinds(error) & _UNKNOWN_SHAPE:
        why = f"{chain[-1]} gives a result whose shape torch cannot trace."
        advice = "write it with other operators, or compute it outside the model."
        return ExportError(UNTRANSLATABLE, places=[Place(origin, why, advice)])
    if leaves_for_numpy(error):
        why = "The tensor leaves torch for NumPy, where tracing cannot follow."
        advice = "do the same with torch's operators, or outside the model."
        return ExportError("The model computes outside torch.", places=[Place(origin, why, advice)])
    return ExportError(
        "The model could not be exported.",
        "Rewrite that line with other operators. torch's whole trace is this error's __cause__.",
        [Place(origin, summary(chain[-1]))],
    )


def needs_value(error: Exception) -> bool:
    return bool(_kinds(error) & _NEEDS_VALUE)


def leaves_for_numpy(error: Exception) -> bool:
    """With a tensor, or with a size."""
    signs = ".numpy() is not supported", "which has no callable sqrt method"
    return any(sign in str(cause) for cause in _causes(error) for sign in signs)


def is_limit_of_tracing(error: Exception) -> bool:
    """As opposed to a failure that the model may have in eager mode too."""
    is_ours = any(isinstance(cause, UnsupportedError | BridgeError) for cause in _causes(error))
    return is_ours or bool(_kinds(error) & (_NEEDS_VALUE | _UNKNOWN_SHAPE))


def _kinds(error: Exception) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def example_error(error: Exception, model: torch.nn.Module) -> ExportError:
    return ExportError(
        "The model itself fails on the example.",
        "Pass arguments that model(*args, **kwargs) runs with.",
        [Place(origin_of([error], model), summary(error))],
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()  # An error may be among its own causes.
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def origin_of(chain: list[BaseException], model: torch.nn.Module) -> Origin | None:
    paths = {id(module): path for path, module in model.named_modules()}
    for error in reversed(chain):
        frames = list(traceback.walk_tb(error.__traceback__))
        inside = [i for i, (frame, _) in enumerate(frames) if _module_id(frame) in paths]
        if inside:
            stack = traceback.StackSummary.extract(iter(frames[inside[0] :]))
            own = [i for i in inside if is_user_file(frames[i][0].f_code.co_filename)] or inside
            return Origin.from_stack_trace(
                "".join(stack.format()), paths[_module_id(frames[own[-1]][0])]
            )
    # A failure after tracing quotes the stack trace of the node at fault.
    return next(
        filter(None, (Origin.from_stack_trace(str(error)) for error in reversed(chain))), None
    )


def _module_id(frame: FrameType) -> int:
    return id(frame.f_locals.get("self"))
