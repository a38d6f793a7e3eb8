"""torchvision's operators in every mode, and its detectors whole."""

import pytest
import torch
from detection_patterns import _boxes

from models import HAS_GPU, convert, moved
from operator_checks import check

torchvision = pytest.importorskip("torchvision", exc_type=ImportError)
ops, detection = torchvision.ops, torchvision.models.detection


def test_suppression():
    check(
        lambda n: (_boxes(n, 100), torch.rand(n), torch.randint(3, (n,))),
        ({0: "n"},) * 3,
        {"n": (1, 50, 700)},
        plain=lambda boxes, scores, _: ops.nms(boxes, scores, 0.3),
        by_class=lambda boxes, scores, labels: ops.batched_nms(boxes, scores, labels, 0.4),
        best=lambda boxes, scores, labels: ops.batched_nms(boxes, scores, labels, 0.6)[:5],
        none=lambda boxes, scores, _: ops.nms(boxes[scores > 2], scores[scores > 2], 0.5),
    )


def test_pooling_of_regions():
    pyramid = ops.MultiScaleRoIAlign(
        ["fine", "coarse"], 3, 2, canonical_scale=16, canonical_level=2
    )
    modes = {
        f"{ratio} {aligned}": lambda x, boxes, ratio=ratio, aligned=aligned: ops.roi_align(
            x, [boxes, boxes / 2], (2, 3), 0.5, ratio, aligned
        )
        for ratio in (-1, 1, 3)
        for aligned in (False, True)
    }
    check(
        lambda n: (torch.randn(2, 3, 32, 32), _boxes(n, 64)),
        (None, {0: "n"}),
        {"n": (1, 9, 30)},
        pyramid=lambda x, boxes: pyramid(
            {"fine": x, "coarse": x[..., ::2, ::2]}, [boxes, boxes / 3], [(64, 64)] * 2
        ),
        **modes,
    )


def test_a_pyramid_whose_scales_follow_from_dynamic_sizes():
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = ops.MultiScaleRoIAlign(
                ["a", "b"], 3, 2, canonical_scale=16, canonical_level=2
            )

        def forward(self, x, boxes):
            return self.pool({"a": x[..., ::2, ::2], "b": x[..., ::4, ::4]}, [boxes], [x.shape[2:]])

    check(
        lambda h, w: (torch.randn(1, 3, h, w), _boxes(9, 60)),
        ({2: "h", 3: "w"}, None),
        {"h": (32, 40, 64), "w": (32, 48, 64)},
        pooled=Pooled(),
    )


def small(kind):
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    settings = {"num_classes": 5, "min_size": 96, "max_size": 160}
    if kind == "RetinaNet":
        return detection.RetinaNet(backbone, score_thresh=0.0102, **settings).eval()
    return detection.FasterRCNN(backbone, rpn_post_nms_top_n_test=100, **settings).eval()


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
def test_a_detector_converts_whole(kind):
    def images():
        return [torch.rand(3, 60, 80), torch.rand(3, 90, 70)]

    model = small(kind)
    engine = convert(model, (images(),))
    assert engine.report.passed("engine") == HAS_GPU

    given = images()
    with torch.no_grad():
        results = zip(moved(engine(moved(given)), "cpu"), model(given), strict=True)
    for actual, expected in results:
        is_same = (
            (torch.cdist(expected["boxes"], actual["boxes"], p=torch.inf) < 0.5)
            & (expected["labels"][:, None] == actual["labels"])
            & torch.isclose(expected["scores"][:, None], actual["scores"], rtol=1e-2)
        )
        # The scores of a model with random weights nearly tie, and a GPU tips some.
        assert len(is_same) > 10 and is_same.any(1).float().mean() >= (0.8 if HAS_GPU else 0.98)
