import pytest
import torch
from torch import fft

import bridge
from models import convert
from operator_checks import check


def check_signals(**functions):
    ranges = {"batch": (1, 2, 3), "n": (20, 33, 64)}
    check(
        lambda batch, n: (torch.randn(batch, n, 6),), ({0: "batch", 1: "n"},), ranges, **functions
    )


def as_complex(x):
    return torch.complex(x[..., :3], x[..., 3:])


def round_trip(x, length=None, **settings):
    settings["window"] = torch.hann_window(settings.get("win_length", 16)) + 0.1
    bins = torch.stft(x[..., 0], 16, return_complex=True, **settings)
    return bins, torch.istft(bins * 1j, 16, length=length, **settings)


@pytest.mark.slow
def test_complex_arithmetic():
    def on_complex(function):
        return lambda x: function(as_complex(x))

    functions = {
        "arithmetic": lambda z: (z * z.conj() + 2j, 1 - z / (z.flip(-1) + 3), z.real * z - z),
        "scaled": lambda z: (z / z.shape[1], z.shape[0] * z),
        "polar": lambda z: (z.abs(), z.angle(), torch.polar(z.real, z.imag), z.sgn()),
        "functions": lambda z: (z.exp(), z.log(), z.sqrt(), z**2, z.sin(), torch.exp(1j * z.real)),
        "products": lambda z: (z.mH @ z, torch.einsum("bni,bnj->bij", z, z)),
        "moved": lambda z: (torch.cat([z, z.real], 1).roll(1, -1)[:, ::2].mean(0), z.unbind(-1)),
        "chosen": lambda z: (torch.where(z.real > 0, z, 0), z == z[:, :1], z.to(torch.complex128)),
        "written": lambda z: torch.zeros_like(z).index_copy(1, torch.tensor([2]), z[:, :1]),
    }
    check_signals(**{name: on_complex(function) for name, function in functions.items()})


@pytest.mark.slow
def test_fourier_transforms():
    check_signals(
        fixed=lambda x: (fft.fft(x), fft.ifft(as_complex(x), 5), fft.rfft(x, 4, norm="ortho")),
        real_again=lambda x: (fft.irfft(as_complex(x)), fft.irfft(as_complex(x), 7)),
        hermitian=lambda x: (fft.hfft(as_complex(x), norm="forward"), fft.ihfft(x)),
        dynamic=lambda x: (fft.fft2(x, norm="ortho").real, fft.fftshift(fft.rfft(x, dim=1), 1)),
        filtered=lambda x: fft.irfft2(fft.rfft2(x, dim=(2, 1)) * 1j, (6, x.shape[1]), (2, 1)),
    )


@pytest.mark.slow
def test_short_time_transforms():
    check_signals(
        plain=round_trip,
        short_window=lambda x: round_trip(x, x.shape[1], hop_length=3, win_length=10),
        both_sides=lambda x: round_trip(x, normalized=True, onesided=False)[0],
        not_centred=lambda x: round_trip(x, center=False),
    )


def test_a_long_dynamic_transform_is_refused():
    with pytest.raises(bridge.ExportError, match="at most 8192 long"):
        convert(
            lambda x: fft.rfft(x).abs(),
            (torch.randn(100),),
            dynamic_shapes=({0: "n"},),
            profiles={"n": (10, 100, 9000)},
        )
