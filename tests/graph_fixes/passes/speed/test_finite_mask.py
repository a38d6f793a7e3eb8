import math

import pytest
import torch
import torch.nn.functional as F

from models import assert_matches, convert


@pytest.mark.parametrize(("fill", "is_dropped"), [(-1e4, True), (-math.inf, False)])
def test_only_a_finite_mask_goes_without_the_care_for_empty_rows(fill, is_dropped):
    table = torch.randn(9, 2)

    def model(x, places, is_token):
        bias = F.embedding(places, table).permute(0, 3, 1, 2)
        return F.scaled_dot_product_attention(x, x, x, torch.where(is_token, bias, fill))

    is_token = torch.ones(1, 1, 40, 40, dtype=torch.bool).tril(-1)
    is_token[..., 0, 0] = is_dropped
    inputs = torch.randn(1, 2, 40, 64), torch.randint(9, (1, 40, 40)), is_token
    engine = convert(model, inputs)

    assert ("finite_mask" in [each.name for each in engine.report.passes]) == is_dropped
    assert_matches(engine, model, *inputs)
