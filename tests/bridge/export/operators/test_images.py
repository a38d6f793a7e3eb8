import pytest
import torch
import torch.nn.functional as F

from operator_checks import check

AXES = ({0: "batch", 2: "h", 3: "w"},)
RANGES = {"batch": (1, 2, 3), "h": (4, 9, 14), "w": (5, 12, 17)}


def check_images(**functions):
    check(lambda batch, h, w: (torch.randn(batch, 2, h, w),), AXES, RANGES, **functions)


def unpooled(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=x.shape[2:])


def folded(x, *settings):
    return F.fold(F.unfold(x, *settings).tanh(), x.shape[2:], *settings)


def per_sample(convolution, x, **settings):
    kernels = x[:, :, :3, :2].flatten(0, 1)[:, None].expand(-1, 2, -1, -1)
    return convolution(x.flatten(0, 1)[None], kernels, groups=x.shape[0], **settings)


@pytest.mark.slow
def test_pooling():
    check_images(
        average=lambda x: F.adaptive_avg_pool2d(x, (3, 7)).view(x.shape[0], -1),
        one_axis=lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
        volume=lambda x: F.adaptive_avg_pool3d(x, 3),
        largest=lambda x: F.adaptive_max_pool2d(x.round(), (3, 2), return_indices=True),
        largest_of_all=lambda x: F.adaptive_max_pool2d(x, 1),
        line=lambda x: F.adaptive_max_pool1d(x[:, 0], 4),
        largest_in_rows=lambda x: F.adaptive_max_pool2d(x, (None, 2)),
        indices=lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        unpooled=unpooled,
        ceiling=lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        divisor=lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        whole=lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.shape[2:])),
    )


def test_resampling_and_padding():
    check_images(
        bilinear=lambda x: F.interpolate(x, (6, 4), mode="bilinear", antialias=True),
        bicubic=lambda x: F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True),
        corners=lambda x: F.interpolate(x, 5, mode="bilinear", antialias=True, align_corners=True),
        area=lambda x: F.interpolate(x, (3, 4), mode="area"),
        exact=lambda x: F.interpolate(x, (3, 7), mode="nearest-exact"),
        grid=lambda x: [F.affine_grid(x[:, 0, :2, :3], x.shape, way) for way in (True, False)],
        circular=lambda x: F.pad(x, (2, 1, -1, 2), "circular"),
        cropped=lambda x: [F.pad(x, (-1, 2, 1, -2), mode) for mode in ("reflect", "replicate")],
    )


@pytest.mark.slow
def test_patches_and_kernels_for_each_sample():
    check_images(
        overlapping=lambda x: folded(x, 3, 1, 1, 2),
        dilated=lambda x: folded(x, (2, 3), 2, (0, 1), (3, 1)),
        sliding=lambda x: x.unfold(3, 3, 2),
        convolution=lambda x: per_sample(F.conv2d, x, padding=1, stride=2),
        same=lambda x: per_sample(F.conv2d, x, padding="same", dilation=(2, 1)),
        transposed=lambda x: per_sample(F.conv_transpose2d, x, stride=2, output_padding=1),
    )


def test_forms_that_the_exporter_gets_wrong():
    up, volume = (
        torch.nn.ConvTranspose2d(2, 3, 3, (2, 3), 1).requires_grad_(False),
        torch.nn.Conv3d(1, 4, 1, bias=False),
    )
    normed = torch.nn.Sequential(torch.nn.Unflatten(1, (1, 2)), volume, torch.nn.BatchNorm3d(4))
    check(
        lambda h, w: (torch.randn(1, 2, h, w),),
        ({2: "h", 3: "w"},),
        {"h": (3, 8, 13), "w": (4, 9, 17)},
        output_size=lambda x: up(x[:, :, ::2, ::3], output_size=x.shape[2:]),
        unbatched=lambda x: up(x[0, :, ::2, ::3], output_size=x.shape[2:]),
        no_bias=normed,
        empty_vector=lambda x: torch.cat([x.new_empty(0), x.long(), (2 * x).long()], -2),
    )
