"""Finds the float32 products for which TF32 is too coarse, by imitating it on onnxruntime."""

from __future__ import annotations

from dataclasses import dataclass

import graph_fixes
from bridge import precision as precisions
from bridge.fix import Fixed
from bridge.options import Tolerance
from bridge.precision import Kept
from bridge.verify import Verifier
from bridge.verify.cases import Case
from graph_fixes import query, tf32
from graph_fixes.quirks import Fault

# Shares of the tolerance. The engine rounds in more places than the imitation.
_TOO_MUCH, _AIM = 0.7, 0.35
# Below this, TF32 is not why an engine differs.
_NOTICEABLE = 0.05
# A large model's trials would take many minutes. What they leave undecided is exact.
_SEARCH_SECONDS = 20
_WHY = "TF32 moves the outputs too far, so its operands are split into high and low parts"


class TooCoarseError(Exception):
    """Seen while the build is under way, as most models need no more than TF32."""

    def __init__(self, case: Case) -> None:
        self.case = case


@dataclass
class Rounding:
    fixed: Fixed
    verifier: Verifier
    case: Case
    tolerance: Tolerance

    def is_too_coarse(self, precision: str | None) -> bool:
        return self._applies(precision) and self._share({}) > _TOO_MUCH

    def may_explain_a_failure(self, precision: str | None) -> bool:
        return self._applies(precision) and self._share({}) > _NOTICEABLE

    def products(self) -> Kept:
        return {node.name: _WHY for node in self.fixed.model.nodes() if tf32.rounds(node)}

    def products_that_matter(self) -> Kept:
        model, products = self.fixed.model, self.products()
        others = dict.fromkeys(precisions.data_nodes(model) - products.keys(), "")
        others |= dict.fromkeys(self._deciding_sizes(), "")
        found = precisions.by_error(
            model, others, lambda exact: self._share(exact) <= _AIM, _SEARCH_SECONDS
        )
        return {name: why for name, why in products.items() if name in found} or products

    def _deciding_sizes(self) -> set[str]:
        """The nodes ahead of a predicted length, whose rounding one case will seldom tip."""
        wanted, found = {limit.count for limit in self.fixed.signature.limits}, set()
        for node in reversed(self.fixed.model.graph.nodes):
            if node.op not in query.READS_NO_VALUES and wanted & {t.name for t in node.outputs}:
                found.add(node.name)
                wanted.update(t.name for t in (*query.operands(node), *query.captured(node)))
        return found

    def _applies(self, precision: str | None) -> bool:
        # A model of half precision is held to that type's tolerance, whatever it is converted to.
        is_float32 = precisions.precision_of(self.fixed.model) == "fp32"
        is_rounded = self.fixed.target.quirks.has(Fault.ALWAYS_TF32)
        is_narrowed = precision in precisions.HALF
        return is_float32 and is_rounded and not is_narrowed and bool(self.products())

    def _share(self, exact: Kept) -> float:
        model = graph_fixes.clone(self.fixed.model)
        tf32.imitate(model, exact)
        return self.verifier.share_used(model, self.fixed.signature, self.case, self.tolerance)
