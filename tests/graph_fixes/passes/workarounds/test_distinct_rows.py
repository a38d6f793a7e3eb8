import numpy as np
import onnx
import pytest
import torch
import transformers

from graph_fixes import Target
from graph_fixes.passes.workarounds.distinct_rows import distinct_rows
from graphs import builds, lines_of, normal, ops, parse, rewritten, run
from models import convert

BLOCK = parse(
    """g (float[batch, seq, 8] x) => (float[n, 16] y) {
        q = MatMul(x, narrow)
        k = MatMul(x, narrow)
        joined = Add(q, k)
        mixed = MatMul(joined, square)
        again = MatMul(mixed, square)
        flat = Flatten<axis = 2>(again)
        wide = MatMul(flat, up)
        y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(wide, up, bias)
    }""",
    narrow=normal(8, 16),
    square=normal(16, 16) / 4,
    up=normal(16, 24) / 4,
    bias=normal(16),
)


def rows_of_products(model, x):
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    products = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in products)
    return [result.size // result.shape[-1] for result in run(probe, {"x": x})]


def test_two_kinds_never_have_as_many_rows():
    result = rewritten(distinct_rows, BLOCK)

    assert rows_of_products(result, normal(2, 5, 8)) == [12, 12, 13, 13, 10, 11]
    for seq in range(1, 10):
        counts = rows_of_products(result, normal(1, seq, 8))
        assert [count % 4 for count in counts] == [0, 0, 1, 1, 2, 3]
        assert all(seq <= count < seq + 4 for count in counts)
    assert lines_of(result, "Pad") == [1, 4, 5, 7, 8]
    assert builds(result, batch=(0, 2, 4), seq=(0, 5, 20))


@pytest.mark.parametrize("sizes", [(1, 1), (3, 7), (0, 7), (3, 0)])
def test_results_stay_the_same(sizes):
    feed, result = {"x": normal(*sizes, 8)}, rewritten(distinct_rows, BLOCK)
    np.testing.assert_allclose(*run(result, feed), *run(BLOCK, feed), atol=1e-4, strict=True)


def test_pinned_shapes_get_no_spare_rows():
    pins = [{"x": (2, 5, 8)}, {"x": (1, 1, 8)}]
    result = rewritten(distinct_rows, BLOCK, Target(pinned_shapes=pins))

    assert set(rows_of_products(result, normal(2, 5, 8))) == {10}
    assert set(rows_of_products(result, normal(1, 1, 8))) == {1}
    assert set(rows_of_products(result, normal(5, 2, 8))) == {10, 11, 12, 13}


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [(40, 16, 32), ("n", 16, 16), ("n", 256, 1024)],
    ids=["fixed rows", "one kind", "far apart"],
)
def test_products_that_cannot_be_confused_are_left_alone(rows, depth, width):
    text = f"""g (float[{rows}, {depth}] x) => (float[{rows}, {depth}] y) {{
        h = MatMul(x, a)
        y = MatMul(h, b)
    }}"""
    model = parse(text, a=normal(depth, width), b=normal(width, depth))
    assert ops(rewritten(distinct_rows, model)) == ["MatMul", "MatMul"]


def test_fixed_inputs_are_left_alone_where_the_graph_does_not_know_its_rows():
    text = """g (float[6, 16] x) => (float[?, 16] y) {
        shape = Shape(x)
        same = Abs(shape)
        rows = Reshape(x, same)
        h = MatMul(rows, a)
        y = MatMul(h, b)
    }"""
    model = parse(text, a=normal(16, 32), b=normal(32, 16))
    target = Target(pinned_shapes=[{"x": (6, 16)}])
    assert ops(rewritten(distinct_rows, model, target)) == ops(model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "sizes"),
    [
        (384, [(12, 305), (17, 215), (23, 159), (8, 457), (13, 281), (29, 126)]),
        (768, [(15, 247), (26, 265), (25, 401), (8, 463), (28, 358)]),
    ],
    ids=["MiniLM", "BERT"],
)
def test_an_encoder_is_right_where_tensorrt_confuses_its_products(width, sizes):
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=width, num_hidden_layers=1, intermediate_size=4 * width
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval().cuda()
    engine = convert(
        model,
        (torch.randint(100, (2, 16), device="cuda"),),
        dynamic_shapes=({0: "batch", 1: "seq"},),
        profiles={"batch": (1, 8, 32), "seq": (2, 128, 512)},
        precision="fp16",
    )
    for size in sizes:
        ids = torch.randint(100, size, device="cuda")
        actual, expected = (each(ids).last_hidden_state for each in (engine, model))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.05)
