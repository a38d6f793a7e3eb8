import itertools

import numpy as np
import onnx
import pytest
import torch

import graph_fixes
from graph_fixes import Target
from graph_fixes.passes.workarounds.counted_loop import counted_loop
from graphs import changed_by, fixed, normal, parse, with_lines
from mending import mended

HANDED_ON, TRUE = "on = Identity(go)", "on = Constant<value = bool {1}>()"
BY_COUNT = "on = Less(i, three)"
BY_VALUES = "least = ReduceMin<keepdims = 0>(t) on = Less(least, bound)"


def loop(head, condition, rows="n", term="term = Identity(x)"):
    return parse(f"""g (float[{rows}, 4] x) => (float[{rows}, 4] y)
        <int64 three = {{3}}, int64 nine = {{9}}, int64 zero = {{0}}, float bound = {{0.5}},
         int64 endless = {{{2**63 - 1}}}, bool yes = {{1}}, bool no = {{0}}> {{
        shape = Shape(x)
        count = Gather(shape, zero)
        lowest = ReduceMin<keepdims = 0>(x)
        is_low = Less(lowest, bound)
        y = Loop({head}, x) <body = b (int64 i, bool go, float[{rows}, 4] s)
            => (bool on, float[{rows}, 4] t) {{
            u = Tanh(s)
            {term}
            t = Add(u, term)
            {condition} }}> }}""")


@pytest.mark.parametrize(
    "model",
    [
        loop("three, yes", HANDED_ON),
        loop("three, yes", TRUE),
        loop('three, ""', HANDED_ON),
        loop("count, yes", HANDED_ON),
        loop("three, yes", HANDED_ON, term="f = Cast<to = 1>(i) term = Mul(f, x)"),
    ],
    ids=["handed on", "true", "never given", "dynamic count", "reads its index"],
)
def test_a_counted_loop_runs_every_step(model):
    feeds = [{"x": normal(rows, 4)} for rows in (4, 1, 5)]
    result = mended(counted_loop, model, *feeds, refused=False, n=(1, 4, 5))
    assert [node.input[1] for node in result.graph.node if node.op_type == "Loop"] == [""]


@pytest.mark.parametrize("condition", [BY_COUNT, BY_VALUES])
@pytest.mark.parametrize("head", ["nine, yes", "count, yes", "nine, no", "nine, is_low"])
def test_a_loop_that_may_break_ends_at_its_condition_or_its_count(head, condition):
    # The condition on values ends these at once, after a few steps, and never.
    feeds = [{"x": np.full((5, 4), value, np.float32)} for value in (1, 0.1, -1)]
    mended(counted_loop, loop(head, condition), *feeds, refused=False, n=(1, 4, 5))


def test_late_steps_read_no_index_that_the_condition_rules_out():
    model = parse("""g (float[n, 4] x) => (float[n] y, int64 last)
        <int64 nine = {9}, int64 four = {4}, int64 one = {1}, int64 zero = {0}, bool yes = {1}> {
        first = Gather<axis = 1>(x, zero)
        y, last = Loop(nine, yes, first, zero) <body = b (int64 i, bool go, float[n] s, int64 j)
            => (bool on, float[n] t, int64 next) {
            by_step = Gather<axis = 1>(x, i)
            by_state = Gather<axis = 1>(x, j)
            t = Sum(s, by_step, by_state)
            next = Add(j, one)
            on = Less(next, four) }> }""")
    assert "Where" in str(fixed(model, {"x": normal(3, 4)}))


@pytest.mark.parametrize(
    "model",
    [
        loop("nine, yes", BY_VALUES, rows=5),
        loop('"", yes', BY_VALUES),
        loop("endless, yes", BY_VALUES),
    ],
    ids=["fixed shapes", "while", "scripted while"],
)
def test_a_condition_that_tensorrt_gets_right_stays(model):
    assert not changed_by(counted_loop, model)
    assert findings(model) == []


class Breaks(torch.nn.Module):
    def forward(self, x):
        y = x
        for _ in range(9):
            y = y.tanh() + x
            if bool(y.min() > 0.5):
                break
        return y


class Walks(torch.nn.Module):
    def forward(self, x):
        y, row = x, 1
        while row < x.size(0):
            y = y.tanh() + x[row]
            row += 1
        return y


@pytest.mark.parametrize("module", [Breaks, Walks])
@pytest.mark.filterwarnings("ignore")
def test_scripted_loops_that_count_are_right(module, tmp_path):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    scripted, path = torch.jit.script(module()), tmp_path / "model.onnx"
    torch.onnx.export(scripted, (torch.rand(4, 4),), path, dynamo=False, **names)
    cases = itertools.product((4, 1, 5), (1, 0.1, -1))
    feeds = [{"x": np.full((rows, 4), value, np.float32)} for rows, value in cases]
    mended(counted_loop, with_lines(onnx.load(path)), *feeds, refused=False, n=(1, 4, 5))


@pytest.mark.parametrize("rows", ["n", 5])
@pytest.mark.parametrize(("dtype", "step"), [("int64", 2), ("float", 1)])
def test_a_loop_that_counts_otherwise_is_refused_with_dynamic_shapes(dtype, step, rows):
    model = parse(f"""g (float[{rows}] x) => (float[{rows}] y)
        <{dtype} zero = {{0}}, {dtype} step = {{{step}}}, {dtype} end = {{3}}, bool yes = {{1}}> {{
        y, last = Loop("", yes, x, zero) <body = b (int64 i, bool go, float[{rows}] s, {dtype} j)
            => (bool on, float[{rows}] t, {dtype} next) {{
            t = Tanh(s)
            next = Add(j, step)
            on = Less(next, end) }}> }}""")
    assert findings(model) == ([("Loop", 1)] if rows == "n" else [])


def findings(model):
    found = graph_fixes.lint(graph_fixes.load(graph_fixes.fix(model)), Target())
    return [(each.op, each.origin.line) for each in found]
