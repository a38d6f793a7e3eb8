import enum
import json

import pytest
import torch

import bridge
from bridge.export import Request, export
from bridge.signature import Signature
from models import Lambda, assert_matches, convert

A, B, C = torch.rand(3), torch.rand(3) + 1, torch.rand(3) + 2
WHOLE = torch.arange(3)
PARTS = {"a": A, "b": B, "c": C}
SWAPPED = {"b": B, "a": A, "c": C}


class Mode(enum.Enum):
    FAST = 1


def stored(model, args, kwargs=None):
    signature = export(Lambda(model), Request(args, kwargs)).signature
    return Signature.from_json(json.loads(json.dumps(signature.to_json())))


REFUSED = {
    "order": (lambda d: torch.cat(list(d.values())), (PARTS,), (SWAPPED,)),
    "middle": (lambda d: list(d.values())[1] * 2, (PARTS,), (SWAPPED,)),
    "nested order": (lambda ds: next(iter(ds[0].values())) * 2, ([PARTS],), ((SWAPPED,),)),
    "float for int": (lambda x, k: x * k, (WHOLE, 2), (WHOLE, 2.0)),
    "int for float": (lambda x, k: x * k[0], (WHOLE, [2.0]), (WHOLE, [2])),
    "bool for int": (lambda x, k: x.clamp(max=6) if k is True else x + 0, (A, 1), (A, True)),
    "float for a default": (lambda x, k=2: x * k, (WHOLE,), (WHOLE, 2.0)),
    "default for float": (lambda x, k=2: x * k, (WHOLE, 2.0), (WHOLE,)),
    "negative zero": (lambda x, k: x / k, (B, 0.0), (B, -0.0)),
    "list for tuple": (lambda x, at: x + isinstance(at, list), (A, (0, 1)), (A, [0, 1])),
    "name for enum": (lambda x, m: x + (m is Mode.FAST), (A, Mode.FAST), (A, "Mode.FAST")),
}
TAKEN = {
    "order by name": (lambda d: d["a"] - d["b"] * d["c"], (PARTS,), (SWAPPED,)),
    "order of a sum": (lambda d: sum(d.values()), (PARTS,), (SWAPPED,)),
    "order of the result": (lambda d: {k: v * 2 for k, v in d.items()}, (PARTS,), (SWAPPED,)),
    "float for int": (lambda x, k: x * k, (A, 2), (A, 2.0)),
    "one of two": (lambda x, k, n: (x * k).repeat(n), (A, 2, 3), (A, 2.0, 3)),
    "int for bool": (lambda x, k=True: -x if k else x, (A,), (A, 1)),
    "list for tuple": (lambda xs: torch.cat(xs), ((A, B),), ([A, B],)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_the_model_treats_otherwise_is_refused(name):
    model, example, call = REFUSED[name]
    signature = stored(model, example)
    assert signature.flatten(example, {})
    with pytest.raises(bridge.CallError, match=r"treats otherwise|reads the order"):
        signature.flatten(call, {})


@pytest.mark.parametrize("name", TAKEN)
def test_a_call_that_the_model_treats_alike_is_taken(name):
    model, example, call = TAKEN[name]
    signature = stored(model, example)
    assert list(map(id, signature.flatten(call, {}))) == list(
        map(id, signature.flatten(example, {}))
    )


def test_the_order_of_keywords_counts_where_it_is_read():
    signature = stored(lambda **parts: torch.cat(list(parts.values())), (), PARTS)
    assert signature.flatten((), PARTS)
    with pytest.raises(bridge.CallError, match="reads the order"):
        signature.flatten((), SWAPPED)


def test_a_bundle_keeps_what_it_refuses_and_an_older_one_refuses_nothing(tmp_path):
    def model(parts, k):
        return torch.cat(list(parts.values())) * k

    convert(model, (PARTS, 2), output_dir=tmp_path)
    engine = bridge.load(tmp_path, "onnxruntime")
    assert_matches(engine, model, PARTS, 2.0)
    with pytest.raises(bridge.CallError, match="parts has the order"):
        engine(SWAPPED, 2)

    older = {key: v for key, v in engine.signature.to_json().items() if key != "refused_forms"}
    assert Signature.from_json(older).flatten((SWAPPED, 2.0), {})
