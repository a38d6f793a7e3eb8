"""Small random models that generate, and inputs for them."""

import contextlib

import torch
import transformers

from models import HAS_GPU

# Weights this large make the next token depend on the whole context.
SHARED = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    "d_model": 32,
    **{f"{side}_layers": count for side, count in (("encoder", 1), ("decoder", 2))},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "decoder_start_token_id": 1,
    "init_std": 0.3,
}


def make_seq2seq(name):
    torch.manual_seed(0)
    if name == "t5":
        config = transformers.T5Config(
            d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2, **SHARED
        )
        config.decoder_start_token_id, config.initializer_factor = 0, 2.0
        return transformers.T5ForConditionalGeneration(config).eval()
    if name == "bart":
        config = transformers.BartConfig(max_position_embeddings=48, **LAYERS, **SHARED)
        return transformers.BartForConditionalGeneration(config).eval()
    if name == "whisper":
        sizes = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 48}
        config = transformers.WhisperConfig(begin_suppress_tokens=[2], **sizes, **LAYERS, **SHARED)
        return transformers.WhisperForConditionalGeneration(config).eval()
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    encoder = transformers.ViTConfig(hidden_size=24, image_size=16, patch_size=4, **sizes)
    own = {key: value for key, value in LAYERS.items() if not key.startswith("encoder")}
    decoder = transformers.TrOCRConfig(max_position_embeddings=48, **own, **SHARED)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(decoder_start_token_id=1, pad_token_id=0, eos_token_id=2)
    return model


def prompts(*lengths, left=True):
    places, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = (places >= max(lengths) - ends if left else places < ends).long()
    return {"input_ids": torch.randint(3, 200, mask.shape) * mask, "attention_mask": mask}


def sources(name, *lengths):
    """One for each length, which only text has."""
    if name == "whisper":
        return {"input_features": torch.randn(len(lengths), 8, 40)}
    if name == "trocr":
        return {"pixel_values": torch.randn(len(lengths), 3, 16, 16)}
    return prompts(*lengths, left=False)


@contextlib.contextmanager
def padding(lm):
    """Every step is rounded up to its room, as on a GPU."""
    before, lm._decoder.is_padding = lm._decoder.is_padding, True
    try:
        yield
    finally:
        lm._decoder.is_padding = before


def assert_same_tokens(model, lm, inputs, **settings):
    torch.manual_seed(1)
    expected = model.generate(**inputs, **settings)
    torch.manual_seed(1)
    actual = lm.generate(**inputs, **settings)
    is_greedy = not settings.keys() & {"num_beams", "do_sample"}
    if HAS_GPU and is_greedy and actual.tolist() != expected.tolist():
        right = model.generate(
            **inputs, **settings, return_dict_in_generate=True, output_scores=True
        )
        _assert_only_ties_differ(actual.cpu(), right.sequences, torch.stack(right.scores, 1))
    else:
        assert actual.tolist() == expected.tolist()


def _assert_only_ties_differ(actual, expected, scores):
    """TF32 may tip a row where PyTorch's best two agree to about three digits."""
    start = expected.shape[1] - scores.shape[1]
    for found, right, own in zip(actual[:, start:], expected[:, start:], scores, strict=True):
        for token, best, step in zip(found, right, own, strict=False):
            if token != best:
                assert step[best] - step[token] < 3e-3 * step[best].abs()
                break
