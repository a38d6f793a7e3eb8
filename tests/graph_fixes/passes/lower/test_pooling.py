import pytest

from graph_fixes.passes.lower.pooling import pooling
from graphs import normal, parse
from mending import left_alone, mended


def pooled(node):
    return f"g (float[1,2,n,7] x) => (float[1,2,h,w] y) {{ y = {node}(x) }}"


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize(("op", "counted"), [("Max", 0), ("Average", 0), ("Average", 1)])
def test_windows_end_where_pytorch_ends_them(op, counted, dilation):
    window = f"kernel_shape=[2,2], strides=[3,2], pads=[1,1,1,1], dilations=[{dilation},1]"
    text = pooled(f"{op}Pool<{window}, ceil_mode=1{', count_include_pad=1' * counted}>")
    feeds = [{"x": normal(1, 2, n, 7)} for n in (5, 3, 4, 6)]
    mended(pooling, parse(text, 22), *feeds, refused=dilation > 1, n=(3, 5, 6))


def test_a_window_that_cannot_start_in_padding_is_left_alone():
    assert left_alone(pooling, pooled("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>"))
