"""no_ops, common_nodes, sequences, fold_constants and reshape_wildcard."""

import subprocess
import sys

import numpy as np
import onnx

import graph_fixes
from graph_fixes.passes.lower.reshape_wildcard import reshape_wildcard
from graphs import changed_by, fixed, normal, ops, parse

FEEDS = [{"x": normal(n, 6)} for n in (1, 5)]


def test_idle_and_repeated_nodes_go():
    model = parse("""
        g (float[n, 6] x) => (float[n, 6] y) {
            a = Identity(x)
            b = Cast<to = 1>(a)
            c = Transpose<perm = [1, 0]>(b)
            d = Transpose<perm = [1, 0]>(c)
            first = Tanh(d)
            second = Tanh(x)
            y = Add(first, second)
        }""")
    assert ops(fixed(model, *FEEDS)) == ["Tanh", "Add"]


def test_a_cast_that_rounds_stays():
    model = parse(
        "g (float[n, 6] x) => (float[n, 6] y) { i = Cast<to = 6>(x)  y = Cast<to = 1>(i) }"
    )
    assert ops(fixed(model, *FEEDS)) == ["Cast", "Cast"]


def test_parts_of_a_sequence_become_slices():
    model = parse(
        """
        g (float[n, 6] x) => (float[n, 1] a, float[n, 5] b) {
            parts = SplitToSequence<axis = 1>(x, lengths)
            a = SequenceAt(parts, first)
            b = SequenceAt(parts, last)
        }""",
        lengths=np.array([1, 5]),
        first=np.array(0),
        last=np.array(-1),
    )
    assert ops(fixed(model, *FEEDS)) == ["Slice", "Slice"]


def test_tied_weights_stay_tied_and_others_are_folded():
    model = parse(
        """
        g (int64[n] ids) => (float[n, 100] y) {
            x = Gather(table, ids)
            own_turned = Transpose(own)
            h = MatMul(x, own_turned)
            table_turned = Transpose(table)
            y = MatMul(h, table_turned)
        }""",
        table=normal(100, 40),
        own=normal(40, 40),
    )
    result = fixed(model, {"ids": np.array([3, 99])}, tolerance=1e-4)
    assert sorted(tuple(weight.dims) for weight in result.graph.initializer) == [
        (40, 40),
        (100, 40),
    ]
    assert ops(result).count("Transpose") == 1


def test_a_scalar_is_not_folded_into_a_table():
    model = parse(
        "g () => (float[512, 512] y) { y = Expand(one, size) }",
        one=np.float32(1),
        size=np.array([512, 512]),
    )
    assert fixed(model, {}).ByteSize() < 1000


def reshape(target):
    return parse(
        f"""
        g (float[n, 6] x) => (float[?, ?, ?] y) {{
            rows = Shape<end = 1>(x)
            target = Concat<axis = 0>({target})
            y = Reshape(x, target)
        }}""",
        rest=np.array([-1]),
        two=np.array([2]),
    )


def test_a_wildcard_that_is_a_fixed_size_is_written_out():
    result = fixed(reshape("rows, rest, two"), *FEEDS)
    assert all(-1 not in onnx.numpy_helper.to_array(each) for each in result.graph.initializer)


def test_a_wildcard_that_is_dynamic_stays():
    assert not changed_by(reshape_wildcard, reshape("rest, two, two"))


def test_fix_leaves_its_input_alone_and_imports_neither_torch_nor_tensorrt(tmp_path):
    model = reshape("rows, rest, two")
    before = model.SerializeToString()
    graph_fixes.fix(model)
    assert model.SerializeToString() == before

    onnx.save(model, tmp_path / "model.onnx")
    script = "import sys, graph_fixes; graph_fixes.fix(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "model.onnx"], text=True
    )
    assert not {"torch", "tensorrt", "tensorrt_rtx", "bridge"} & set(imported.split())


def test_the_tile_of_a_scalar_is_the_scalar():
    model = parse("g (float x) => (float y) { y = Tile(x, none) }", none=np.zeros(0, np.int64))
    assert "Tile" not in ops(fixed(model, {"x": np.array(3, np.float32)}))
