import numpy as np
import pytest

from graph_fixes.passes.lower.fourier import fourier
from graphs import normal, parse
from mending import left_alone, mended


def pairs(values):
    return np.stack((values.real, values.imag), -1).astype(np.float32)


@pytest.mark.parametrize(
    ("length", "lengths"),
    [("n", (7, 1, 16)), (3000, [3000]), (1031, [1031]), ("n", (90, 2, 1500))],
    ids=["short", "split into factors", "prime", "long and dynamic"],
)
def test_a_real_signal(length, lengths):
    model = parse(f"g (float[2,{length},1] x) => (float[2,m,2] y) {{ y = DFT<onesided=1>(x) }}", 20)
    feeds = [{"x": normal(2, n, 1) / np.float32(n**0.5)} for n in lengths]
    ranges = {"n": (lengths[1], lengths[0], lengths[2])} if length == "n" else {}
    mended(fourier, model, *feeds, expected=lambda x: [pairs(np.fft.rfft(x[..., 0]))], **ranges)


def test_an_inverse_along_another_axis_that_is_cut_or_filled():
    model = parse("""g (float[2,n,3,2] x) => (float[2,6,3,2] y) <int64 six = {6}> {
        y = DFT<axis=1, inverse=1>(x, six) }""")
    feeds = [{"x": normal(2, n, 3, 2)} for n in (6, 4, 9)]

    def expected(x):
        return [pairs(np.fft.ifft(x[..., 0] + 1j * x[..., 1], 6, axis=1))]

    mended(fourier, model, *feeds, expected=expected, n=(4, 6, 9))


def test_frames_of_a_waveform():
    model = parse(
        "g (float[2,n,1] x) => (float[2,m,9,2] y) <int64 hop = {4}> { y = STFT(x, hop, window) }",
        window=np.hanning(16).astype(np.float32),
    )
    feeds = [{"x": normal(2, n, 1)} for n in (30, 16)]
    mended(fourier, model, *feeds, refused=False, n=(16, 30, 50))


def test_an_axis_from_an_input_is_left_alone():
    text = "g (float[2,4,1] x, int64 a) => (float[2,4,2] y) { y = DFT(x, , a) }"
    assert left_alone(fourier, text, 20)
