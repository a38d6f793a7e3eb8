"""Library models whose Python needs more than a trace. They take too long for a CPU."""

import pytest
import torch
import transformers
from torch import nn

from models import assert_matches, convert, moved

pytestmark = pytest.mark.gpu


def test_mamba_scans_at_lengths_that_were_not_traced():
    config = transformers.MambaConfig(
        vocab_size=50, hidden_size=16, state_size=4, num_hidden_layers=2, use_cache=False
    )
    model = transformers.MambaForCausalLM(config).eval()
    sizes = {"dynamic_shapes": ({0: "b", 1: "n"},), "profiles": {"b": (1, 2, 4), "n": (1, 8, 64)}}
    engine = convert(model, (torch.randint(50, (2, 8)),), **sizes)
    for shape in [(1, 1), (3, 2), (2, 38), (4, 63)]:
        assert_matches(engine, model, torch.randint(50, shape))


def test_encodec_pads_by_sizes_that_lie_in_buffers():
    config = transformers.EncodecConfig(
        hidden_size=16, num_filters=4, codebook_size=16, codebook_dim=16
    )
    model = transformers.EncodecModel(config).encoder.eval()
    ranges = {"b": (1, 2, 3), "n": (3200, 8000, 24000)}
    engine = convert(
        model, (torch.randn(2, 1, 8000),), dynamic_shapes=({0: "b", 2: "n"},), profiles=ranges
    )
    for batch, n in [(1, 3201), (3, 12345), (2, 23999)]:
        assert_matches(engine, model, torch.randn(batch, 1, n))


def test_resample_gives_pytorchs_length():
    model = pytest.importorskip("torchaudio").transforms.Resample(44100, 16000)
    ranges = {"b": (1, 2, 3), "n": (100, 8000, 900_000)}
    engine = convert(
        model, (torch.randn(2, 8000),), dynamic_shapes=({0: "b", 1: "n"},), profiles=ranges
    )
    for n in (441, 12345, *(n for n in range(800_000, 800_441) if 160 * n % 441 < 9)):
        assert_matches(engine, model, torch.randn(1, n))


def test_rt_detr_takes_any_image_size():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    widths = ("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim")
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[16, 16, 32],
        decoder_in_channels=[16] * 3,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        decoder_layers=1,
        num_queries=10,
        **dict.fromkeys(widths, 16),
    )
    model = transformers.RTDetrForObjectDetection(config).eval()
    for layer in model.modules():  # With the library's small weights, all queries tie.
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=0.5)
    axes, ranges = {0: "b", 2: "32*h", 3: "32*w"}, {"b": (1, 2, 3), "h": (2, 3, 6), "w": (2, 4, 6)}
    engine = convert(model, (torch.randn(2, 3, 96, 128),), dynamic_shapes=(axes,), profiles=ranges)
    for shape in [(1, 3, 64, 160), (3, 3, 192, 64)]:
        images = torch.randn(shape)
        actual, expected = engine(moved(images)), model(images)
        # Before the choice of queries, in which rounding may tip a near tie.
        for name in ("enc_outputs_class", "enc_outputs_coord_logits"):
            torch.testing.assert_close(actual[name].cpu(), expected[name], rtol=1e-2, atol=1e-2)
        distances = torch.cdist(actual.pred_boxes.cpu(), expected.pred_boxes).amin(-1)
        assert (distances < 1e-2).float().mean() >= 0.9
