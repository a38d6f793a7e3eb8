import numpy as np
import pytest

from graph_fixes.passes.speed.joined_projections import joined_projections
from graphs import changed_by, fixed, normal, ops, parse


def projections(values="MatMul(x, wv)", rotation="Neg(k2)", rest="Identity(heads)"):
    text = f"""g (float[n, seq, 8] x) => (float[n, 4, seq, 2] y) {{
        v0 = {values}
        q0 = MatMul(x, wq)
        k0 = MatMul(x, wk)
        biased = Add(q0, bias)
        q1 = Reshape(biased, four)
        k1 = Reshape(k0, two)
        v1 = Reshape(v0, two)
        q2 = Transpose<perm = [0, 2, 1, 3]>(q1)
        k2 = Transpose<perm = [0, 2, 1, 3]>(k1)
        v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
        k3 = {rotation}
        heads = Attention(q2, k3, v2)
        gate = MatMul(heads, wg)
        up = MatMul(heads, wu)
        opened = Tanh(gate)
        y = {rest}
    }}"""
    weights = {"wq": normal(8, 8), "wk": normal(8, 4, seed=1), "wv": normal(8, 4, seed=2)}
    weights |= {"wg": normal(2, 2, seed=3), "wu": normal(2, 2, seed=4)}
    heads = {"four": np.int64([0, 0, 4, 2]), "two": np.int64([0, 0, 2, 2])}
    return parse(text, 23, bias=normal(8), **weights, **heads)


def test_three_projections_become_one():
    feeds = [{"x": normal(*shape)} for shape in [(1, 1, 8), (2, 5, 8)]]
    assert ops(fixed(projections(), *feeds, tolerance=1e-4)).count("MatMul") == 1


@pytest.mark.parametrize(("rest", "products"), [("Mul(opened, up)", 2), ("Add(opened, up)", 3)])
def test_a_gate_is_joined_with_what_it_gates(rest, products):
    result = fixed(projections(rest=rest), {"x": normal(2, 5, 8)}, tolerance=1e-4)
    assert ops(result).count("MatMul") == products


@pytest.mark.parametrize(
    "settings",
    [{"rotation": "Identity(k2)"}, {"values": 'Einsum<equation = "nsc,cd->nsd">(x, wv)'}],
)
def test_others_are_left_alone(settings):
    assert not changed_by(joined_projections, projections(**settings, rest="Mul(opened, up)"))
