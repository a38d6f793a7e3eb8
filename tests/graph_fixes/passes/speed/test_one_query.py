import re

import numpy as np
import pytest

from bridge import trt
from graph_fixes.passes.speed.one_query import one_query
from graphs import builds, lines_of, normal, ops, parse, rewritten, run


@pytest.fixture
def any_length(monkeypatch):
    monkeypatch.setattr("graph_fixes.passes.speed.one_query._LARGE", 1)


def step(mask="mask", groups=2, length=24, size=8, tokens=1, dtype="float16", cache="keys"):
    past, new = (f"{dtype}[2, {groups}, {count}, {size}]" for count in (length, tokens))
    queries = f"{dtype}[2, 4, 1, {size}]"
    return parse(
        f"""
        g ({queries} q, {past} keys, {past} values, {new} key, {new} value,
           bool[{length}, 1] is_old, int64[{length}] places, bool[2, 1, 1, {length}] mask,
           {dtype}[1, 4, 1, {length}] bias) => ({queries} y) {{
            spread_key = Gather<axis = 2>(key, places)
            spread_value = Gather<axis = 2>(value, places)
            negated = Neg(keys)
            k = Where(is_old, {cache}, spread_key)
            v = Where(is_old, values, spread_value)
            y = Attention(q, k, v{mask and ", "}{mask})
        }}""",
        23,
    )


@pytest.mark.parametrize("mask", ["mask", "bias", ""])
@pytest.mark.parametrize(("groups", "length"), [(1, 7), (2, 128), (4, 24)])
def test_it_gives_the_same_at_every_place(any_length, mask, groups, length):
    model = step(mask, groups, length)
    result = rewritten(one_query, model)
    assert "Attention" not in ops(result) and lines_of(result, "Softmax") == [6]
    past, new = (2, groups, length, 8), (2, groups, 1, 8)
    shapes = dict(q=(2, 4, 1, 8), keys=past, values=past, key=new, value=new)  # noqa: C408
    shapes["bias"] = 1, 4, 1, length
    feed = {n: normal(*s, seed=i).astype(np.float16) for i, (n, s) in enumerate(shapes.items())}
    places = np.arange(length)
    for start in places:
        seen = (places == start) | ((places < start) & (normal(2, 1, 1, length) > -1))
        feed |= {"is_old": places[:, None] < start, "places": 0 * places, "mask": seen}
        np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=1e-2)


@pytest.mark.parametrize("change", [{"tokens": 2}, {"dtype": "float"}, {"cache": "negated"}])
def test_near_misses_are_left_alone(any_length, change):
    assert "Attention" in ops(rewritten(one_query, step(**change)))


def test_a_short_cache_keeps_the_fused_kernel():
    assert "Attention" in ops(rewritten(one_query, step()))
    assert "Attention" not in ops(rewritten(one_query, step(length=1024)))


@pytest.mark.parametrize("groups", [2, 4])
def test_the_builder_then_needs_no_room_for_a_copy(groups, capfd, monkeypatch):
    monkeypatch.setattr(trt.library(trt.choose()), "verbose", True)

    def scratch(model):
        assert builds(model)
        return int(re.findall(r"Total Activation Memory: (\d+)", capfd.readouterr().err)[-1])

    model, one_cache = step("", groups=groups, length=16384, size=128), 2 * groups * 16384 * 128 * 2
    assert scratch(model) >= 2 * one_cache
    assert scratch(rewritten(one_query, model)) < one_cache
