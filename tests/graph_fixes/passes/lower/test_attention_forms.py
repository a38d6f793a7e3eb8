import numpy as np
import pytest

from graph_fixes.passes.lower.attention_forms import attention_forms
from graphs import normal, ops, parse
from mending import left_alone, mended

HEADS = "float[1,2,n,8] q, float[1,2,n,8] k, float[1,2,n,8] v"


def heads(n):
    return {name: normal(1, 2, n, 8, seed=ord(name)) for name in "qkv"}


@pytest.mark.parametrize("dtype", ["float", "bool"])
def test_a_mask_beside_the_causal_flag(dtype):
    text = f"""g ({HEADS}, {dtype}[n,n] mask) => (float[1,2,n,8] y) {{
        y = Attention<is_causal=1>(q, k, v, mask) }}"""
    masks = [normal(n, n) + np.eye(n, dtype=np.float32) * 5 for n in (4, 1)]
    feeds = [heads(len(m)) | {"mask": m > 0 if dtype == "bool" else m} for m in masks]
    assert "Attention" in ops(mended(attention_forms, parse(text, 23), *feeds, n=(1, 4, 6)))


def test_a_past():
    text = f"""g ({HEADS}, float[1,2,p,8] pk, float[1,2,p,8] pv)
        => (float[1,2,n,8] y, float[1,2,t,8] keys, float[1,2,t,8] values) {{
        y, keys, values = Attention<is_causal=1>(q, k, v, , pk, pv) }}"""
    feeds = [
        heads(n) | {"pk": normal(1, 2, p, 8), "pv": normal(1, 2, p, 8)} for n, p in ((3, 2), (1, 5))
    ]
    result = mended(attention_forms, parse(text, 23), *feeds, n=(1, 3, 6), p=(1, 2, 6))
    assert "Attention" in ops(result)


def test_the_causal_flag_alone_is_left():
    text = f"g ({HEADS}) => (float[1,2,n,8] y) {{ y = Attention<is_causal=1>(q, k, v) }}"
    assert left_alone(attention_forms, text, 23)
