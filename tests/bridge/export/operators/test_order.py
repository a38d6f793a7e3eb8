import math

import torch

from operator_checks import check

AXES, RANGES = ({0: "rows", 1: "n"},), {"rows": (1, 3, 4), "n": (2, 7, 40)}


def with_ties(rows, n):
    return (torch.randint(-3, 4, (rows, n)).float(),)


def with_nan(rows, n):
    x = torch.randn(rows, n)
    x[0, n // 2] = math.nan
    return (x,)


def test_order_statistics_with_ties():
    check(
        with_ties,
        AXES,
        RANGES,
        stable=lambda x: x.argsort(dim=1, descending=True, stable=True),
        median=lambda x: (x.median(), x.median(0, keepdim=True).values, x.long().median(1).values),
        mode=lambda x: x.mode(1).values,
        histogram=lambda x: (x.histc(6, -2.5, 3.5), x.histc(1)),
        extremes=lambda x: (*x.cummax(1), *x.long().cummin(0)),
        members=lambda x: (torch.isin(x + 2, x[0]), torch.isin(x, x[:, 0], invert=True)),
    )


def test_order_statistics_with_nan():
    check(
        with_nan,
        AXES,
        RANGES,
        medians=lambda x: (*x.median(1), *x.nanmedian(1), *x.kthvalue(2)),
        quantiles=lambda x: x.quantile(torch.tensor([0, 0.3, 1]), 1, keepdim=True),
        other_quantiles=lambda x: [
            torch.nanquantile(x, 0.4, interpolation=way) for way in ("nearest", "midpoint")
        ],
        extremes=lambda x: tuple(x.cummax(1)),
    )


def test_searching_and_scans():
    check(
        with_ties,
        AXES,
        RANGES,
        per_row=lambda x: [
            torch.searchsorted(x.sort().values, x + 1, side=side) for side in ("left", "right")
        ],
        sorter=lambda x: torch.searchsorted(x[0], 0.5, sorter=x[0].argsort(), out_int32=True),
        buckets=lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.5, 2]), right=True),
        product=lambda x: ((x / 2).cumprod(1), x.int().cumprod(0)),
        far_apart=lambda x: (x * 100).logcumsumexp(1),
    )
