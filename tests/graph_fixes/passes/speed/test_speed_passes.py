import itertools

import numpy as np
import pytest

import graph_fixes
from graph_fixes import Target
from graph_fixes.passes.speed.causal_attention import causal_attention
from graph_fixes.passes.speed.packed_heads import packed_heads
from graph_fixes.passes.speed.recurrent_loop import recurrent_loop
from graph_fixes.passes.speed.thin_convolution import thin_convolution
from graphs import builds, changed_by, fixed, normal, ops, parse, run


def convolution(kernel, stride, pads, channels=3, size=24):
    return parse(
        f"""
        g (float[n, {channels}, {size}, 12] x) => (float[n, 5, ?, ?] y) {{
            y = Conv<strides = [{stride}, {stride}], pads = {pads}>(x, w, b)
        }}""",
        w=normal(5, channels, kernel, kernel),
        b=normal(5),
    )


@pytest.mark.parametrize(
    ("kernel", "stride", "pads"),
    [(7, 2, [3] * 4), (4, 4, [0] * 4), (3, 2, [1] * 4), (3, 2, [0, 0, 1, 1]), (11, 4, [2] * 4)],
)
def test_a_thin_convolution_loses_its_stride(kernel, stride, pads):
    feeds = [{"x": normal(n, 3, 24, 12)} for n in (1, 3)]
    result = fixed(convolution(kernel, stride, pads), *feeds, tolerance=1e-4)
    [weight] = [each for each in result.graph.initializer if len(each.dims) == 4]
    assert weight.dims[1] % 8 == 0


@pytest.mark.parametrize("near_miss", [{"channels": 8}, {"size": 23}, {"size": "h"}])
def test_other_convolutions_are_left_alone(near_miss):
    assert not changed_by(thin_convolution, convolution(3, 2, [1] * 4, **near_miss))


def attention(mask):
    return parse(
        f"""
        g (float[1, 4, seq, 8] q, float[1, 2, seq, 8] k, bool[seq, seq] given)
        => (float[1, 4, seq, 8] y) {{
            sizes = Shape(q)
            length = Gather(sizes, two)
            columns = Range(zero, length, one)
            rows = Unsqueeze(columns, last)
            distance = Sub(rows, columns)
            causal = GreaterOrEqual(distance, zero)
            near = Less(distance, window)
            other = Equal(length, window)
            usual = Not(other)
            mask = {mask}
            y = Attention(q, k, k, mask)
        }}""",
        23,
        last=np.array([1]),
        **{name: np.array(n) for name, n in [("zero", 0), ("one", 1), ("two", 2), ("window", 20)]},
    )


def attention_feed(seq):
    given = np.eye(seq, dtype=bool) | (normal(seq, seq) > 0)
    return {"q": normal(1, 4, seq, 8), "k": normal(1, 2, seq, 8, seed=1), "given": given}


@pytest.mark.parametrize("mask", ["Identity(causal)", "And(causal, near)", "Identity(near)"])
def test_a_mask_that_follows_from_the_sizes_goes(mask):
    feeds = map(attention_feed, (1, 7, 20))
    assert ops(fixed(attention(mask), *feeds, target=Target({"seq": (1, 20)}))) == ["Attention"]


@pytest.mark.parametrize(
    ("mask", "ranges"),
    [
        ("And(causal, near)", {"seq": (1, 21)}),
        ("And(causal, usual)", {"seq": (1, 100)}),
        ("Or(causal, other)", {"seq": (1, 100)}),
        ("And(causal, given)", {"seq": (1, 9)}),
        ("Identity(causal)", {}),
    ],
)
def test_a_window_data_or_an_unknown_range_keeps_the_mask(mask, ranges):
    assert not changed_by(causal_attention, attention(mask), Target(ranges))


