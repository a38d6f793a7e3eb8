import gc
import weakref

import numpy as np
import pytest

from bridge import trt


class Owner:
    pass


@pytest.mark.parametrize("is_in_cycle", [False, True])
def test_a_kernel_cache_ends_before_what_made_it(is_in_cycle):
    ended = []

    def part(name):
        # The collector does not track an array, nor TensorRT's objects.
        made = np.empty(0)
        weakref.finalize(made, ended.append, name)
        return made

    owner = Owner()
    owner.engine = part("engine")
    owner.cache = trt.KernelCache(owner.engine, part("config"), part("cache"))
    owner.cycle = owner if is_in_cycle else None
    del owner
    gc.collect()
    assert ended == ["cache", "config", "engine"]
