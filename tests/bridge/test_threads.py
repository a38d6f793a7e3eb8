import gc
import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from models import assert_matches, convert

SEQ = {"dynamic_shapes": ({1: "seq"},), "profiles": {"seq": (2, 8, 9)}}


def process_state():
    return (
        (nn.Module.__call__, nn.Module.__getattr__),
        (torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        (torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled),
        (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision),
        (logging.root.manager.disable, list(warnings.filters), sys.stderr, gc.isenabled()),
    )


def recurrent(width):
    return nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.LSTM(width, 4, batch_first=True))


@pytest.mark.parametrize("is_one_model", [False, True])
def test_threads_convert_at_once_and_leave_the_process_as_it_was(is_one_model):
    models = [recurrent(6)] * 3 if is_one_model else [recurrent(width) for width in (6, 10, 12)]
    before = process_state()

    def one(model):
        return convert(model, (torch.randn(2, 8, 4),), **SEQ, options={"cache": True})

    with ThreadPoolExecutor(3) as pool:
        engines = list(pool.map(one, models))

    assert process_state() == before
    for engine, model in zip(engines, models, strict=True):
        assert model.training and engine.report.passed("graph") and not engine.report.rejected
        assert_matches(engine, model, torch.randn(2, 5, 4))
