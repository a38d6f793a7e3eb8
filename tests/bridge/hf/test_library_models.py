import pytest
import torch
import transformers

import bridge
from architectures import TEXT, TOKENS, assert_same_outputs, check, make_model
from models import BACKEND, convert, moved


def encoding(batch, seq):
    return transformers.BatchEncoding(TEXT.make(batch, seq))


@pytest.mark.parametrize("name", ["mixtral", "dinov2", "xlnet"])
@pytest.mark.slow
def test_architecture(name):
    """scripts/architectures runs them all."""
    check(name)


def test_a_batch_encoding_goes_in_and_names_come_out(tmp_path):
    model, settings = make_model("bert"), {"inputs_embeds": None, "output_hidden_states": True}
    convert(
        model,
        encoding(2, 9),
        settings,
        dynamic_shapes=TEXT.axes,
        profiles=TEXT.ranges,
        output_dir=tmp_path,
    )
    assert not any(module._forward_hooks for module in model.modules())
    call = encoding(3, 5)
    out = bridge.load(tmp_path, BACKEND)(**moved(dict(call)), **settings)
    with torch.no_grad():
        expected = model(**call, **settings)
    assert_same_outputs(out, expected)
    assert list(out) == list(expected)
    assert out.pooler_output is out["pooler_output"] is out[1]
    assert out.attentions is None
    assert out.past_key_values is None
    with pytest.raises(AttributeError, match="last_hidden_state"):
        _ = out.logits


def test_a_dict_that_is_the_one_argument_stays_one():
    engine = convert(lambda features: features["x"] + 1, {"x": torch.ones(2)})
    assert engine({"x": torch.ones(2)}).tolist() == [2, 2]


def test_a_cache_comes_out_and_goes_back_in(tmp_path):
    model, ids = make_model("gpt2"), torch.randint(5, 100, (2, 8))
    with torch.no_grad():
        expected = model(ids).logits
        cache = model(ids[:, :4]).past_key_values
    past = {2: "past"}
    convert(
        model,
        (ids[:, 4:6], cache),
        dynamic_shapes=(TOKENS, {"layers": [{"keys": past, "values": past}] * 2}),
        profiles={"batch": 2, "seq": (1, 2, 4), "past": (1, 4, 16)},
        output_dir=tmp_path,
    )
    assert cache.get_seq_length() == 4
    engine = bridge.load(tmp_path, BACKEND)
    for start, end in ((4, 7), (7, 8)):
        out = engine(ids[:, start:end], cache)
        cache = out.past_key_values
        assert cache.layers[1].keys.shape == (2, 4, end, 8)
        assert_same_outputs(out.logits, expected[:, start:end])
