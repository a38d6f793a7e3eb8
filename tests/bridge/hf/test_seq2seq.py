import functools
import shutil

import pytest
import torch
import transformers

import bridge
import bridge.hf
from generating import assert_same_tokens, make_seq2seq, padding, prompts, sources
from models import BACKEND, HAS_GPU

# With no GPU, the pretrained T5 and Whisper stand for theirs.
NAMES = ["bart", "trocr", *(["t5", "whisper"] * HAS_GPU)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    @torch.random.fork_rng(devices=[])
    def get(name):
        model, folder = make_seq2seq(name), tmp_path_factory.mktemp(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("bridge.hf.export._SHORTEST_WINDOW", 16)
            patch.setattr("bridge.hf.export._SHORTEST_SOURCE", 8)
            sizes = {"max_batch": 4, "max_source_length": 30, "max_length": 40}
            options = bridge.Options(buckets=None if HAS_GPU else False)
            bridge.hf.export_seq2seq(model, **sizes, output_dir=folder, options=options)
        return model, bridge.hf.load_seq2seq(folder, BACKEND)

    return get


@pytest.mark.parametrize("lengths", [(1,), (9, 1, 4), (3, 30, 17, 16)])
@pytest.mark.parametrize("name", NAMES)
def test_greedy_tokens_are_pytorchs(exported, name, lengths):
    assert_same_tokens(*exported(name), sources(name, *lengths), max_new_tokens=22)


@pytest.mark.parametrize("settings", [{"num_beams": 2}, {"do_sample": True, "top_k": 5}])
@pytest.mark.parametrize("name", NAMES)
def test_other_searches(exported, name, settings):
    assert_same_tokens(*exported(name), sources(name, 5, 3), max_new_tokens=18, **settings)


@pytest.mark.parametrize("lengths", [(1,), (9, 1, 4), (3, 30)])
@pytest.mark.parametrize("name", NAMES)
def test_spare_rows_and_places_change_nothing(exported, name, lengths):
    model, lm = exported(name)
    with padding(lm):
        assert_same_tokens(model, lm, sources(name, *lengths), max_new_tokens=22)


def test_a_prompt_for_the_decoder(exported):
    inputs = {**sources("bart", 6, 2), "decoder_input_ids": prompts(18, 18)["input_ids"]}
    assert_same_tokens(*exported("bart"), inputs, max_new_tokens=8)


def test_a_processor_may_call_the_model_between_the_steps_of_a_beam_search(exported):
    (model, lm), other = exported("bart"), sources("bart", 4)

    def calling(input_ids, scores):
        lm(**other, decoder_input_ids=input_ids[:1, :1])
        return scores

    settings = {"num_beams": 2, "max_new_tokens": 6, "logits_processor": [calling]}
    assert_same_tokens(model, lm, sources("bart", 6, 2), **settings)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
def test_the_encoder_runs_once_a_request(exported, settings):
    lm, calls = exported("bart")[1], []
    with lm.encoder.register_forward_hook(lambda *_: calls.append(None)):
        tokens = lm.generate(**sources("bart", 5), min_new_tokens=6, max_new_tokens=6, **settings)
    assert tokens.shape == (1, 7) and len(calls) == 1


@pytest.mark.parametrize(
    ("name", "lengths", "settings", "words"),
    [
        ("bart", (31,), {}, "max_source_length=30"),
        ("bart", (3,), {"max_new_tokens": 40}, "max_length=40"),
        ("bart", (3,) * 5, {}, "max_batch=4"),
        ("bart", (3, 3), {"num_beams": 3}, "max_batch=4"),
        ("bart", (3,), {"input_ids": torch.zeros(1, 0, dtype=torch.int64)}, "a token at least"),
        ("bart", (3,), {"input_ids": torch.tensor([[3, 4, 200]])}, "token id outside"),
        ("bart", (3,), {"cache_implementation": "offloaded"}, "cache_implementation"),
        ("bart", (3,), {"past_key_values": transformers.DynamicCache()}, "cache|past_key"),
        ("bart", (3,), {"encoder_outputs": (torch.zeros(1, 3, 32),)}, "get_encoder"),
        ("trocr", (1,), {"pixel_values": torch.zeros(1, 3, 20, 20)}, "3, 16, 16"),
    ],
)
def test_refused_calls_leave_the_model_usable(exported, name, lengths, settings, words):
    model, lm = exported(name)
    with pytest.raises(bridge.CallError, match=words):
        lm.generate(**{**sources(name, *lengths), "max_new_tokens": 3, **settings})
    assert_same_tokens(model, lm, sources(name, 3), max_new_tokens=3)


def test_refused_exports_and_loads(exported):
    model, lm = exported("bart")
    with pytest.raises(bridge.UsageError, match="48 positions"):
        bridge.hf.export_seq2seq(model, max_source_length=49)
    with pytest.raises(bridge.UsageError, match="not a tokenizer"):
        bridge.hf.export_seq2seq(model, tokenizer="facebook/bart-base")
    with pytest.raises(bridge.UsageError, match="export_seq2seq takes"):
        bridge.hf.export_causal_lm(model)
    with pytest.raises(bridge.UsageError, match="with its head"):
        bridge.hf.export_seq2seq(model.model)
    with pytest.raises(bridge.BundleError, match="load_seq2seq"):
        bridge.hf.load_causal_lm(lm.engine.path, BACKEND)
    with pytest.raises(bridge.BundleError, match="not written by export_seq2seq"):
        bridge.hf.load_seq2seq(lm.engine.path / "encoder", BACKEND)


def test_verify_and_rebuild_cover_the_encoder(exported, tmp_path):
    model, lm = exported("trocr")
    folder = shutil.copytree(lm.engine.path, tmp_path / "bundle")
    (folder / "encoder" / "model.plan").write_bytes(b"")
    with pytest.raises(bridge.BundleError, match="onnx-bridge rebuild"):
        bridge.hf.load_seq2seq(folder, BACKEND)
    bridge.rebuild_bundle(folder)
    report = bridge.verify_bundle(folder, BACKEND, record=True)
    assert {"window" in check.sizes for check in report.checks} == {True, False}
    again = bridge.hf.load_seq2seq(folder, BACKEND)
    assert_same_tokens(model, again, sources("trocr", 1), max_new_tokens=5)
