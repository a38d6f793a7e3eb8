"""Values that an example seldom holds. Each model is converted on plain ones, then fed these."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

import bridge
from models import HAS_GPU, assert_matches, convert
from operator_checks import Together, check

INF, NAN = math.inf, math.nan


def holds_for(*values, tolerance=0.0, **functions):
    model = Together(functions).eval()
    example = tuple(torch.ones_like(x) for x in values)
    engine = convert(model, example, options={"verify": False, "max_cuda_graphs": 0})
    assert_matches(engine, model, *values, tolerance=tolerance)


def pairs(first, second):
    grids = torch.meshgrid(torch.tensor(first), torch.tensor(second), indexing="ij")
    return [grid.contiguous() for grid in grids]


def test_large_integers_are_exact():
    large = [99_999_999, -99_999_999, 2**40 - 1, 16_777_999, 2**53 + 1, -(2**62) - 1, 0, -1000]
    holds_for(
        *pairs(large, [1000, -1000, 3, -1, 2**33 + 1, 100_000_000]),
        floor=lambda a, b: (a.div(b, rounding_mode="floor"), a.div(1000, rounding_mode="floor")),
        trunc=lambda a, b: (a.div(b, rounding_mode="trunc"), a.div(1000, rounding_mode="trunc")),
        other_spellings=lambda a, b: (torch.divide(a, b, rounding_mode="trunc"), 2**40 // b),
        narrow=lambda a, b: a.int().div(-7, rounding_mode="trunc"),
        rests=lambda a, b: (a % b, a.fmod(b), 10**12 % b),
        sums=lambda a, b: (a.sum(0), a @ b.T, b.prod(1), b.prod()),
        close=lambda a, b: a.isclose(b),
        pooled=lambda a, b: F.avg_pool1d(a[:4], 3, 2, 1),
        mean=lambda a, b: a.scatter_reduce(0, b * 0, a // 16, "mean"),
        shuffled=lambda a, b: F.pixel_shuffle(a.reshape(4, 2, 6), 2),
    )


def test_floor_division_and_remainder_of_floats():
    edges = [0.0, INF, -INF, NAN]
    holds_for(
        *pairs([1.0, -1.0, 6.0, 0.3, 123456.7, *edges], [0.1, -0.1, 3.0, 2 * math.pi, *edges]),
        tolerance=1e-6,
        floor=lambda a, b: (a // b, a.div(b, rounding_mode="floor"), a // 0.1, 1 // b),
        rests=lambda a, b: (a % b, a.fmod(b), a % 0.1, 1 % b, a * 1e20 % 3),
        mixed=lambda a, b: torch.arange(8) // b[:, :1].abs(),
    )


def test_nan_and_infinity():
    rows = [[0.5, NAN, NAN, 0.25, INF, -INF], [-INF, -INF, 0, -2, 1, 1], [3, 1, 2, NAN, 0, INF]]
    holds_for(
        torch.tensor(rows),
        tolerance=1e-5,
        signs=lambda x: (x.sign(), x.sgn(), x.angle(), x.heaviside(x[:, :1] * 0 + 2)),
        logit=lambda x: (x.logit(1e-3), x.logit()),
        pooled=lambda x: (F.max_pool1d(x, 2), F.max_pool2d(x[None], 2, 1, 1)),
        indices=lambda x: F.max_pool2d(x[None], (1, 2), return_indices=True),
        padded=lambda x: F.max_pool1d(x, 3, 1, 1, return_indices=True),
        adaptive=lambda x: F.adaptive_max_pool2d(x[None], 1, return_indices=True),
        diagonal=lambda x: (x.diagonal(3), x.diagonal(-1), x[:, 2:].trace()),
        of_two=lambda x: (x.hypot(x.flip(1)), x.xlogy(x.flip(0).abs()), x.copysign(-1)),
        median=lambda x: x[:, 3:].nanmedian(1).values,
    )


def test_reductions_over_nothing():
    def reduced(x):
        truths = x.any(-1), x.all(-1), x.any()
        return x.mean(-1), x.mean(), x.var(-1), x.std(1, correction=2), x.sum(-1), *truths

    check(
        lambda n: (torch.randn(3, n),),
        ({1: "n"},),
        {"n": (2, 5, 9)},
        at_some_sizes=lambda x: reduced(x[:, 2:]),
        of_all=lambda x: (x[:, 2:].median(), F.mse_loss(x[:, 2:], x[:, 2:] + 1)),
        at_every_size=lambda x: reduced(x[:, :2][:, 2:]),
        by_the_data=lambda x: reduced(x[:, x[0] > 100]),
        matrices=lambda x: (x[:0, :0].det(), x[:0, :0].inverse(), x[:, :0].logsumexp(1)),
    )


def test_pooling_along_a_dynamic_length():
    check(
        lambda batch, n: (torch.randn(batch, 2, n),),
        ({0: "batch", 2: "n"},),
        {"batch": (1, 2, 3), "n": (4, 9, 20)},
        layer=torch.nn.MaxPool1d(3, 2, 1),
        spellings=lambda x: (
            torch.max_pool1d(x, 2, ceil_mode=True),
            F.max_pool1d(x[0], 2, 1, 0, 2),
        ),
        whole=lambda x: F.max_pool1d(x, x.shape[2]),
        indices=lambda x: F.max_pool1d(x, 3, return_indices=True),
        average=torch.nn.AvgPool1d(3, 2, 1),
    )


def test_norms_far_from_zero():
    torch.manual_seed(0)
    x = torch.randn(2, 4, 20_000) + 3000

    def spreads(x):
        narrow = x[..., :64]
        norms = F.group_norm(narrow, 2), F.instance_norm(narrow), F.layer_norm(narrow, [64])
        return x.var(), x.mT.std(1), *norms

    engine = convert(spreads, (x - 3000,), options={"verify": False})
    assert_matches(engine, lambda x: tuple(y.float() for y in spreads(x.double())), x)


def test_a_number_before_a_tensor_of_another_type():
    check(
        lambda n: (torch.randint(1, 5, (n, 1)),),
        ({0: "n"},),
        {"n": (2, 4, 7)},
        numbers=lambda ids: (1.0 - ids, torch.div(2.5, ids), torch.mul(0.5, ids > 2)),
        size=lambda ids: ids.shape[0] / 2 - ids,
        start=lambda ids: torch.arange(9).narrow(0, -ids[0, 0] - 1, 2),
        masks=lambda ids: (
            (ids > 2) ** 2 + (ids > 1).square(),
            ids.ldexp(ids > 2),
            (ids > 2).isnan(),
        ),
        softmax=lambda ids: ids.log_softmax(0, dtype=torch.float32),
        eye=lambda ids: -torch.eye(ids.shape[0], ids.shape[0] + 1, dtype=ids.dtype),
        kept_axes=lambda ids: (ids.expand(-1, 2).squeeze(1), ids.float().norm(keepdim=True)),
    )


def test_a_range_with_a_fractional_step_has_its_length_at_every_size():
    def ranges(x):
        n = x.shape[0]
        return torch.arange(0, n, 0.1), torch.arange(n, 0.5, -0.7), torch.arange(0, n * 0.3, 0.3)

    sizes = {"dynamic_shapes": ({0: "n"},), "profiles": {"n": (1, 4, 120)}}
    engine = convert(ranges, (torch.ones(4),), options={"verify": False}, **sizes)
    for n in range(1, 121, 17 if HAS_GPU else 1):
        assert_matches(engine, ranges, torch.ones(n), tolerance=1e-4)


def test_bessel_functions_and_polynomials():
    names = "airy_ai bessel_y0 bessel_y1 modified_bessel_k0 scaled_modified_bessel_k1".split()
    kinds = [f"chebyshev_polynomial_{kind}" for kind in "tuvw"] + ["shifted_chebyshev_polynomial_v"]
    holds_for(
        *pairs([-7.3, -1, -0.4, 0, 1e-3, 0.9, 1, 1.7, 5.9, 6.1, 30], [-1.0, 0, 1, 2, 3.5, 9]),
        tolerance=1e-2 if HAS_GPU else 2e-4,
        of_one=lambda x, n: {name: getattr(special, name)(x) for name in names},
        of_two=lambda x, n: {name: getattr(special, name)(x, n) for name in kinds},
        zeta=lambda x, n: special.zeta(n.abs() + 1, x),
    )


def test_attention_with_dropout_is_refused():
    def model(x):
        return F.scaled_dot_product_attention(x, x + 1, x, dropout_p=0.5)

    with pytest.raises(bridge.ExportError, match=r"(?s)test_values.py:\d+.*random numbers"):
        convert(model, (torch.randn(1, 2, 4, 8),), options={"verify": False})


def test_log2_of_a_power_of_two_is_whole():
    holds_for(
        torch.tensor([0, -1, INF, 0.3, 7, *(2.0**power for power in range(-60, 60))]),
        tolerance=1e-6,
        plain=torch.log2,
        whole=lambda x: x[5:].log2().long(),
    )
