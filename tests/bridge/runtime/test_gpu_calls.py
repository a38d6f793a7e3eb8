import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import bridge
from models import assert_matches, convert

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model():
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return convert(
        model,
        (torch.randn(4, 16),),
        dynamic_shapes=({0: "batch"},),
        profiles=[{"batch": (1, 4, 64)}, {"batch": 48}],
        output_dir=tmp_path_factory.mktemp("bundle"),
    ).path


def test_a_repeated_shape_is_replayed_and_outputs_stay_the_callers(model, folder):
    engine = bridge.load(folder)
    inputs = [torch.randn(3, 16) for _ in range(5)]
    outputs, counts = [], []
    for x in inputs:
        outputs.append(engine(x.cuda()))
        counts.append(engine.backend.graph_count)

    assert counts == [1, 2, 2, 2, 2]
    for x, y in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(y.cpu(), model(x).detach(), rtol=1e-2, atol=1e-2)


def test_a_pinned_shape_is_captured_at_load(model, folder):
    engine = bridge.load(folder)
    assert engine.backend.graph_count == 1
    assert_matches(engine, model, torch.randn(48, 16))
    assert engine.backend.graph_count == 1


def test_graphs_are_bounded_and_a_frequent_shape_takes_over(model, folder):
    engine = bridge.load(folder, max_cuda_graphs=2)
    for batch in [1, 2, 3, 4, 5] * 3 + [7] * 60:
        assert_matches(engine, model, torch.randn(batch, 16))
    assert len(engine.backend.lanes[0].replays) == 2
    assert ((7, 16),) in engine.backend.lanes[0].replays


def test_the_call_is_queued_on_the_callers_stream(model, folder):
    engine, source = bridge.load(folder), torch.randn(4, 16)
    on_gpu = source.cuda()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        x = torch.zeros_like(on_gpu)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            y = engine(x.copy_(on_gpu)).cpu()
        torch.testing.assert_close(y, model(source).detach(), rtol=1e-2, atol=1e-2)


def test_a_replay_does_not_wait_for_the_gpu(folder):
    engine, x = bridge.load(folder), torch.randn(4, 16, device="cuda")
    for _ in range(3):
        engine(x)
    torch.cuda._sleep(500_000_000)
    engine(x)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.cuda])
def test_answers_in_kind(model, folder, kind):
    engine, x = bridge.load(folder), torch.randn(5, 16)
    for _ in range(3):
        y = engine(kind(x))
        assert (type(y), str(y.device)) == (type(kind(x)), str(kind(x).device))
        np.testing.assert_allclose(torch.as_tensor(y).cpu(), model(x).detach(), 1e-2, 1e-2)


def test_bind_runs_on_the_callers_own_tensors(model, folder):
    x, y = torch.empty(6, 16, device="cuda"), torch.empty(6, 8, device="cuda")
    call = bridge.load(folder).bind([x], [y])
    for _ in range(3):
        source = torch.randn(6, 16)
        x.copy_(source)
        call.launch()
        torch.testing.assert_close(y.cpu(), model(source).detach(), rtol=1e-2, atol=1e-2)
    assert call.graph is not None


def test_a_loop_runs_without_a_graph():
    lstm = torch.nn.LSTM(4, 8)
    shapes = {"dynamic_shapes": ({0: "seq"},), "profiles": {"seq": (1, 5, 20)}}
    engine = convert(lstm, (torch.randn(5, 2, 4),), **shapes)
    for _ in range(4):
        assert_matches(engine, lstm, torch.randn(7, 2, 4))


def test_a_model_on_the_gpu_converts_and_stays_there():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.LSTM(8, 16, batch_first=True)

        def forward(self, x):
            self.rnn.flatten_parameters()
            y = self.rnn(x)[0].unflatten(-1, (2, 8)).transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(y, y, y) + y

    model, x = Model().cuda().half(), torch.randn(2, 5, 8).cuda().half()
    engine = convert(model, (x,), dynamic_shapes=({1: "seq"},), profiles={"seq": (1, 5, 9)})

    assert all(parameter.is_cuda for parameter in model.parameters())
    torch.testing.assert_close(engine(x), model(x).detach(), rtol=1e-2, atol=1e-2)


def test_contexts_are_renewed_and_the_callers_cores_stay_as_they_were(model, folder):
    engine, cores = bridge.load(folder, max_cuda_graphs=0), os.sched_getaffinity(0)
    for batch in [*range(1, 41)] * 250:
        engine(np.ones((batch, 16), np.float32))
    assert_matches(engine, model, torch.randn(7, 16))
    assert os.sched_getaffinity(0) == cores


def test_a_profiles_opt_is_captured_at_once(folder):
    engine = bridge.load(folder)
    engine(torch.randn(4, 16, device="cuda"))
    assert engine.backend.graph_count == 2


@pytest.mark.parametrize("ending", ["engine.close()", "del engine", "pass"])
def test_a_process_ends_cleanly_whenever_its_engine_goes(folder, ending):
    script = f"""
import sys, numpy, bridge
engine = bridge.load(sys.argv[1])
for batch in [4, 48, *range(1, 13)]:
    engine(numpy.ones((batch, 16), numpy.float32))
{ending}
"""
    assert exit_status(script, folder) == 0


def test_engines_come_and_go_while_another_is_called(folder):
    script = """
import itertools, sys, numpy, bridge
from concurrent.futures import ThreadPoolExecutor

def come_and_go():
    for turn in range(40):
        engine = bridge.load(sys.argv[1])
        assert numpy.allclose(engine(x[:4]), expected[:4], atol=1e-2)
        if turn % 2:
            engine.close()

steady = bridge.load(sys.argv[1], max_cuda_graphs=0)
x = numpy.random.default_rng(0).random((40, 16), numpy.float32)
expected = steady(x)
with ThreadPoolExecutor(2) as pool:
    others = [pool.submit(come_and_go) for _ in range(2)]
    for batch in itertools.cycle(range(1, 41)):
        assert numpy.allclose(steady(x[:batch]), expected[:batch], atol=1e-2)
        if all(other.done() for other in others):
            break
for other in others:
    other.result()
"""
    assert exit_status(script, folder) == 0


def exit_status(script, folder):
    # The C library then spoils what is freed, so that a later use of it shows.
    environment = {**os.environ, "MALLOC_PERTURB_": "165"}
    command = [sys.executable, "-c", script, folder]
    return subprocess.run(command, env=environment, timeout=120).returncode
