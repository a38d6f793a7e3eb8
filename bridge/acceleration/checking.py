"""The application's own result, with the engines in place, against the one it gave before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bridge.acceleration import feedback, patches, results
from bridge.acceleration.application import Application
from bridge.acceleration.rows import precision_of
from bridge.acceleration.swap import Swap
from bridge.errors import BridgeError, VerificationError
from bridge.options import Options, Tolerance
from bridge.verify.metrics import TOLERANCES

# An application chains its models, and calls them in loops.
_SLACK = 3


class ResultCheck:
    def __init__(
        self, application: Application, expected: results.Result, options: Options
    ) -> None:
        self._application, self._expected, self._options = application, expected, options
        # A run that returns None leaves nothing to compare.
        self.compares = bool(options.verify) and any(v is not None for v in expected.values())
        # Whether a loop magnifies rounding, so that its calls were compared and not its end.
        self.is_by_call = False

    def require_repeated(self, result: results.Result) -> None:
        """`result` is of another run in PyTorch."""
        if problem := self._difference(result, []):
            raise _error(
                f"run() does not repeat itself in PyTorch: its {problem}.",
                "Reset the application's state at the start of run(), and return only what must "
                "stay the same. Random generators are rewound for you.",
            )

    def problem(self, swaps: Sequence[Swap]) -> str:
        """With these installed. Empty if the result is the same."""
        generating = [v for swap in swaps if swap.site.generates for v in swap.variants]
        try:
            for variant in generating:
                variant.is_on_trial = True
            result = self._application.result()
        except BridgeError as error:
            return error.cause
        finally:
            for variant in generating:
                variant.is_on_trial = False
        problem = self._difference(result, swaps)
        return problem and f"The application's {problem}."

    def require_no_freed_weights(self, swaps: Sequence[Swap]) -> None:
        if self.is_by_call or any(swap.site.generates for swap in swaps):
            # With no original to stand in, the result may differ. A freed module still raises.
            self._application.result()
        elif problem := self.problem(swaps):
            raise _error(
                f"The application needs weights that were freed. {problem}",
                "Pass free_originals=False.",
            )

    def culprits(self, swaps: Sequence[Swap]) -> dict[Swap, str]:
        """The swaps to leave out, each with what it does. Raises if that is all of them."""
        with patches.installed(swaps):
            if not (first := self.problem(swaps)):
                return {}
        self.require_repeated(self._application.result())
        if self._options.tolerance is None:
            self.is_by_call = feedback.explains_difference(swaps, lambda: self.problem(swaps))
        if self.is_by_call:
            return {}
        found: dict[Swap, str] = {}
        for count, swap in enumerate(swaps, 1):
            with patches.installed(tried := [each for each in swaps[:count] if each not in found]):
                if problem := first if len(tried) == len(swaps) else self.problem(tried):
                    found[swap] = problem
        if len(found) == len(swaps):
            raise _error(
                f"With engines for {', '.join(swap.site.title for swap in swaps)}, "
                f"run() does not give what it gave before. {first}",
                "Nothing was swapped. Choose a wider precision, accept the error with "
                "Options(tolerance=...), or return from run() only what must stay the same.",
            )
        return found

    def _difference(self, result: results.Result, swaps: Sequence[Swap]) -> str:
        if not self._options.verify:
            return ""
        return results.difference(result, self._expected, self._tolerance(swaps))

    def _tolerance(self, swaps: Sequence[Swap]) -> Tolerance:
        modules = self._application.modules.values()
        used = [precision_of([w for module in modules for w in module.parameters(recurse=False)])]
        variants = (variant for swap in swaps for variant in swap.variants)
        used += [engine.report.precision for v in variants for engine in v.engines.values()]
        own = TOLERANCES[max(used, key=list(TOLERANCES).index)]
        wider = replace(own, rtol=own.rtol * _SLACK, overall=(own.overall or 0) * _SLACK)
        return self._options.tolerance or wider


def _error(cause: str, advice: str) -> VerificationError:
    error = VerificationError(cause, advice)
    error.stage = "application"
    return error
