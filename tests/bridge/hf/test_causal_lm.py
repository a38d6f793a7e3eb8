import copy
import functools
import random

import pytest
import torch
import transformers

import bridge
import bridge.hf
from bridge.bundle import Manifest
from bridge.hf import plans
from generating import assert_same_tokens, padding, prompts
from models import BACKEND, DEVICE, HAS_GPU

MAX_BATCH, MAX_LENGTH = 4, 48
# Weights this large make the next token depend on the whole context.
SHARED = {"vocab_size": 200, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 64},
    "llama": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 6},
}


def make_model(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, eos_token_id=2, **SHARED, **CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    # The prompts that a test draws next must not depend on whether it was the first to ask.
    @functools.cache
    @torch.random.fork_rng(devices=[])
    def get(name):
        model, folder = make_model(name), tmp_path_factory.mktemp(name)
        model.generation_config.repetition_penalty = 1.1
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("bridge.hf.export._LONGEST_PIECE", 16)
            patch.setattr("bridge.hf.export._SHORTEST_WINDOW", 16)
            # Without a GPU, plans of fixed shapes only take time. One model shows they build.
            options = bridge.Options(buckets=None if HAS_GPU or name == "llama" else False)
            sizes = {"max_batch": MAX_BATCH, "max_length": MAX_LENGTH}
            bridge.hf.export_causal_lm(model, **sizes, output_dir=folder, options=options)
        return model, bridge.hf.load_causal_lm(folder, BACKEND)

    return get


@pytest.mark.parametrize("lengths", [(7,), (1,), (1, 1), (9, 1, 4), (3, 35, 17, 16)])
@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_tokens_are_pytorchs(exported, name, lengths):
    # With these prompts the best token always leads by 0.014. TF32 can tip a lead of 0.002.
    torch.manual_seed(720)
    assert_same_tokens(*exported(name), prompts(*lengths), max_new_tokens=12)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 5, "num_return_sequences": 2},
        {"do_sample": True, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.5},
        {"min_new_tokens": 4, "suppress_tokens": list(range(3, 190)), "eos_token_id": [191, 195]},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
)
def test_other_searches(exported, settings):
    assert_same_tokens(*exported("llama"), prompts(5, 3), max_new_tokens=8, **settings)


@pytest.mark.skipif(HAS_GPU, reason="TF32 may tip a near tie")
@pytest.mark.parametrize("name", CONFIGS)
def test_padded_steps_give_the_same_after_every_length_of_prompt(exported, name):
    (model, lm), draw = exported(name), random.Random(0)
    for length in range(1, MAX_LENGTH):
        others = [draw.randint(1, length) for _ in range(draw.randrange(MAX_BATCH))]
        settings = {"max_new_tokens": min(draw.randint(1, 6), MAX_LENGTH - length)}
        settings["num_beams"] = draw.randint(1, MAX_BATCH // (1 + len(others)))
        with padding(lm):
            assert_same_tokens(model, lm, prompts(length, *others), **settings)


@pytest.mark.parametrize(("known", "added"), [(3, 2), (9, 5), (15, 20), (36, 8)])
def test_a_cache_is_continued_by_a_padded_piece(exported, known, added):
    (model, lm), ids = exported("llama"), prompts(known + added)["input_ids"]
    with padding(lm), torch.no_grad():
        logits = lm(ids[:, known:], past_key_values=lm(ids[:, :known]).past_key_values).logits
        torch.testing.assert_close(logits, model(ids).logits[:, -1:], atol=2e-2, rtol=0)


def test_a_step_is_given_only_the_window_that_its_tokens_need(exported):
    lm = exported("llama")[1]
    for new, window in ((4, 16), (20, MAX_LENGTH)):
        lm.generate(**prompts(5), max_new_tokens=new, min_new_tokens=new)
        assert lm._decoder._room.window == window


def test_greedy_search_and_sampling_go_without_transformers_loop(exported):
    lm, calls = exported("llama")[1], []
    with lm.register_forward_hook(lambda *_: calls.append(None)):
        lm.generate(**prompts(5), max_new_tokens=4)
        lm.generate(**prompts(5), max_new_tokens=4, do_sample=True, top_p=0.9, temperature=0.5)
        assert not calls
        lm.generate(**prompts(5), max_new_tokens=4, no_repeat_ngram_size=2)
    assert calls


def test_right_padding_and_the_last_position(exported):
    assert_same_tokens(*exported("gpt2"), prompts(6, 3, left=False), max_new_tokens=5)
    assert_same_tokens(*exported("gpt2"), prompts(40), max_new_tokens=MAX_LENGTH - 40)


def test_streamer_and_stopping_criteria(exported):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    def at_nine(input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 9)

    streamer = Streamer()
    tokens = exported("gpt2")[1].generate(
        **prompts(4), max_new_tokens=20, streamer=streamer, stopping_criteria=[at_nine]
    )
    assert tokens.shape == (1, 9)
    assert torch.cat([part.flatten() for part in streamer[:-1]]).tolist() == tokens[0].tolist()


def test_a_returned_cache_continues_until_another_prompt_replaces_it(exported):
    model, lm = exported("llama")
    first = lm.generate(**prompts(5), max_new_tokens=4, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], dim=1)
    settings = {"attention_mask": torch.ones_like(longer), "max_new_tokens": 6}
    continued = lm.generate(longer, past_key_values=first.past_key_values, **settings)
    assert continued.tolist() == model.generate(longer, **settings).tolist()

    lm.generate(**prompts(3), max_new_tokens=2)
    with pytest.raises(bridge.CallError, match="latest call"):
        lm.generate(longer, past_key_values=first.past_key_values, **settings)


