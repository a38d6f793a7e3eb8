"""What a bundle's manifest says of its buckets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.shapes import Sizes
from graph_fixes.formulas import Formula

FOLDER = "buckets"
# The prefix of the files that lie beside the graph while buckets are built.
PARSER_COPIES = "bucket.parser."
# The input of a bucket's plan that holds `BucketFile.counts`.
TRUE_SIZES = "onnx_bridge.true_sizes"


@dataclass(frozen=True)
class StoredWeight:
    """Where the bundle's graph keeps a weight that plans take as an input."""

    file: str
    offset: int
    shape: tuple[int, ...]
    dtype: str
    # Its axes, in the order in which they lie on the GPU.
    order: tuple[int, ...]
    # Zeros that follow each row there.
    spare: int = 0


def weights_from_json(data: Mapping[str, Any]) -> dict[str, StoredWeight]:
    return {
        name: StoredWeight(**{**own, "shape": tuple(own["shape"]), "order": tuple(own["order"])})
        for name, own in data.items()
    }


@dataclass(frozen=True)
class BucketFile:
    """A plan of fixed shapes. It has room for the highest of each range, and serves them all."""

    file: str
    ranges: Mapping[str, tuple[int, int]]
    # In terms of the true sizes: the entries of the input `TRUE_SIZES`, and the outputs' shapes.
    counts: tuple[Formula, ...]
    outputs: tuple[tuple[Formula, ...], ...]

    @property
    def room(self) -> Sizes:
        return {name: high for name, (_, high) in self.ranges.items()}

    def holds(self, sizes: Sizes) -> bool:
        return all(low <= sizes[name] <= high for name, (low, high) in self.ranges.items())

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> BucketFile:
        ranges = {name: (low, high) for name, (low, high) in data["ranges"].items()}
        return cls(data["file"], ranges, tuple(data["counts"]), tuple(map(tuple, data["outputs"])))


@dataclass(frozen=True)
class Buckets:
    # The quickest first. A call takes the first that holds its sizes.
    plans: tuple[BucketFile, ...]
    # By the name of the plans' input.
    weights: Mapping[str, StoredWeight]
    # Whether they hold every size of every range, apart from empty tensors.
    is_complete: bool

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Buckets:
        weights = weights_from_json(data["weights"])
        return cls(tuple(map(BucketFile.from_json, data["plans"])), weights, data["is_complete"])
