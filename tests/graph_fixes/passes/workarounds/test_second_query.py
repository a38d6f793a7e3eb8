import numpy as np
import pytest

from bridge import trt
from graph_fixes import Target
from graph_fixes.passes.workarounds.second_query import second_query
from graph_fixes.quirks import Fault
from graphs import builds, lines_of, normal, ops, parse, rewritten, run

TARGET = Target({"seq": (1, 5), "many": (2, 5), "past": (1, 2048)})


def attention(queries=1, keys=600, rows=1, mask=", mask", dtype="float16"):
    own = f"{dtype}[2, 4, {queries}, 64]"
    text = f"""g ({own} q, {dtype}[2, 2, {keys}, 64] k, bool[2, 1, {rows}, {keys}] mask)
               => ({own} y) {{ y = Attention(q, k, k{mask}) }}"""
    return parse(text, 23)


@pytest.mark.parametrize(
    ("queries", "keys", "rows"), [(1, 513, 1), (1, "past", 1), ("seq", 600, "seq")]
)
def test_one_query_builds_and_gives_the_same(queries, keys, rows):
    model = attention(queries, keys, rows)
    result = rewritten(second_query, model, TARGET)
    assert lines_of(result, "Attention") == [1] and "Concat" in ops(result)

    for seq in (1, 3):
        count, length, height = ({"seq": seq, "past": 7}.get(n, n) for n in (queries, keys, rows))
        feed = {"q": normal(2, 4, count, 64), "k": normal(2, 2, length, 64, seed=1)}
        feed = {name: array.astype(np.float16) for name, array in feed.items()}
        feed["mask"] = normal(2, 1, height, length) > -1
        np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=1e-2)
    ranges = {"seq": (1, 1, 1), "past": (1024, 1024, 2048)}
    assert builds(result, **ranges)
    assert builds(model, **ranges) != trt.library(trt.choose()).quirks.has(Fault.LONE_QUERY)


@pytest.mark.parametrize(
    "change",
    [
        {"keys": 512},
        {"queries": "many"},
        {"queries": "past", "keys": "past"},
        {"mask": ""},
        {"dtype": "float"},
    ],
)
def test_what_builds_is_left_alone(change):
    assert ops(rewritten(second_query, attention(**change), TARGET)) == ["Attention"]
