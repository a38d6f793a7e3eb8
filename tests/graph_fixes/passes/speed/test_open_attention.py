import numpy as np
import pytest
import torch
import torch.nn.functional as F

from graph_fixes.passes.speed.open_attention import open_attention
from graphs import lines_of, normal, ops, parse, rewritten, run
from models import assert_matches, convert

LOOP = "z = RNN<hidden_size = 1>(step, step, step)"


def attention(call, key_heads=4, beside="", dtype="float16"):
    rank, beside = ("[1, 1, 1, 1]", beside) if beside else ("[1, 1, 1]", "z = Neg(step)")
    return parse(
        f"""
        g ({dtype}[1, 4, seq, 8] q, {dtype}[1, {key_heads}, seq, 8] k, bool[seq, seq] mask,
           {dtype}[seq, seq] bias) => ({dtype}[1, 4, seq, 8] y, float{rank} z) {{
            y = {call}
            {beside}
        }}""",
        23,
        step=np.ones((1, 1, 1), np.float32),
    )


@pytest.mark.parametrize(
    ("call", "key_heads", "beside"),
    [
        ("Attention<scale = 0.5>(q, k, k)", 4, ""),
        ("Attention(q, k, k, mask)", 4, ""),
        ("Attention(q, k, k, bias)", 4, ""),
        ("Attention<is_causal = 1>(q, k, k)", 2, LOOP),
    ],
)
def test_it_gives_the_same(call, key_heads, beside):
    model = attention(call, key_heads, beside)
    result = rewritten(open_attention, model)
    values = {"q": normal(1, 4, 6, 8), "k": normal(1, key_heads, 6, 8), "bias": normal(6, 6)}
    feed = {name: array.astype(np.float16) for name, array in values.items()}
    feed["mask"] = np.eye(6, dtype=bool) | (normal(6, 6) > 0)

    assert "Attention" not in ops(result) and lines_of(result, "Softmax") == [1]
    np.testing.assert_allclose(run(result, feed)[0], run(model, feed)[0], atol=1e-2)


@pytest.mark.parametrize(
    "model",
    [
        attention("Attention<is_causal = 1>(q, k, k)"),
        attention("Attention(q, k, k)", key_heads=2),
        attention("Attention(q, k, k)", dtype="float"),
    ],
    ids=["causal", "grouped", "float32"],
)
def test_the_operator_stays_where_it_is_as_fast(model):
    assert "Attention" in ops(rewritten(open_attention, model))


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("1, 4, seq, 8", ""),
        ("1, heads, seq, 8", ""),
        ("1, seq, 32", ", q_num_heads = 4, kv_num_heads = 4"),
    ],
    ids=["fixed heads", "dynamic heads", "joined heads"],
)
def test_no_form_stays_beside_a_loop(shape, settings, dtype):
    text = f"""g ({dtype}[{shape}] q, {dtype}[{shape}] k, float[seq, 1, 1] x)
                => ({dtype}[{shape}] y, float[seq, 1, 1, 1] z) {{
        y = Attention<is_causal = 1{settings}>(q, k, k)
        z = RNN<hidden_size = 1>(x, step, step)
    }}"""
    model = parse(text, 23, step=np.ones((1, 1, 1), np.float32))
    ranges = {"seq": (1, 6, 12)} | ({"heads": (1, 4, 4)} if "heads" in shape else {})
    sizes, numbers = (1, 6, 32) if settings else (1, 4, 6, 8), "f2" if dtype == "float16" else "f4"
    feed = {"q": normal(*sizes).astype(numbers), "k": normal(*sizes, seed=1).astype(numbers)}
    feed["x"] = normal(6, 1, 1)
    engine = convert(model, (), feed, profiles=ranges)

    assert {"open_attention", "function_bodies"} & {each.name for each in engine.report.passes}
    np.testing.assert_allclose(engine.run(list(feed.values()))[0], run(model, feed)[0], atol=1e-2)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(128, 384), torch.nn.Linear(128, 128)

    def forward(self, x, keep):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, keep[:, None, None])
        return x + self.out(heads.transpose(1, 2).flatten(2))


def test_rows_that_are_masked_whole_stay_right():
    model, axes = Block(), {0: "batch", 1: "seq"}
    engine = convert(
        model,
        (torch.randn(2, 5, 128), torch.ones(2, 5, dtype=torch.bool)),
        dynamic_shapes=(axes, axes),
        profiles={"batch": (1, 2, 4), "seq": (1, 5, 200)},
        precision="fp16",
    )
    assert {"packed_heads", "late_row_mask"} <= {record.name for record in engine.report.passes}
    # Left padding that is longer than one tile of the kernel, and a row with nothing.
    keep = torch.arange(200) >= torch.tensor([[0], [150], [200]])
    for _ in range(3):
        assert_matches(engine, model, torch.randn(3, 200, 128), keep)
