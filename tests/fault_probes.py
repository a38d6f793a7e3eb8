"""For each fault in the table of quirks, a graph that shows it once its workaround is off.

As a program it probes the fault that is named, and prints whether it was seen. A
probe needs a process of its own, since the fault may be a crash or a hang.
"""

import contextlib
import itertools
import random
import signal
import sys
import time
from dataclasses import replace

import numpy as np
import psutil

import bridge
import bucket_models
import graph_fixes
import graphs
from bridge import cache, trt
from bridge.builder.plans import building
from bridge.export import Request, export
from graph_fixes.quirks import Fault
from graphs import normal, parse

SEEN = "THE FAULT IS THERE"
LIBRARY = trt.library(trt.choose())


@contextlib.contextmanager
def without(*faults):
    before = LIBRARY.quirks
    LIBRARY.quirks = replace(before, faults=before.faults - set(faults))
    try:
        yield
    finally:
        LIBRARY.quirks = before


def engine_of(model, feed, skip=(), max_cuda_graphs=0, **ranges):
    options = bridge.Options(
        verify=False, cache=False, max_cuda_graphs=max_cuda_graphs, skip_passes=skip, buckets=False
    )
    return bridge.export_and_build(model, (), feed, profiles=ranges or None, options=options)


def is_wrong(model, *feeds, skip=(), tolerance=2e-2, **ranges):
    engine = engine_of(model, feeds[0], skip, **ranges)
    for feed in feeds:
        expected = graphs.run(model, feed)
        try:
            actual = engine.run(list(feed.values()))
        except bridge.RunError as error:
            print(error)
            return True
        pairs = zip(actual, expected, strict=True)
        if not all(
            a.shape == b.shape and np.allclose(a, b, tolerance, tolerance) for a, b in pairs
        ):
            return True
    return False


def plan_bytes(model, **ranges):
    """None if the builder crashes or takes too long."""
    exported = export(model, Request(profiles=ranges or None))
    options = bridge.Options(build_timeout=30)
    with cache.Workspace() as folder:
        graph_fixes.save(exported.model, path := folder / "model.onnx")
        with (
            contextlib.suppress(bridge.BuildError),
            building(path, folder, exported.signature, exported.profiles, options) as plans,
        ):
            return (folder / plans()[0].file).stat().st_size
    return None


def dynamic_branch():
    def branching(then, otherwise):
        text = f"""g (float[n, 8] x) => (float[?, 8] y) {{
            total = ReduceSum<keepdims = 0>(x)
            c = Greater(total, zero)
            y = If(c) <then_branch = a () => (float[?, 8] p) {{ p = {then} }},
                       else_branch = b () => (float[?, 8] q) {{ q = {otherwise} }}>
        }}"""
        return parse(text, zero=np.float32(0), w=normal(8, 8), v=normal(8, 8, seed=1))

    feeds = [{"x": sign * abs(normal(n, 8))} for n in (4, 7, 1) for sign in (1, -1)]
    forms = [("MatMul(x, w)", "MatMul(x, v)"), ("Sin(x)", "Concat<axis = 0>(x, x)")]
    return any(is_wrong(branching(*form), *feeds, n=(1, 4, 8)) for form in forms)


