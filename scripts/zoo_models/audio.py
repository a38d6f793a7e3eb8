"""Models and transforms of torchaudio, with the arguments of its documentation's examples."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from case import Case

from zoo_models.calls import BATCH, Called, Make, on_sequences

_SAMPLES, _FRAMES = (4000, 8000, 16000), (20, 60, 200)


def _made(name: str, *arguments: Any) -> torch.nn.Module:
    from torchaudio import models, transforms

    return (getattr(models, name, None) or getattr(transforms, name))(*arguments)


def _plain(
    name: str, shape: tuple[int | None, ...], span: tuple[int, int, int], *arguments: Any
) -> Case:
    return on_sequences(_made(name, *arguments), shape, span)


def _conformer() -> Case:
    def inputs(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        lengths = torch.randint(length // 2, length + 1, (batch,))
        lengths[0] = length
        return torch.randn(batch, length, 80), lengths

    axes = {0: "batch", 1: "length"}, {0: "batch"}
    return Case(_made("Conformer", 80, 4, 128, 4, 31), inputs, axes, {**BATCH, "length": _FRAMES})


def _wav2vec2() -> Case:
    model = Called(_made("wav2vec2_base"), lambda model, waves: model(waves)[0])
    return on_sequences(model, (None,), _SAMPLES)


MODELS: dict[str, Make] = {
    **{
        name: partial(_plain, name, *rest)
        for name, *rest in (
            ("Resample", (None,), _SAMPLES, 44100, 16000),
            ("MelSpectrogram", (None,), _SAMPLES),
            ("MFCC", (None,), _SAMPLES),
            ("ComputeDeltas", (40, None), _FRAMES),
            ("MuLawEncoding", (None,), _SAMPLES),
            ("Wav2Letter", (1, None), _SAMPLES),
            ("ConvTasNet", (1, None), _SAMPLES),
            ("DeepSpeech", (1, None, 40), _FRAMES, 40),
        )
    },
    "Conformer": _conformer,
    "wav2vec2_base": _wav2vec2,
}
