import argparse
import random
import shlex

import pytest

from bridge.cli import shape_flags
from bridge.errors import UsageError

DIMS = {"x": ["batch", 3, "side"], "a/b:0": ["batch"], "flag": []}


def profiles(words, dims=DIMS):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    shape_flags.add_arguments(parser)
    words = shlex.split(words) if isinstance(words, str) else words
    args = parser.parse_args(shape_flags.gathered([*words, "model.onnx"]))
    assert args.model == "model.onnx"
    return [shape_flags.by_size(profile, dims) for profile in shape_flags.read(args)]


@pytest.mark.parametrize(
    "text",
    [
        "--minShapes=x:1x3x9,a/b:0:1 --optShapes=x:8x3x9,a/b:0:8 --maxShapes=x:32x3x9,a/b:0:32",
        "--trt-min-shapes x:[1,3,9] a/b:0:[1] --shapes x:[8,3,9] --trt-max-shapes x:[32,3,9]",
        "--trt-min-shapes x:1x3x9 --optShapes=x:[8,3,9],a/b:0:[8] --maxShapes x:32X3X9,",
        "--minShapes x:[1, 3, 9] --shapes 'x: [8, 3, 9]' --maxShapes=x:32x3x9 flag:[]",
        "--minShapes=\"'a/b:0':1\" --optShapes=a*:8,flag:scalar --maxShapes=a/b:0:32 --size side=9",
        "--size batch=1:8:32 --size side=9",
        "--size batch=1:8:32,side=9",
        "--size=batch=1:8:32 side=9:9:9",
    ],
)
def test_every_spelling_gives_the_same_profile(text):
    assert profiles(text) == [{"batch": (1, 8, 32), "side": (9, 9, 9)}]


def test_random_names_and_shapes_in_either_spelling():
    chance = random.Random(0)
    for _ in range(300):
        names = {
            "t" + "".join(chance.choices("ax1:/._-", k=chance.randint(0, 6))) for _ in range(3)
        }
        shapes = {
            n: [chance.randint(0, 99) for _ in range(chance.randint(1, 4))] for n in sorted(names)
        }
        dims = {n: [f"d{i}_{j}" for j in range(len(s))] for i, (n, s) in enumerate(shapes.items())}
        typed = [
            f"{n}:{chance.choice(['x'.join(map(str, s)), str(s).replace(' ', '')])}"
            for n, s in shapes.items()
        ]
        found = profiles(["--shapes", *chance.choice([typed, [",".join(typed)]])], dims)[0]
        assert {name: [found[dim][1] for dim in dims[name]] for name in dims} == shapes


@pytest.mark.parametrize(
    "text",
    [
        "--size batch=1:4:4 --size batch=8",
        "--trt-min-shapes a*:[1] --trt-min-shapes a*:[8] --maxShapes a*:[4] --maxShapes a*:[8]",
        "--profile=0 --minShapes=a*:1 --maxShapes=a*:4 --profile=1 --shapes=a*:8",
    ],
)
def test_several_profiles(text):
    assert profiles(text) == [{"batch": (1, 4, 4)}, {"batch": (8, 8, 8)}]


def test_sizes_are_solved_from_expressions():
    dims = {"ids": ["seq"], "mask": ["past + seq"]}
    assert profiles("--shapes=ids:2,mask:7", dims) == [{"seq": (2, 2, 2), "past": (5, 5, 5)}]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("--shapes=x:1x3xa", "cannot read 'x:1x3xa'"),
        ("--shapes=x:-1x3x9", "cannot read"),
        ("--shapes=1x3x9", "cannot read"),
        ("--shapes=", "cannot read"),
        ("--size batch=1:8", "cannot read 'batch=1:8'"),
        ("--size batch=1.000", "cannot read"),
        ("--size batch=8:1:32", "min <= opt <= max"),
        ("--size batch=99999999999", "the most is"),
        ("--size bacth=1", "the dynamic sizes are batch, side"),
        ("--shapes=y:1", "no input y; the inputs are x, a/b:0, flag"),
        ("--shapes=x:1x3", "x has 3 axes, not 2"),
        ("--shapes=x:1x4x9", "4 for axis 1 of x, but the model fixes it at 3"),
        ("--shapes=x:1x3x9,a/b:0:2", "2 for axis 0 of a/b:0, but elsewhere batch is 1"),
        ("--minShapes=x:1x3x9 --maxShapes=x:3x9", "x has 3 axes, not 2"),
    ],
)
def test_what_cannot_be_meant_is_named(text, cause):
    with pytest.raises(UsageError, match=cause):
        profiles(text)
