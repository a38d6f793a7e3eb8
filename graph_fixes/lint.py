"""Finds what TensorRT will refuse, all of it at once, without TensorRT."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.model import Model
from graph_fixes.origin import Origin
from graph_fixes.sizes import sizes
from graph_fixes.target import Target

# Why a node is refused, and what to write instead.
Objection = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    node: str
    op: str
    origin: Origin | None
    why: str
    advice: str


_DATA_DEPENDENT = (
    "the size of its result depends on the data",
    "keep the tensor's shape and mask it, with torch.where or masked_fill",
)
_REFUSED: dict[str, Objection] = {
    "NonZero": _DATA_DEPENDENT,
    "Unique": _DATA_DEPENDENT,
    "Compress": _DATA_DEPENDENT,
    "NonMaxSuppression": (_DATA_DEPENDENT[0], "return boxes and scores, and suppress afterwards"),
}


def _listed(node: gs.Node, target: Target) -> Objection | None:
    return _REFUSED.get(node.op)


def _long_topk(node: gs.Node, target: Target) -> Objection | None:
    k = sizes(node.inputs[1]) if node.op == "TopK" else None
    if k and (target.upper_bound(k[0].dim) or 0) > target.topk_limit:
        return f"TensorRT's TopK stops at k = {target.topk_limit}", "take fewer elements"
    return None


_CHECKS: tuple[Callable[[gs.Node, Target], Objection | None], ...] = (_listed, _long_topk)


def lint(model: Model, target: Target) -> list[Finding]:
    findings = []
    for node in filter(query.is_standard, model.nodes()):
        if objection := next(filter(None, (check(node, target) for check in _CHECKS)), None):
            why, advice = objection
            if node.name in model.declined:
                why = f"{why}, and {model.declined[node.name]}"
            findings.append(Finding(node.name, node.op, model.origins.get(node.name), why, advice))
    return findings
