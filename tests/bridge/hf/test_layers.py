import pytest
import torch
import transformers

import bridge
import bridge.hf
from bridge.export import repeats
from generating import LAYERS, SHARED, assert_same_tokens, prompts, sources
from models import BACKEND, HAS_GPU

OPTIONS = bridge.Options(backend=BACKEND, buckets=None if HAS_GPU else False, cache=False)


@pytest.fixture
def copied(monkeypatch):
    """The layers whose nodes are copies."""
    found, copy = [], repeats._copied

    def noting(marker, *others):
        found.append(marker.attrs["module"].removeprefix("lm."))
        return copy(marker, *others)

    monkeypatch.setattr(repeats, "_copied", noting)
    return found


def gpt2(**settings):
    torch.manual_seed(0)
    sizes = {"n_layer": 5, "n_embd": 16, "n_head": 2, "initializer_range": 0.3}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **SHARED, **settings))


def exported(model):
    lm = bridge.hf.export_causal_lm(model.eval(), max_length=24, options=OPTIONS)
    torch.manual_seed(0)
    assert_same_tokens(model, lm, prompts(5), max_new_tokens=8)
    return lm


def test_a_layer_with_another_setting_is_traced_itself(copied):
    model = gpt2()
    model.transformer.h[3].ln_1.eps = 0.5
    lm = exported(model)
    graph = (lm.engine.path / "model.onnx").read_bytes()
    assert copied == ["transformer.h.2", "transformer.h.4"]
    assert b'"module": "lm.transformer.h.4.mlp.c_fc"' in graph
    assert not any("forward" in vars(layer) for layer in model.transformer.h)
    assert [layer.attn.layer_idx for layer in model.transformer.h] == list(range(5))


def test_a_layer_that_reads_its_number_stands_for_no_other(copied):
    class Numbered(torch.nn.Module):
        def forward(self, x):
            return -x if self.layer_idx == 3 else x

    model = gpt2()
    for number, layer in enumerate(model.transformer.h):
        layer.mlp.dropout = Numbered()
        layer.mlp.dropout.layer_idx = number
    exported(model)
    assert not copied


@pytest.mark.slow
def test_an_encoder_and_its_cross_attention_repeat_too(copied):
    torch.manual_seed(0)
    sizes = LAYERS | {"encoder_layers": 4, "decoder_layers": 4, "max_position_embeddings": 24}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, **SHARED))
    lm = bridge.hf.export_seq2seq(model.eval(), options=OPTIONS)
    assert copied == [f"model.{side}.layers.{n}" for side in ("encoder", "decoder") for n in (2, 3)]
    assert_same_tokens(model, lm, sources("bart", 7), max_new_tokens=8)