def recurrent(op, direction, extra=""):
    count, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    return parse(
        f"""
        g (float[seq, n, 3] x, float[{count}, n, 5] h)
        => (float[?, ?, ?, ?] y, float[?, ?, ?] last) {{
            y, last = {op}<hidden_size = 5, direction = "{direction}" {extra}>(x, w, r, b, "", h)
        }}""",
        w=normal(count, gates * 5, 3),
        r=normal(count, gates * 5, 5, seed=1),
        b=normal(count, gates * 10, seed=2),
    )


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "extra"), [("LSTM", ""), ("GRU", ", linear_before_reset = 1"), ("RNN", "")]
)
def test_a_recurrent_layer_as_a_loop_gives_the_same(op, extra, direction):
    model = recurrent(op, direction, extra)
    result = graph_fixes.fix(model, passes=[recurrent_loop])
    assert op not in ops(result)
    for seq, n in [(1, 1), (6, 3)]:
        feed = {"x": normal(seq, n, 3), "h": normal(1 + (direction == "bidirectional"), n, 5)}
        for actual, expected in zip(run(result, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    assert direction != "bidirectional" or builds(result, seq=(1, 4, 9), n=(1, 2, 3))


def test_a_single_row_in_float16_is_summed_gate_by_gate():
    model = parse(
        """g (float16[6, 1, 3] x) => (float16[6, 2, 1, 64] y) {
            y = LSTM<hidden_size = 64, direction = "bidirectional">(x, w, r)
        }""",
        w=normal(2, 256, 3).astype(np.float16),
        r=normal(2, 256, 64, seed=1).astype(np.float16) / 8,
    )
    result = graph_fixes.fix(model, passes=[recurrent_loop])
    [loop] = [node for node in result.graph.node if node.op_type == "Scan"]
    [step] = [attribute.g for attribute in loop.attribute if attribute.name == "body"]
    assert [node.op_type for node in step.node].count("ReduceSum") == 4
    feed = {"x": normal(6, 1, 3).astype(np.float16)}
    np.testing.assert_allclose(*run(result, feed), *run(model, feed), atol=5e-3, strict=True)


@pytest.mark.parametrize(
    ("op", "gates", "extra"),
    [
        ("LSTM", 4, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        ("RNN", 1, ', activations = ["Relu", "Relu"]'),
    ],
)
@pytest.mark.parametrize("start", ["", ", start"])
@pytest.mark.parametrize("count", [1, 2], ids=["one for all rows", "one for each row"])
def test_lengths_are_kept_in_the_loop(op, gates, extra, start, count):
    states = ["h", "c"] if op == "LSTM" else ["h"]
    text = f"""g (float[6, 2, 3] x, int32[{count}] n)
        => (float[6, 2, 2, 5] y, {", ".join(f"float[2, 2, 5] {name}" for name in states)}) {{
        lengths = Expand(n, rows)
        y, {", ".join(states)} = {op}<hidden_size = 5, direction = "bidirectional" {extra}>(
            x, w, r, "", lengths{start})
    }}"""
    weights = {"w": normal(2, gates * 5, 3), "r": normal(2, gates * 5, 5), "start": normal(2, 2, 5)}
    model = parse(text, **weights, rows=np.array([2]))
    result = graph_fixes.fix(model, passes=[recurrent_loop])
    assert op not in ops(result)
    for lengths in itertools.product(range(7), repeat=count):
        feed = {"x": normal(6, 2, 3), "n": np.int32(lengths)}
        for actual, expected in zip(run(result, feed), run(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("op", "extra"), [("LSTM", ", clip = 1.0"), ("GRU", ""), ("RNN", ', activations = ["Sigmoid"]')]
)
def test_other_cells_are_left_to_tensorrt(op, extra):
    assert ops(graph_fixes.fix(recurrent(op, "forward", extra), passes=[recurrent_loop])) == [op]


def self_attention(*sources):
    heads = "".join(
        f"{name} = {source}  {name}4 = Reshape({name}, heads)"
        f"  {name}t = Transpose<perm = [0, 2, 1, 3]>({name}4)\n"
        for name, source in zip("qkv", sources, strict=True)
    )
    return parse(
        f"""
        g (float[n, seq, 8] x, float[n, seq, 8] other) => (float[n, 2, seq, 4] y) {{
            wide = MatMul(x, w)
            product = MatMul(x, wq)
            {heads}
            y = Attention(qt, kt, vt)
        }}""",
        23,
        heads=np.array([0, 0, 2, 4]),
        w=normal(8, 24),
        b=normal(8),
        **{f"w{name}": normal(8, 8, seed=seed) for seed, name in enumerate("qkv")},
        **{f"at{n}": np.array([n]) for n in (0, 2, 8, 16, 24)},
    )


PROJECTIONS = ("Add(product, b)", "MatMul(x, wk)", "MatMul(x, wv)")
SLICES = tuple(f"Slice(wide, at{start}, at{start + 8}, at2)" for start in (0, 8, 16))


@pytest.mark.parametrize("sources", [PROJECTIONS, SLICES])
def test_heads_are_split_together(sources):
    feeds = [dict.fromkeys(("x", "other"), normal(n, seq, 8)) for n, seq in [(1, 1), (2, 5)]]
    result = fixed(self_attention(*sources), *feeds, tolerance=1e-4)
    assert (ops(result).count("MatMul"), ops(result).count("Transpose")) == (1, 1)


@pytest.mark.parametrize("sources", [(*PROJECTIONS[:2], "MatMul(other, wv)"), SLICES[::-1]])
def test_other_inputs_or_another_order_are_left_alone(sources):
    assert not changed_by(packed_heads, self_attention(*sources))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
def test_heads_unbound_from_one_tensor(order):
    picks = " ".join(f"{name} = Gather(stack, at{i})" for name, i in zip("qkv", order, strict=True))
    model = parse(
        f"""
        g (float[n, seq, 24] x) => (float[n, 2, seq, 4] y) {{
            parts = Reshape(x, heads)
            stack = Transpose<perm = [2, 0, 3, 1, 4]>(parts)
            {picks}
            y = Attention(q, k, v)
        }}""",
        23,
        heads=np.array([0, 0, 3, 2, 4]),
        **{f"at{i}": np.array(i) for i in range(3)},
    )
    assert ("Split" in ops(fixed(model, {"x": normal(2, 5, 24)}))) == (order == (0, 1, 2))
