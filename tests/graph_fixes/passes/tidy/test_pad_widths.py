import numpy as np

import graph_fixes
from graphs import fixed, normal, ops, parse


def test_widths_that_are_shuffled_as_a_matrix_show_which_axes_keep_their_size():
    text = """g (float[k, 3, n] x) => (float[?, ?, ?] y) {
        length = Shape<start=2>(x) given = Concat<axis=0>(one, length, zeros)
        pairs = Reshape(given, by_axis) turned = Slice(pairs, last, far, zero, last)
        sides = Transpose(turned) widths = Reshape(sides, last) y = Pad(x, widths) }"""
    numbers = {"one": [1], "zero": [0], "zeros": [0] * 4, "by_axis": [-1, 2]}
    numbers |= {"last": [-1], "far": [-99]}
    model = parse(text, **{name: np.array(value) for name, value in numbers.items()})
    result = fixed(model, {"x": normal(2, 3, 4)}, {"x": normal(1, 3, 1)})

    assert ops(result) == ["Shape", "Concat", "Pad"]
    assert graph_fixes.load(result, trust_shapes=True).graph.outputs[0].shape[:2] == ["k", 3]