def counted_loop():
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        y = Loop(count, yes, x) <body = step (int64 i, bool c, float[n, 3] old)
            => (bool d, float[n, 3] new) { d = Identity(c) new = Add(old, x) }>
    }"""
    model = parse(text, count=np.array(5), yes=np.array(True))
    return is_wrong(model, {"x": normal(4, 3)}, skip=["counted_loop"], n=(1, 4, 8))


def linear_grid_sample():
    text = """g (float[1, 2, 6, 6] x, float[1, 5, 5, 2] grid) => (float[1, 2, 5, 5] y) {
        y = GridSample<mode = "linear">(x, grid)
    }"""
    return is_wrong(parse(text, 20), {"x": normal(1, 2, 6, 6), "grid": normal(1, 5, 5, 2) / 2})


def lower_triangle():
    model = parse("g (float[4, 4] x) => (float[4, 4] y) { y = Trilu(x) }")
    return is_wrong(model, {"x": normal(4, 4)})


def overflowing_logs():
    model = parse("""g (float[2, 8] x) => (float[2, 8] y, float[1, 1] z) {
        y = LogSoftmax(x)
        z = ReduceLogSumExp(x)
    }""")
    return is_wrong(model, {"x": normal(2, 8) * 200})


def always_tf32():
    model = parse("g (float[64, 64] a, float[64, 64] b) => (float[64, 64] y) { y = MatMul(a, b) }")
    return is_wrong(model, {"a": normal(64, 64), "b": normal(64, 64, seed=1)}, tolerance=1e-4)


def truncated_operands():
    text = """g (float[4, 3, 224, 224] x) => (float[4, 24, 112, 112] y) {
        y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
    }"""
    model, feed = parse(text, w=normal(24, 3, 3, 3, seed=1)), {"x": normal(4, 3, 224, 224)}
    [actual] = engine_of(model, feed, ["thin_convolution"]).run([feed["x"]])
    [expected] = graphs.run(model, feed)
    return np.linalg.norm(actual) < 0.9997 * np.linalg.norm(expected)


def doubling_products():
    steps = " ".join(f"x{i + 1} = MatMul(x{i}, x{i})" for i in range(24))
    model = parse(f"g (float[n, 3, 3] x0) => (float[n, 3, 3] x24) {{ {steps} }}")
    with without(Fault.ALWAYS_TF32):
        return plan_bytes(model, n=(1, 2, 4)) is None


def doubling_shifts():
    def size(count):
        step = "a{0} = Slice(x{0}, one, end) b{0} = Slice(x{0}, zero, last) x{1} = Add(a{0}, b{0})"
        steps = " ".join(step.format(i, i + 1) for i in range(count))
        bounds = {"zero": [0], "one": [1], "last": [-1], "end": [10**6]}
        text = f"g (float[n] x0) => (float[?] x{count}) {{ {steps} }}"
        return plan_bytes(
            parse(text, **{k: np.array(v) for k, v in bounds.items()}), n=(30, 90, 900)
        )

    return (size(11) or np.inf) > 4 * size(6)


def attention_beside_loop():
    text = """g (float16[1, 4, n, 64] q, float16[1, 4, n, 64] k, float16[1, 4, n, 64] v,
                 float16[n, 1, 8] x) => (float16[1, 4, n, 64] y, float16[n, 1, 1, 8] z) {
        y = Attention<is_causal = 1>(q, k, v)
        z = LSTM<hidden_size = 8>(x, w, w)
    }"""
    model = parse(text, 23, w=normal(1, 32, 8).astype("f2"))
    with without(Fault.ENDLESS_RECURRENCE):  # It has the same workaround.
        return plan_bytes(model, n=(1, 8, 64)) is None


def endless_recurrence():
    model = bucket_models.chain("rnn", "causal", "as it is")
    options = bridge.Options(
        verify=False, cache=False, buckets=False, skip_passes=["recurrent_loop"]
    )
    ranges = {"batch": (1, 2, 3), "seq": (1, 5, 12)}
    example = bucket_models.inputs(2, 5)
    engine = bridge.export_and_build(
        model, example, dynamic_shapes=bucket_models.AXES, profiles=ranges, options=options
    )
    signal.alarm(20)  # It ends the probe, which counts as a sighting.
    for sizes in [(2, 5), (1, 1), (3, 12), (1, 7)]:
        engine(*(x.numpy() for x in bucket_models.inputs(*sizes)))
    return False


def late_resize():
    text = """g (float[n, 2, 8] x) => (float[2, 8, ?] y) {
        steps = LSTM<hidden_size = 8>(x, w, w)
        rows = Squeeze(steps, one)
        last = Transpose<perm = [1, 2, 0]>(rows)
        y = Resize<mode = "nearest", nearest_mode = "floor",
                   coordinate_transformation_mode = "asymmetric">(last, , scales)
    }"""
    model = parse(text, w=normal(1, 32, 8), one=np.int64([1]), scales=np.float32([1, 1, 2]))
    return plan_bytes(model, n=(1, 8, 64)) is None


def lone_query():
    text = """g (float16[1, 4, 1, 64] q, float16[1, 4, 600, 64] k, bool[1, 1, 1, 600] mask)
              => (float16[1, 4, 1, 64] y) { y = Attention(q, k, k, mask) }"""
    return plan_bytes(parse(text, 23)) is None


def unfused_pointwise():
    def layers(dilation):
        text = f"""g (float16[n, 1024, 14, 14] x) => (float16[n, 256, 14, 14] y) {{
            a = Conv<pads = [1, 1, 1, 1], group = 1024>(x, before)
            b = Conv<dilations = [{dilation}, {dilation}]>(a, w, bias)
            c = Relu(b)
            y = Conv<pads = [1, 1, 1, 1]>(c, after)
        }}"""
        shapes = {"w": (256, 1024, 1, 1), "bias": (256,)}
        shapes |= {"before": (1024, 1, 3, 3), "after": (256, 256, 3, 3)}
        model = parse(text, **{name: normal(*s).astype("f2") for name, s in shapes.items()})
        engine = engine_of(model, {"x": normal(2, 1024, 14, 14).astype("f2")}, n=(1, 8, 32))
        return engine.backend.prepare(0, [(2, 1024, 14, 14)]).plan.engine.num_layers

    return layers(1) > layers(2)


def early_reads():
    steps = (f"c{i} = Conv(x{i}, w) s{i} = Add(c{i}, x{i}) x{i + 1} = Relu(s{i})" for i in range(6))
    text = f"g (float[n, 256, 40, 40] x0) => (float[n, 256, 40, 40] x6) {{ {' '.join(steps)} }}"
    model = parse(text, w=normal(256, 256, 1, 1) / 32)
    feeds = [{"x0": normal(1, 256, 40, 40, seed=seed)} for seed in range(6)]
    # Launched one by one, the kernels are too far apart.
    engine = engine_of(model, feeds[0], max_cuda_graphs=1, n=(1, 1, 16))
    return not all(
        np.allclose(*engine.run([feed["x0"]]), *graphs.run(model, feed), 0.05, 0.05)
        for feed in feeds
    )


def missing_group_norm():
    text = """g (float[2, 320, 16, 16] x) => (float[2, 320, 16, 16] y) {
        y = GroupNormalization<num_groups = 32>(x, scale, bias)
    }"""
    model = parse(text, 21, scale=normal(320), bias=normal(320, seed=1))
    # The conversion meets the fault itself, and builds again for this GPU alone.
    notes = engine_of(model, {"x": normal(2, 320, 16, 16)}).report.notes
    return any("lacked a kernel" in note for note in notes)


def gated_bias():
    text = """g (float16[2, 1024, 320] x) => (float16[2, 1024, 640] y) {
        product = MatMul(x, w)
        both = Add(product, bias)
        hidden, gate = Split<axis = -1, num_outputs = 2>(both)
        active = Gelu(gate)
        y = Mul(hidden, active)
    }"""
    weights = {"w": normal(320, 1280) / 18, "bias": normal(1280, seed=1)}
    model = parse(text, 20, **{name: values.astype("f2") for name, values in weights.items()})
    return is_wrong(model, {"x": normal(2, 1024, 320, seed=2).astype("f2")}, tolerance=0.1)


def dropped_updates():
    model = parse(
        "g (float[n] x, int64[k, 1] i, float[k] u) => (float[n] y) { y = ScatterND(x, i, u) }"
    )
    feed = {"x": normal(4), "i": np.array([[0]] * 2999 + [[2]]), "u": np.ones(3000, np.float32)}
    return is_wrong(model, feed, n=(2, 600, 3000), k=(1, 5, 3000))


def confused_subtraction():
    model = parse("""g (float[m, k] a, float[k, n] b, float[m, k] d, float[k, n] e, float[m, n] c)
        => (float[m, n] y, float[m, n] z) {
        p = MatMul(a, b)
        y = Sub(p, c)
        q = MatMul(d, e)
        z = Sub(c, q)
    }""")

    def feed(m, k, n):
        shapes = {"a": (m, k), "b": (k, n), "d": (m, k), "e": (k, n), "c": (m, n)}
        return {name: normal(*shape, seed=ord(name)) / 2 for name, shape in shapes.items()}

    feeds = feed(8, 33, 17), feed(9, 40, 20), feed(64, 64, 33), feed(1, 20, 11)
    return is_wrong(model, *feeds, m=(1, 8, 64), k=(20, 33, 64), n=(11, 17, 33))


def products(*widths, dtype="float16"):
    weights = {
        f"w{i}": (normal(depth, width, seed=i) / depth**0.5).astype(dtype)
        for i, (depth, width) in enumerate(itertools.pairwise(widths))
    }
    steps = " ".join(
        f"p{i} = MatMul(x{i}, w{i}) x{i + 1} = Softsign(p{i})" for i in range(len(weights))
    )
    kind = dtype.removesuffix("32")
    head = f"g ({kind}[n, {widths[0]}] x0) => ({kind}[n, {widths[-1]}] x{len(weights)})"
    return parse(f"{head} {{ {steps} }}", **weights)


def confused_products():
    text = """g (float16[n, 16] a, float16[n, 32] b) => (float16[n, 32] y, float16[n, 32] z) {
        y = MatMul(a, narrow)
        z = MatMul(b, deep)
    }"""
    weights = {"narrow": normal(16, 32) / 4, "deep": normal(32, 32, seed=1) / 4}
    model = parse(text, **{name: weight.astype("f2") for name, weight in weights.items()})
    feeds = [
        {"a": normal(n, 16).astype("f2"), "b": normal(n, 32).astype("f2")} for n in range(1, 600)
    ]
    return is_wrong(model, *feeds, n=(1, 78, 1024)) or confused_products_of_an_encoder()


def confused_products_of_an_encoder():
    """1.6 gets the small products right. Here it fails at 3655 rows, after all the fewer."""
    import torch
    import transformers

    config = transformers.BertConfig(
        vocab_size=100, hidden_size=384, num_hidden_layers=1, intermediate_size=1536
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval().cuda()
    torch.backends.cuda.enable_cudnn_sdp(False)
    engine = bridge.export_and_build(
        model,
        (torch.randint(100, (2, 16), device="cuda"),),
        dynamic_shapes=({0: "batch", 1: "seq"},),
        profiles={"batch": (1, 8, 32), "seq": (2, 128, 512)},
        precision="fp16",
        options=bridge.Options(verify=False, cache=False, max_cuda_graphs=0, buckets=False),
    )
    by_rows = {batch * seq: (batch, seq) for batch in range(1, 33) for seq in range(2, 513)}
    for rows in sorted(by_rows):
        ids = torch.randint(100, by_rows[rows], device="cuda")
        actual, expected = (each(ids).last_hidden_state for each in (engine, model))
        if not torch.allclose(actual, expected, rtol=0, atol=0.05):
            return True
    return False


def nested_sums():
    model = parse("""g (float[2, 3] x, float[2, 3] p) => (float y) {
        logs = LogSoftmax(x)
        terms = Mul(logs, p)
        y = ReduceSum<keepdims = 0>(terms)
    }""")
    return is_wrong(model, {"x": normal(2, 3), "p": normal(2, 3, seed=1)}, tolerance=1e-3)


def lost_slice():
    text = """g (float[4, 8] x) => (float y) {
        corner = Slice(x, zeros, ones)
        shifted = Sub(x, corner)
        mean = ReduceMean(shifted)
        centred = Sub(shifted, mean)
        squares = Mul(centred, centred)
        y = ReduceMean<keepdims = 0>(squares)
    }"""
    model = parse(text, zeros=np.array([0, 0]), ones=np.array([1, 1]))
    return is_wrong(model, {"x": normal(4, 8)}, tolerance=1e-3)


def uniform_bias():
    text = "g (float[2, 32, 64] x) => (float[2, 32, 62] y) { a = Conv(x, w) y = Add(a, three) }"
    return plan_bytes(parse(text, w=normal(32, 32, 3), three=np.array(3, "f4"))) is None


def narrow_convolution():
    text = """g (float[2, 32, 16, 16] x) => (float[2, 32, 14, 14] y) {
        q = QuantizeLinear(x, scale, zero)
        image = DequantizeLinear(q, scale, zero)
        kernel = DequantizeLinear(w, scale, zero)
        y = Conv(image, kernel)
    }"""
    weight = (8 * normal(32, 32, 3, 3)).astype(np.int8)
    model = parse(text, scale=np.array(0.125, "f4"), zero=np.array(0, np.int8), w=weight)
    return plan_bytes(model) is None or is_wrong(model, {"x": normal(2, 32, 16, 16)})


def changing_shapes():
    """Calls an engine of several products at another shape with each step."""
    rows = normal(256, 64).astype("f2")
    engine = engine_of(products(64, 128, 96, 160, 64), {"x0": rows}, n=(1, 16, 256))
    chooser = random.Random(0)
    while True:
        yield engine(rows[: chooser.randint(1, 256)])


def growing_contexts():
    calls, held = changing_shapes(), []
    for _ in range(3):
        for _ in range(2000):
            next(calls)
        held.append(psutil.Process().memory_info().rss)
    return held[2] - held[1] > 2000 * 1024


def racing_contexts():
    """It fails about once in 10,000 changes, so a run that sees nothing proves little."""
    calls, end = changing_shapes(), time.monotonic() + 25
    try:
        while time.monotonic() < end:
            next(calls)
    except bridge.RunError:
        return True
    return False


if __name__ == "__main__":
    fault = Fault(sys.argv[1])
    with without(fault):
        print(SEEN if globals()[fault]() else "not seen")