@pytest.mark.parametrize(
    ("lengths", "settings", "words"),
    [
        ((40,), {"max_new_tokens": 9}, "max_length=48"),
        ((49,), {}, "max_length=48"),
        ((2,) * 5, {}, "max_batch=4"),
        ((2, 2), {"num_beams": 3}, "max_batch=4"),
        ((2,), {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ((2,), {"penalty_alpha": 0.5, "top_k": 4}, "contrastive search"),
        ((2,), {"output_hidden_states": True, "return_dict_in_generate": True}, "hidden_states"),
        ((2,), {"guidance_scale": 2.0}, "guidance_scale"),
        ((2,), {"cache_implementation": "quantized"}, "cache_implementation"),
        ((2,), {"inputs_embeds": torch.zeros(1, 2, 64)}, "inputs_embeds"),
        ((2,), {"input_ids": torch.tensor([[3, 200]])}, "token id outside"),
        ((2,), {"input_ids": torch.zeros(1, 0, dtype=torch.int64)}, "a token at least"),
        ((2,), {"input_ids": [[3, 4]]}, "return_tensors"),
        ((2,), {"past_key_values": transformers.DynamicCache()}, "cache"),
    ],
)
def test_refused_calls_leave_the_model_usable(exported, lengths, settings, words):
    model, lm = exported("gpt2")
    with pytest.raises(bridge.CallError, match=words):
        lm.generate(**{**prompts(*lengths), "max_new_tokens": 3, **settings})
    assert_same_tokens(model, lm, prompts(3), max_new_tokens=3)


def test_weights_are_stored_once(exported):
    model, lm = exported("llama")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert len(list(lm.engine.path.glob("*.plan"))) == 1
    # A product that TF32 is too coarse for holds its weight in three parts.
    names = [node.line.module[3:] for node in lm.engine.report.kept_float32]
    # The projections of keys and values are one product with that of the queries.
    names += [
        name.replace("q_proj", x)
        for name in names
        if "q_proj" in name
        for x in ("k_proj", "v_proj")
    ]
    split = map(model.get_submodule, names)
    weights += 2 * sum(layer.weight.nbytes for layer in split if isinstance(layer, torch.nn.Linear))
    assert sum(file.stat().st_size for file in lm.engine.path.glob("model.onnx*")) < 1.3 * weights


def test_every_room_has_a_plan_that_was_checked(exported):
    lm = exported("llama")[1]
    rooms = lm._decoder.rooms
    assert list(plans.files_of(Manifest.read(lm.engine.path), rooms)) == rooms.all()
    assert lm.report.passed("buckets" if HAS_GPU else "padding")


def test_refused_exports():
    model = make_model("gpt2")
    with pytest.raises(bridge.UsageError, match="64 positions"):
        bridge.hf.export_causal_lm(model, max_length=65)
    with pytest.raises(bridge.UsageError, match="max_batch is 0"):
        bridge.hf.export_causal_lm(model, max_batch=0, max_length=8)
    with pytest.raises(bridge.UsageError, match="AutoModelForCausalLM"):
        bridge.hf.export_causal_lm(model.transformer)
    sizes = {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "window_size": 30}
    local = transformers.GPTNeoConfig(attention_types=[[["local"], 1]], **sizes, **SHARED)
    with pytest.raises(bridge.ExportError, match="other logits"):
        bridge.hf.export_causal_lm(transformers.GPTNeoForCausalLM(local), max_length=64)
    mamba = transformers.MambaConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(bridge.ExportError, match="key-value cache"):
        bridge.hf.export_causal_lm(transformers.MambaForCausalLM(mamba))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_no_gpu_names_the_other_backend(exported):
    lm = bridge.hf.load_causal_lm(exported("gpt2")[1].engine.path)
    with pytest.raises(bridge.RunError, match='backend="onnxruntime"'):
        lm.generate(**prompts(3), max_new_tokens=2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_decode_is_a_cuda_graph(exported, name):
    model, lm = exported(name)
    # With these prompts the best token always leads by 0.03. TF32 can tip a lead of 0.002.
    torch.manual_seed(120)
    inputs = {key: value.to(DEVICE) for key, value in prompts(6, 2, 4).items()}
    assert_same_tokens(copy.deepcopy(model).to(DEVICE), lm, inputs, max_new_tokens=30)
    calls = lm._decoder.calls
    assert list(calls) == lm._decoder.rooms.all()
    assert all(call.graph is not None for call in calls.values())
