"""One engine, used hard and used wrongly. scripts/benchmarks/soak.py is the long run."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bundles import converted
from models import BACKEND, DEVICE, HAS_GPU, assert_matches, convert

THREADS = 8


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x, gate):
        y = self.down(self.up(x).relu()) * gate[..., None]
        return y, y.sum(1)


@functools.cache
def gated(buckets):
    torch.manual_seed(0)
    model = Gated().eval()
    axes = {0: "batch", 1: "seq"}
    return model, converted(
        f"gated-{buckets}",
        model,
        call(2, 5),
        dynamic_shapes=(axes, axes),
        profiles=[{"batch": (0, 2, 8), "seq": (0, 5, 24)}, {"batch": 4, "seq": 8}],
        options={"buckets": buckets},
    )


def call(batch, seq):
    return torch.randn(batch, seq, 16), torch.rand(batch, seq)


@pytest.fixture(params=[False, True] if HAS_GPU else [False], ids="buckets={}".format)
def engine(request):
    with bridge.load(gated(request.param)[1], BACKEND) as loaded:
        yield loaded


def assert_right(outputs, inputs):
    with torch.no_grad():
        expected = gated(False)[0](
            *(torch.as_tensor(np.array(x.tolist(), np.float32)).view(x.shape) for x in inputs)
        )
    outputs = [torch.as_tensor(output).cpu() for output in outputs]
    torch.testing.assert_close(outputs, list(expected), rtol=1e-2, atol=1e-2)


def test_threads_and_streams_get_their_own_results(engine):
    def work(thread):
        chooser = random.Random(thread)
        sizes = [
            chooser.choice([(4, 8), (1, 3), (chooser.randint(1, 8), chooser.randint(1, 24))])
            for _ in range(60)
        ]
        calls = [call(*size) for size in sizes]
        if thread % 2 or not HAS_GPU:
            return [(engine(*(x.numpy() for x in inputs)), inputs) for inputs in calls]
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [(engine(*(x.cuda() for x in inputs)), inputs) for inputs in calls]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(THREADS) as pool:
        for results in list(pool.map(work, range(THREADS))):
            for outputs, inputs in results:
                assert_right(outputs, inputs)


@pytest.mark.gpu
def test_call_waits_for_its_streams_earlier_work(engine):
    """The inputs are written behind a long kernel, on two streams in turn."""
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(8):
        inputs = [x.cuda() for x in call(4, 8)]
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(20_000_000 if turn % 2 else 1)
            results.append((engine(*(x.clone() for x in inputs)), inputs))
    torch.cuda.synchronize()
    for outputs, inputs in results:
        assert_right(outputs, inputs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, gate: (x.double(), gate), "x has type float64"),
        (lambda x, gate: (x[0], gate), "x has 2 axes"),
        (lambda x, gate: (x[..., :15], gate), "x has size 15 on axis 2"),
        (lambda x, gate: (x, gate[:, :4]), "gate has size 4 on axis 1"),
        (lambda x, gate: (x.repeat(5, 1, 1), gate.repeat(5, 1)), "takes 0 to 8"),
        (lambda x, gate: (x,), "gate is missing"),
        (lambda x, gate: (x, gate, gate), "Too many arguments"),
        (lambda x, gate: (x, gate.tolist()), "gate is a list"),
        (lambda x, gate: (x, None), "gate is a NoneType"),
        (lambda x, gate: (x, gate.cpu().numpy()), "gate is a NumPy array"),
        pytest.param(lambda x, gate: (x, gate.cpu()), "gate is on cpu", marks=pytest.mark.gpu),
    ],
)
def test_wrong_call_gets_a_clear_error_and_leaves_the_engine_usable(engine, spoil, message):
    inputs = [x.to(DEVICE) for x in call(2, 5)]
    engine(*inputs)
    with pytest.raises(bridge.CallError, match=message):
        engine(*spoil(*inputs))
    assert_right(engine(*inputs), inputs)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "needs gradient": lambda x: x.clone().requires_grad_(),
    "lazily negated": lambda x: torch._neg_view(x),
    "numpy, Fortran order": lambda x: np.asfortranarray(x.cpu().numpy()),
    "numpy, reversed": lambda x: x.cpu().numpy()[::-1],
    "numpy, misaligned and read-only": lambda x: np.frombuffer(
        b"\0" + x.cpu().numpy().tobytes(), np.float32, offset=1
    ).reshape(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(3, 5), (4, 8)])
def test_any_memory_layout_gives_right_results(engine, layout, sizes):
    # Often enough to reach a CUDA graph.
    for _ in range(4):
        inputs = [LAYOUTS[layout](x.to(DEVICE)) for x in call(*sizes)]
        assert_right(engine(*inputs), inputs)


@pytest.mark.parametrize("sizes", [(0, 5), (3, 0), (0, 0)])
def test_empty_tensors_give_right_results(engine, sizes):
    for _ in range(4):
        assert_matches(engine, gated(False)[0], *call(*sizes))
        inputs = [x.numpy() for x in call(*sizes)]
        assert_right(engine(*inputs), inputs)
    assert_matches(engine, gated(False)[0], *call(2, 5))


def test_close_during_calls_ends_each_with_a_result_or_an_error(engine):
    inputs, busy = [x.numpy() for x in call(4, 8)], threading.Barrier(THREADS + 1, timeout=60)

    def work():
        outputs = engine(*inputs)
        busy.wait()
        with pytest.raises(bridge.RunError, match="closed"):
            for _ in range(1_000_000):
                outputs = engine(*inputs)
        return outputs

    with ThreadPoolExecutor(THREADS) as pool:
        futures = [pool.submit(work) for _ in range(THREADS)]
        busy.wait()
        engine.close()
        for future in futures:
            assert_right(future.result(60), inputs)


@pytest.mark.gpu
def test_every_gpu_can_be_chosen():
    count = torch.cuda.device_count()
    for index in range(count):
        inputs = [x.to(f"cuda:{index}") for x in call(2, 5)]
        with bridge.load(gated(False)[1], device=index) as engine:
            outputs = engine(*inputs)
        assert (outputs[0].device.index, torch.cuda.current_device()) == (index, 0)
        assert_right(outputs, inputs)
    with pytest.raises(bridge.BridgeError, match=f"no GPU {count}"):
        bridge.load(gated(False)[1], device=count)


@pytest.mark.gpu
@pytest.mark.alone
def test_close_frees_the_gpu_memory(tmp_path):
    def used():
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return (total - free) >> 20

    x = np.ones((8, 8192), np.float32)
    convert(nn.Linear(8192, 8192), (torch.from_numpy(x),), output_dir=tmp_path).close()
    before = used()
    with bridge.load(tmp_path) as engine:
        for _ in range(4):
            engine(x)
        assert used() - before >= 250
    assert used() - before < 16
