import torch
import torch.nn.functional as F

from operator_checks import check, written

ALL = slice(None)
AXES = ({0: "batch", 1: "n"}, {0: "n"}, {0: "k"})
RANGES = {"batch": (1, 2, 4), "n": (2, 5, 9), "k": (1, 4, 12)}


def inputs(batch, n, k):
    return torch.randn(batch, n, 3), torch.rand(n) > 0.5, torch.randint(0, n, (k,))


def spread(x, ids):
    return ids[None, :, None].expand(x.shape[0], -1, 3), x[:, ids].cos() + ids[:, None] % 3


def test_writes_through_masks():
    check(
        inputs,
        AXES,
        RANGES,
        inner=lambda x, mask, ids: written(x, (ALL, mask), x[:, :1] * 2),
        with_integer=lambda x, mask, ids: written(x, (ALL, mask, 2), -3.0),
        last=lambda x, mask, ids: written(x, (..., x[0, 0] > 0), 1),
        two_axes=lambda x, mask, ids: written(x, (ALL, x[0] > 0), x[:, 0, :1]),
        rows=lambda x, mask, ids: written(x, x[..., 0] > 0, x[0, 0]),
        added=lambda x, mask, ids: x.index_put([x > 0], torch.tensor(2.0), accumulate=True),
        scattered=lambda x, mask, ids: x.masked_scatter(mask[:, None], x.flip(0)),
        listed=lambda x, mask, ids: written(x, (ALL, torch.arange(x.shape[1]) < 2), x[:, -2:]),
    )


def test_writes_of_selected_values():
    check(
        inputs,
        AXES,
        RANGES,
        inner=lambda x, mask, ids: written(x, (ALL, mask), x[:, mask].sin()),
        with_tensor=lambda x, mask, ids: written(x, (ALL, mask, ids[:1] % 3), 5.0),
        selected=lambda x, mask, ids: x.masked_scatter(x > 0, x.masked_select(x > 0) * 2),
    )


def test_writes_through_indices():
    check(
        inputs,
        AXES,
        RANGES,
        inner=lambda x, mask, ids: written(x, (ALL, ids), x[:, ids] * 2),
        negative=lambda x, mask, ids: written(x, (ALL, -1 - ids), 7.0),
        pair=lambda x, mask, ids: written(x, (ALL, ids[:, None], ids % 3), x[:, :1, :1]),
        apart=lambda x, mask, ids: written(x, (ids * 0, ALL, ids % 3), x[0, :, 0]),
        added=lambda x, mask, ids: x.index_add(1, ids, x[:, ids], alpha=2),
        put=lambda x, mask, ids: x.put(ids, ids.float(), accumulate=True),
        filled=lambda x, mask, ids: x.index_fill(1, ids, 4),
        larger_source=lambda x, mask, ids: x.scatter_add(1, ids[None, :, None], x[:, ids]),
    )


def test_indexed_reductions():
    def reduction(name, own):
        return lambda x, mask, ids: x.scatter_reduce(1, *spread(x, ids), name, include_self=own)

    check(
        inputs,
        AXES,
        RANGES,
        **{
            f"{name}_{own}": reduction(name, own)
            for name in ("sum", "prod", "mean", "amax", "amin")
            for own in (True, False)
        },
        by_index=lambda x, mask, ids: x.index_reduce(1, ids, x[:, ids] + 1, "mean"),
    )


def test_embedding_bags():
    weight = torch.randn(9, 4)

    def bags(**settings):
        return lambda ids, offsets: F.embedding_bag(ids, weight, offsets, **settings)

    def ragged(n, count):
        offsets = torch.randint(0, n + 1, (count,)).sort().values
        offsets[0], offsets[-1] = 0, n
        return torch.randint(0, 9, (n,)), offsets

    check(
        ragged,
        ({0: "n"}, {0: "count"}),
        {"n": (1, 8, 20), "count": (2, 4, 7)},
        mean=bags(padding_idx=2),
        max=bags(mode="max", include_last_offset=True),
        weighted=lambda ids, offsets: F.embedding_bag(
            ids, weight, offsets, mode="sum", per_sample_weights=ids / 3
        ),
        rows=lambda ids, offsets: F.embedding_bag(ids[None], weight, mode="max", padding_idx=-1),
        shortened=lambda ids, offsets: F.embedding(ids, weight.clone(), max_norm=1.0),
    )
