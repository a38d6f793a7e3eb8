import itertools
import math
import random

import pytest

from graph_fixes import formulas, spans

RANGES = {"a": (0, 23), "b": (1, 17)}
PYTHON = {"floor": math.floor, "ceil": math.ceil}
FORMS = [
    *(f"({{}} {sign} {{}})" for sign in "+-*"),
    *(f"({{}} {sign} ({{}} * 2 + 1))" for sign in ("//", "%")),
    "min({}, {})",
    "max({}, {})",
    "floor({} * 0.7) - {}",
    "round({} / 4) * abs({})",
    "({} if a % 3 == 1 or not b > 4 else {})",
]


def formula(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", "a", "b", str(rng.randint(-5, 9))])
    return "(" + rng.choice(FORMS).format(formula(rng, depth - 1), formula(rng, depth - 1)) + ")"


def by_python(text):
    code = compile(text, "formula", "eval")
    pairs = itertools.product(*(range(low, high + 1) for low, high in RANGES.values()))
    return {(a, b): eval(code, {**PYTHON, "a": a, "b": b}) for a, b in pairs}


@pytest.mark.parametrize("block", [4, 2**18])
def test_spans_and_searches_agree_with_python(block, monkeypatch):
    monkeypatch.setattr(spans, "_BLOCK", block)
    rng = random.Random(block)
    for _ in range(150):
        text = formula(rng)
        values = by_python(text)
        low, high = spans.span(text, RANGES)
        assert low <= min(values.values()) and max(values.values()) <= high, text
        assert block == 4 or (low, high) == (min(values.values()), max(values.values())), text
        assert by_python(str(formulas.spelled(formulas.parse(text)))) == values, text
        for wanted in (rng.choice(list(values.values())), 7):
            found = spans.find(formulas.parse(f"{text} == {wanted}"), RANGES)
            assert (found is not None) == (wanted in values.values()), text
            assert found is None or values[found["a"], found["b"]] == wanted, text


def test_the_extremes_may_lie_inside_the_range():
    assert spans.span("Mod(seq, 8)", {"seq": (8, 64)}) == (0, 7)
    assert spans.span("seq * (10 - seq)", {"seq": (0, 10)}) == (0, 25)
    assert spans.span("8*(((seq + 7)//8)) - seq", {"seq": (8, 64)}) == (0, 7)


@pytest.mark.parametrize("dim", [None, "unk__3", "batch size", "f(seq)", "seq.x", "min()", ""])
def test_other_text_has_no_span(dim):
    assert spans.span(dim, {"seq": (1, 4)}) is None


def test_one_size_is_found_among_billions():
    ranges = {"batch": (1, 64), "h": (1, 8192), "w": (1, 8192)}
    found = spans.find(formulas.parse("batch * h == 93 and w > 8191"), ranges)
    assert (found["batch"] * found["h"], found["w"]) == (93, 8192)


def test_a_search_ends_at_its_limit(monkeypatch):
    monkeypatch.setattr(spans, "MOST_EVALUATED", 2**21)
    with pytest.raises(spans.TooManySizesError):
        spans.find(formulas.parse("(a * a + b * b) % 4 == 3"), {"a": (1, 10**6), "b": (1, 10**6)})
