from graph_fixes.passes.lower.recurrent_layout import recurrent_layout
from graphs import fixed, normal, ops, parse, run
from mending import mended


def layer(layout, steps, outputs):
    return parse(
        f"""g (float[{steps},4] x, float[{"batch,1" if layout else "1,batch"},3] h)
        => ({outputs}) {{
        y, last = GRU<hidden_size=3, layout={layout}, linear_before_reset=1>(x, w, r, , , h) }}""",
        w=normal(1, 9, 4),
        r=normal(1, 9, 3),
    )


TIME_MAJOR = layer(0, "seq,batch", "float[seq,1,batch,3] y, float[1,batch,3] last")


def test_batch_first_runs_along_the_sequence():
    def expected(x, h):
        y, last = run(TIME_MAJOR, {"x": x.swapaxes(0, 1), "h": h.swapaxes(0, 1)})
        return y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)

    model = layer(1, "batch,seq", "float[batch,seq,1,3] y, float[batch,1,3] last")
    feeds = [{"x": normal(b, s, 4), "h": normal(b, 1, 3)} for b, s in ((2, 5), (3, 1))]
    ranges = {"batch": (1, 2, 3), "seq": (1, 5, 6)}
    mended(recurrent_layout, model, *feeds, expected=expected, refused=False, **ranges)


def test_time_major_is_left_alone():
    assert ops(fixed(TIME_MAJOR)) == ["GRU"]
