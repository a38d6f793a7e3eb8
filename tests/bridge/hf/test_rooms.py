import json
import re
import shutil

import pytest
import torch
import transformers

import bridge
import bridge.hf
from bridge import trt
from bridge.bundle import Manifest
from bridge.hf import choosing, planning
from bridge.hf.rooms import Room, Rooms
from generating import SHARED, assert_same_tokens, prompts
from models import BACKEND, DEVICE, convert

ROOMS = Rooms.of({"batch": (1, 8), "seq": (1, 256), "window": (256, 8192)})


def test_a_long_prompt_is_read_in_larger_pieces():
    assert [ROOMS.piece(8, window) for window in ROOMS.windows] == [64, 256, 256, 256]


def test_a_bundle_keeps_the_pieces_that_it_has_plans_for():
    stored = [Room(8, seq, window) for window in ROOMS.windows for seq in (1, 64)]
    rooms = ROOMS.as_stored(room.sizes for room in stored).all()
    assert [room for room in rooms if room.batch == 8] == stored


@pytest.mark.parametrize("vocabulary", [2**16 + 1, 128256])
def test_the_first_of_the_largest_scores_is_chosen(vocabulary):
    scores = torch.randn(4, vocabulary, device=DEVICE).half()
    scores[0, [700, 701, 60000]], scores[1, -1], scores[2] = 9, 9, -torch.inf
    choosing.write_largest(scores, chosen := torch.empty(4, dtype=torch.int64, device=DEVICE))
    assert chosen.tolist() == [700, vocabulary - 1, 0, int(scores[3].argmax())]


def llama():
    """Its cache is large enough to be written in place, and its weights to be shared."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 128}
    config = transformers.LlamaConfig(
        num_attention_heads=4, initializer_range=0.06, **sizes, **SHARED
    )
    return transformers.LlamaForCausalLM(config).eval()


def assert_same_logits(model, lm, inputs):
    """After each new token, against PyTorch on the whole text."""
    settings = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 10}
    result, mask = lm.generate(**inputs, max_new_tokens=10, **settings), inputs["attention_mask"]
    mask = torch.nn.functional.pad(mask, (0, 10), value=1)
    expected = model(result.sequences, mask).logits[:, -11:-1]
    torch.testing.assert_close(torch.stack(result.logits, 1), expected, atol=0.03, rtol=0)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    model, folder = llama(), tmp_path_factory.mktemp("llama")
    bridge.hf.export_causal_lm(
        model, max_batch=4, max_length=256, precision="fp16", output_dir=folder
    )
    return model, folder


def test_a_step_writes_its_cache_in_place(stored):
    model, folder = stored
    plans = {Room(**plan.room): folder / plan.file for plan in Manifest.read(folder).buckets.plans}
    writing = [room for room, path in plans.items() if b"past_3.written" in path.read_bytes()]
    assert writing == [Room(4, 1, 256)] * trt.library(trt.choose()).quirks.writes_in_place
    # A plan lists its kernels with their arguments. This one reads no copy of the keys.
    reading = rb'name=_gemv_mha[^\n]*"past_2.written'
    assert all(re.search(reading, plans[room].read_bytes()) for room in writing)
    lm = bridge.hf.load_causal_lm(folder, BACKEND)
    assert len(plans) == len(lm._decoder.rooms.all())
    for lengths in [(9, 1, 4, 30), (2, 2)]:
        assert_same_logits(model, lm, prompts(*lengths))


def test_another_model_with_such_a_cache_keeps_its_inputs(tmp_path):
    def attend(q, new, past_keys, past_values, start):
        offsets = torch.arange(past_keys.shape[2], device=q.device) - start
        spread = new.index_select(2, offsets.clamp(0, new.shape[2] - 1))
        caches = (
            torch.where(offsets[:, None] < 0, own, spread) for own in (past_keys, past_values)
        )
        return torch.nn.functional.scaled_dot_product_attention(q, *caches)

    example = [torch.randn(2, 4, length, 128).half() for length in (1, 1, 512, 512)]
    convert(
        attend,
        (*example, torch.tensor([5])),
        dynamic_shapes=(*[{0: "batch"}] * 4, None),
        profiles={"batch": (1, 2, 2)},
        output_dir=tmp_path,
        options={"buckets": {"batch": [2]}},
    )
    plans = [tmp_path / plan.file for plan in Manifest.read(tmp_path).buckets.plans]
    assert plans and not any(b".written" in path.read_bytes() for path in plans)


def test_no_plan_holds_the_weights_and_a_rebuild_keeps_it_so(stored, tmp_path):
    model, folder = stored
    bridge.rebuild_bundle(folder, tmp_path)
    for own in (folder, tmp_path):
        manifest = Manifest.read(own)
        assert json.loads((own / "manifest.json").read_text())["format_version"] == 2
        assert len(manifest.plans[0].weights) >= 8
        assert manifest.plans[0].weights.items() <= manifest.buckets.weights.items()
    lm = bridge.hf.load_causal_lm(tmp_path, BACKEND)
    assert_same_logits(model, lm, prompts(5))


@pytest.mark.gpu
def test_the_plan_of_the_whole_range_runs_after_its_bundle_is_gone(stored, tmp_path):
    model, folder = stored
    lm = bridge.hf.load_causal_lm(shutil.copytree(folder, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    lm._decoder.calls.clear()
    assert_same_logits(model, lm, prompts(9, 4))


@pytest.mark.gpu
def test_a_plan_that_fails_its_check_is_left_out_alone(monkeypatch, tmp_path):
    def judged(stage, case, outputs, tolerance, judge=planning._judged):
        is_spoiled = Room(**case.sizes) == Room(2, 1, 32)
        return judge(stage, case, [each + is_spoiled for each in outputs], tolerance)

    monkeypatch.setattr(planning, "_judged", judged)
    lm = bridge.hf.export_causal_lm(llama(), max_batch=2, max_length=32, output_dir=tmp_path)
    assert "left out: the check at batch=2, seq=1, window=32" in str(lm.report)
    assert len(Manifest.read(tmp_path).buckets.plans) == 3
    assert_same_tokens(llama(), bridge.hf.load_causal_lm(tmp_path), prompts(3, 4), max_new_tokens=6)
