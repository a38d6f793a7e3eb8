"""transformers architectures with small random configurations, called as their users call them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import transformers

from bridge.nesting import open_container
from models import convert, moved


@dataclass(frozen=True)
class Inputs:
    make: Callable[..., dict]
    axes: dict
    ranges: dict


def _text(batch, seq):
    lengths = torch.randint(1, seq + 1, (batch, 1))
    lengths[0] = seq
    mask = (torch.arange(seq) < lengths).long()
    return {"input_ids": torch.randint(5, 100, (batch, seq)), "attention_mask": mask}


def _left_padded(batch, seq):
    return {name: tensor.flip(1) for name, tensor in _text(batch, seq).items()}


def _pair(batch, seq, target):
    return {**_text(batch, seq), "decoder_input_ids": torch.randint(5, 100, (batch, target))}


def _images(batch, height=32, width=32):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def _speech(batch, target):
    ids = torch.randint(5, 100, (batch, target))
    return {"input_features": torch.randn(batch, 8, 40), "decoder_input_ids": ids}


BATCH, ROWS, TOKENS = {"batch": (1, 2, 4)}, {0: "batch"}, {0: "batch", 1: "seq"}
TARGET = {"decoder_input_ids": {0: "batch", 1: "target"}}
TEXT = Inputs(_text, {"input_ids": TOKENS, "attention_mask": TOKENS}, {**BATCH, "seq": (1, 9, 40)})
PROMPTS = Inputs(_left_padded, TEXT.axes, TEXT.ranges)
PAIRS = Inputs(_pair, {**TEXT.axes, **TARGET}, {**TEXT.ranges, "target": (1, 5, 20)})
IMAGES = Inputs(_images, {"pixel_values": ROWS}, BATCH)
SIZED_IMAGES = Inputs(
    _images,
    {"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    {**BATCH, "height": (32, 48, 96), "width": (32, 64, 80)},
)
WAVES = Inputs(
    lambda batch, samples: {"input_values": torch.randn(batch, samples)},
    {"input_values": {0: "batch", 1: "samples"}},
    {**BATCH, "samples": (400, 800, 2000)},
)
SPECTRA = Inputs(
    lambda batch: {"input_values": torch.randn(batch, 32, 32)}, {"input_values": ROWS}, BATCH
)
SPEECH = Inputs(_speech, {"input_features": ROWS, **TARGET}, {**BATCH, "target": (1, 5, 20)})
CAPTIONS = Inputs(
    lambda batch, seq, images: {**_text(batch, seq), **_images(images)},
    {**TEXT.axes, "pixel_values": {0: "images"}},
    {**TEXT.ranges, "images": (1, 3, 5)},
)

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BLOCKS = {**SMALL, "intermediate_size": 48}
IDS = {"vocab_size": 100, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
ENCODER = {**BLOCKS, **IDS, "max_position_embeddings": 64}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
T5 = {**IDS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
BOTH = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
} | {"d_model": 32}
BART = {**BOTH, **IDS, "max_position_embeddings": 64, "decoder_start_token_id": 2}
VIT = {**BLOCKS, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
WAV2VEC = {
    **BLOCKS,
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
BACKBONE = {"model_type": "resnet", "embedding_size": 8, "out_features": ["stage2"], **STAGES}
DETR = {**BOTH, "num_queries": 5, "backbone_config": BACKBONE}


def _group(head, inputs, **configs):
    return {name: (head, inputs, config) for name, config in configs.items()}


# Model type -> the Auto class, the inputs, and the configuration.
ARCHITECTURES = {
    **_group(
        "AutoModel",
        TEXT,
        bert=ENCODER,
        roberta=ENCODER,
        distilbert={**ENCODER, "hidden_dim": 48},
        albert={**ENCODER, "embedding_size": 16},
        electra={**ENCODER, "embedding_size": 16},
        mpnet=ENCODER,
        roformer=ENCODER,
        convbert={**ENCODER, "embedding_size": 32},
        xlnet={"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 48},
        modernbert={**ENCODER, "local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
        **{"deberta-v2": {**ENCODER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}},
    ),
    **_group(
        "AutoModelForCausalLM",
        PROMPTS,
        gpt2=ENCODER,
        gptj={**ENCODER, "rotary_dim": 4},
        gpt_neox=ENCODER,
        opt={**ENCODER, "ffn_dim": 48, "word_embed_proj_dim": 32},
        bloom={**SMALL, **IDS},
        falcon={**SMALL, **IDS},
        llama=DECODER,
        mistral={**DECODER, "sliding_window": 8},
        qwen2=DECODER,
        qwen3=DECODER,
        gemma2={**DECODER, "sliding_window": 8},
        phi3=DECODER,
        mixtral={**EXPERTS, "num_local_experts": 4},
        qwen2_moe={**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
        olmoe={**EXPERTS, "num_experts": 4},
        gpt_oss={**EXPERTS, "num_local_experts": 4, "sliding_window": 8},
    ),
    **_group("AutoModelForSeq2SeqLM", PAIRS, t5=T5, bart=BART, marian=BART, pegasus=BART),
    **_group(
        "AutoModelForImageClassification",
        IMAGES,
        vit=VIT,
        beit={**VIT, "use_relative_position_bias": True},
        swin={
            "image_size": 32,
            "embed_dim": 16,
            "depths": [2, 1],
            "num_heads": [2, 4],
            "window_size": 4,
        },
    ),
    **_group(
        "AutoModel",
        SIZED_IMAGES,
        resnet={**STAGES, "embedding_size": 8},
        regnet={**STAGES, "embedding_size": 8, "groups_width": 8},
        convnext={**STAGES, "num_stages": 2},
        poolformer={**STAGES, "num_encoder_blocks": 2},
        mobilenet_v1={"depth_multiplier": 0.25, "initializer_range": 0.3},
        segformer={**STAGES, "num_encoder_blocks": 2},
        dinov2=VIT,
    ),
    **_group("AutoModel", IMAGES, deit=VIT),
    **_group("AutoModelForObjectDetection", SIZED_IMAGES, detr=DETR),
    **_group("AutoModel", CAPTIONS, clip={"text_config": ENCODER, "vision_config": VIT}),
    **_group("AutoModelForCTC", WAVES, wav2vec2=WAV2VEC, hubert=WAV2VEC, wavlm=WAV2VEC),
    **_group(
        "AutoModelForAudioClassification",
        SPECTRA,
        **{"audio-spectrogram-transformer": {**BLOCKS, "max_length": 32, "num_mel_bins": 32}},
    ),
    **_group(
        "AutoModelForSpeechSeq2Seq",
        SPEECH,
        whisper={**BOTH, **IDS, "num_mel_bins": 8, "max_source_positions": 20},
    ),
}


def make_model(name):
    head, _, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    return getattr(transformers, head).from_config(config).eval()


def check(name):
    """Convert it, and compare it with PyTorch at sizes and on values that are new to it."""
    model, inputs = make_model(name), ARCHITECTURES[name][1]
    example = inputs.make(**{size: span[1] for size, span in inputs.ranges.items()})
    engine = convert(model, kwargs=example, dynamic_shapes=inputs.axes, profiles=inputs.ranges)
    assert engine.report.passed("graph")
    for pick in (min, lambda span: span[1] + 1, max):
        call = inputs.make(**{size: pick(span) for size, span in inputs.ranges.items()})
        with torch.no_grad():
            assert_same_outputs(engine(**moved(call)), model(**call))


def assert_same_outputs(actual, expected, tolerance=1e-2):
    """Every tensor, by the model's own names, within a share of that tensor's largest value."""
    if isinstance(expected, torch.Tensor):
        scale = float(expected.abs().max()) if expected.numel() else 0.0
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance * scale)
    elif opened := open_container(expected):
        for key, item in opened[1].items():
            is_item = isinstance(actual, Mapping | tuple | list)
            assert_same_outputs(actual[key] if is_item else getattr(actual, key), item, tolerance)
    else:
        assert actual == expected
