"""Models of torchvision and timm."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from case import Case

from zoo_models.calls import BATCH, Called, Make, on_images, on_sequences


def _torchvision(name: str, **settings: Any) -> torch.nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **settings)


def _classifier(name: str, side: int | None = None) -> Case:
    return on_images(_torchvision(name), side)


def _segmenter(name: str) -> Case:
    return on_images(_torchvision(name, weights_backbone=None))


def _video(name: str) -> Case:
    return on_sequences(_torchvision(name), (3, None, 112, 112), (4, 8, 16))


def _detector(name: str) -> Case:
    return Case(
        Called(_torchvision(name, weights_backbone=None), lambda model, image: model([image])),
        lambda height, width: (torch.rand(3, height, width),),
        ({1: "height", 2: "width"},),
        {"height": (360, 480, 640), "width": (360, 600, 640)},
    )


def _flow(name: str) -> Case:
    return Case(
        Called(_torchvision(name), lambda model, first, second: model(first, second)[-1]),
        lambda batch: tuple(torch.rand(2, batch, 3, 128, 160)),
        ({0: "batch"}, {0: "batch"}),
        BATCH,
    )


def _timm(name: str, side: int | None = None) -> Case:
    import timm

    return on_images(timm.create_model(name), side)


TORCHVISION: dict[str, Make] = {
    name: partial(make, name)
    for make, names in (
        (_classifier, "resnet18 resnext50_32x4d densenet121 squeezenet1_1 mobilenet_v3_small"),
        (_classifier, "shufflenet_v2_x1_0 efficientnet_b0 regnet_y_400mf convnext_tiny googlenet"),
        (partial(_classifier, side=224), "vit_b_32 swin_t"),
        (_segmenter, "lraspp_mobilenet_v3_large fcn_resnet50"),
        (_video, "r2plus1d_18"),
        (_flow, "raft_small"),
        (_detector, "fasterrcnn_resnet50_fpn retinanet_resnet50_fpn"),
    )
    for name in names.split()
}
TIMM: dict[str, Make] = {
    name: partial(_timm, name, side)
    for side, names in (
        (None, "ghostnet_100 repvgg_a0 res2net50_26w_4s nf_resnet26 poolformer_s12 pvt_v2_b0"),
        (None, "edgenext_xx_small xcit_nano_12_p16_224"),
        (224, "deit_tiny_patch16_224 mixer_s32_224 levit_128s"),
        (256, "mobilevit_xxs"),
    )
    for name in names.split()
}
