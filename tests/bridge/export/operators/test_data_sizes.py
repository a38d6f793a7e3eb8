import torch

from operator_checks import check


def check_ids(**functions):
    check(lambda n: (torch.randint(0, 4, (n, 2)),), ({0: "n"},), {"n": (1, 6, 20)}, **functions)


def test_unique():
    check_ids(
        flat=lambda x: torch.unique(x, return_inverse=True, return_counts=True),
        rows=lambda x: x.unique(dim=0, return_inverse=True, return_counts=True),
        consecutive=lambda x: (x / 2).unique_consecutive(return_counts=True),
    )


def test_repeats_and_counts():
    check_ids(
        repeated=lambda x: x.repeat_interleave(x[:, 0], dim=0),
        indices=lambda x: torch.repeat_interleave(x[:, 1]),
        by_a_size=lambda x: x.repeat_interleave(x.shape[0], -1),
        counts=lambda x: (x[:, 0].bincount(minlength=2), x[:, 0].bincount(x[:, 1] / 2)),
        selected=lambda x: x.masked_select(x[:, :1] > 1),
        classes=lambda x: torch.nn.functional.one_hot(x[0]),
        first_five=lambda x: torch.nonzero_static(x, size=5),
    )
