import pytest
import torch

import bridge
from bridge.export import Request, export
from bridge.shapes import Profile
from bridge.verify.points import points
from models import Lambda, convert

SHAPES = ({0: "past"}, {0: "seq"}, {0: "past+seq"})
GOOD = {"past": (1, 3, 8), "seq": (1, 2, 4)}
EXAMPLE = torch.randn(3), torch.randn(2), torch.randn(5)


@pytest.mark.parametrize(
    ("shapes", "profiles", "message"),
    [
        (SHAPES, {**GOOD, "seq": (4, 2, 8)}, "out of order"),
        (SHAPES, {**GOOD, "seq": (-1, 2, 8)}, "out of order"),
        (SHAPES, {**GOOD, "seq": (1, 8)}, r"\(min, opt, max\)"),
        (SHAPES, {**GOOD, "seq": 2.5}, r"\(min, opt, max\)"),
        (SHAPES, {**GOOD, "seq": (1, 2, 2**31)}, "a size lies in 0 to"),
        (SHAPES, {**GOOD, "seq": (1, 2, 2**31 - 9)}, "a size lies in 0 to 1073741824"),
        ((*SHAPES[:2], {0: "seq//0"}), GOOD, "seq // 0 divides by zero"),
        ((*SHAPES[:2], {0: "5 + 0 // (past - 6)"}), GOOD, "since past - 6 can be 0"),
        (SHAPES, None, "no range for the dynamic size past"),
        (SHAPES, [GOOD, {"past": 3}], "Profile 1 gives no range for the dynamic size seq"),
        (SHAPES, {**GOOD, "sequence": 2}, "names sequence, but the dynamic sizes are past, seq"),
        (SHAPES, {**GOOD, "past + seq": (2, 5, 10)}, "contradicts itself"),
        (None, GOOD, "no size is dynamic"),
        (SHAPES[:2], GOOD, "has 2 entries, but the example has 3"),
        (({1: "past"}, None, None), GOOD, "axis 1 of past, which has 1 axes"),
        (({0: "n"}, {0: "n"}, None), {"n": 3}, "Axis 0 of new is 2 in the example"),
        ({"mask": {0: "a+b"}}, {"a": 2, "b": 3}, "do not tell a from b"),
        ({"mask": {0: "__import__('os')"}}, {}, "is not a size"),
        ({"masks": {0: "n"}}, {"n": 5}, "names 'masks'"),
        ({"new": {0: torch.export.Dim("n", max=4)}}, {"n": (1, 2, 9)}, "contradicts the bounds"),
    ],
)
def test_refused_before_the_model_runs(shapes, profiles, message):
    calls = []
    model = Lambda(lambda past, new, mask: calls.append(1))
    with pytest.raises(bridge.ProfileError, match=message):
        bridge.export_and_build(model, EXAMPLE, dynamic_shapes=shapes, profiles=profiles)
    assert not calls


def test_a_contradiction_that_only_the_model_shows():
    def step(past, new, mask):
        return torch.cat((past, new)) * mask

    shapes, profile = (*SHAPES[:2], {0: "total"}), {**GOOD, "total": (2, 5, 10)}
    with pytest.raises(bridge.ProfileError, match=r"(?s)contradicts itself.*test_profiles.py:\d+"):
        convert(step, EXAMPLE, dynamic_shapes=shapes, profiles=profile)

    engine = convert(step, EXAMPLE, dynamic_shapes=shapes, profiles={**GOOD, "total": (2, 5, 12)})
    assert "PyTorch rejects" not in str(engine.report)
    with pytest.raises(bridge.CallError, match="mask has size 6"):
        engine(*EXAMPLE[:2], torch.randn(6))


def test_an_input_past_tensorrts_limit_is_refused_at_once():
    with pytest.raises(bridge.ProfileError, match=r"grow to \[65536, 32768\]"):
        convert(
            lambda x: x,
            (torch.randn(2, 2),),
            dynamic_shapes=({0: "rows", 1: "columns"},),
            profiles={"rows": (1, 2, 2**16), "columns": (1, 2, 2**15)},
        )


def test_a_size_may_be_largest_inside_the_range():
    assert Profile({"n": (0, 1, 10)}).range_of("n * (10 - n)") == (0, 9, 25)


def test_a_check_that_no_memory_holds_is_refused(monkeypatch):
    request = Request((torch.randn(2),), None, ({0: "n"},), {"n": (1, 2, 2**30)})
    exported = export(Lambda(lambda x: -x), request)
    monkeypatch.setattr("os.sysconf", lambda name: 2**16)
    with pytest.raises(bridge.ProfileError, match=r"n=1073741824 takes more than 28 GiB"):
        points(exported)
