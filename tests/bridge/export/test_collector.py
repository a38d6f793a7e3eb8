import contextlib
import gc

import pytest
import torch

import bridge
from models import convert


@pytest.mark.parametrize("width", [4, 5], ids=["converts", "fails"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_conversion_leaves_the_collector_as_it_was(is_enabled, width):
    ending = contextlib.nullcontext() if width == 4 else pytest.raises(bridge.BridgeError)
    (gc.enable if is_enabled else gc.disable)()
    try:
        with ending:
            convert(torch.nn.Linear(4, 4), (torch.randn(2, width),), options={"cache": False})
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
