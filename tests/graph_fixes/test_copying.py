import itertools

import numpy as np
import pytest

from graph_fixes.copying import contiguous


@pytest.mark.parametrize("shape", [(), (0, 300), (5, 3), (37, 300), (300, 32), (17, 20, 33)])
def test_every_order_of_axes_keeps_its_values(shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    for order in itertools.permutations(range(len(shape))):
        result = contiguous(array.transpose(order))
        assert result.flags.c_contiguous
        np.testing.assert_array_equal(result, array.transpose(order), strict=True)
