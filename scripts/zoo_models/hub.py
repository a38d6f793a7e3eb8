"""Models of transformers, each with its default configuration unless it says why not."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from case import Case

from zoo_models.calls import BATCH, Called, Make, on_images, on_sequences


def _made(name: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def _tokens(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return torch.randint(5, 1000, (batch, length)), (torch.arange(length) < lengths).long()


def _text(name: str, **settings: Any) -> Case:
    model = Called(_made(name, **settings), lambda m, ids, mask: m(ids, attention_mask=mask)[0])
    axes = {0: "batch", 1: "length"}
    return Case(model, _tokens, (axes, axes), {**BATCH, "length": (4, 12, 64)})


def _image(name: str, side: int | None = None) -> Case:
    return on_images(Called(_made(name), lambda model, pixels: model(pixels)[0]), side)


def _rt_detr() -> Case:
    """With the library's weights the signal fades, and all queries tie to the last bit."""
    detector = _made("RTDetrForObjectDetection")
    for layer in detector.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return on_images(Called(detector, lambda model, pixels: model(pixels)[:2]), 640)


def _encodec() -> Case:
    return on_sequences(_made("EncodecModel").encoder, (1, None), (2000, 6000, 24000))


def _whisper() -> Case:
    model = Called(_made("WhisperModel").encoder, lambda model, spectra: model(spectra)[0])
    return Case(model, lambda batch: (torch.randn(batch, 80, 3000),), ({0: "batch"},), BATCH)


MODELS: dict[str, Make] = {
    **{
        name: partial(_text, name)
        for name in "DistilBertModel ElectraModel MPNetModel T5EncoderModel CLIPTextModel".split()
    },
    **{name: partial(_text, name, use_cache=False) for name in ("GPT2Model", "MambaModel")},
    # At the size of mamba-130m. The default magnifies the last bit of its input to 0.006.
    "Mamba130m": partial(
        _text, "MambaModel", use_cache=False, num_hidden_layers=24, initializer_range=0.02
    ),
    "SegformerForSemanticSegmentation": partial(_image, "SegformerForSemanticSegmentation"),
    "MobileNetV2Model": partial(_image, "MobileNetV2Model"),
    "CLIPVisionModel": partial(_image, "CLIPVisionModel", 224),
    "RTDetrForObjectDetection": _rt_detr,
    "EncodecEncoder": _encodec,
    "WhisperEncoder": _whisper,
}
