"""Random models that branch and compute on their sizes, and a check at every size of a range."""

import contextlib
import itertools
import linecache
import math
import random

import torch

import bridge
from bridge.export import Request, export
from bridge.fix import chosen_passes, fix
from bridge.verify.graph_runner import running
from models import Lambda

# n is the tensor's length at that point, s the input's, and b the batch. K and F are drawn.
CONDITIONS = (
    "n > K",
    "s <= K",
    "s == K",
    "n == 1",
    "b == 1",
    "K < s < K + 9",
    "n % SMALL == 0",
    "s % SMALL == 1",
    "b * s == 2 * K",
    "b * n > 2 * K",
    "s // SMALL == b",
    "s * F > K",
    "s > K and b > 1",
)
LENGTHS = (
    "n // SMALL + 1",
    "-(-n // SMALL)",
    "(n - K) % SMALL + 1",
    "abs((n - K) // SMALL) + 1",
    "math.floor(n * F) + 1",
    "math.ceil(n * F)",
    "int(n * F) + 1",
    "round(n / SMALL) + 1",
    "int(math.sqrt(n))",
    "math.ceil(n**0.5)",
    "math.ceil(n / b)",
    "min(n, K)",
    "max(n - K, 1)",
    "n * n % K + 1",
)
STEPS = (
    "x = x * F + 1",
    "x = x.tanh() - x.mean(-1, keepdim=True)",
    "x = mix @ x",
    "x = x.flip(-1)",
    "x = x + torch.arange(n) / n",
    "x = x[..., :LENGTH]",
    "x = x[..., -(LENGTH):]",
    "x = x[..., ::SMALL]",
    "x = x[..., n // 3 :]",
    "x = torch.cat((x, x[..., :LENGTH]), -1)",
    "x = functional.pad(x, (0, -n % SMALL))",
    "x = functional.pad(x, (LENGTH, 1), value=F)",
    "x = functional.pad(x, (0, -(-n // SMALL) * SMALL - n), mode='replicate')",
    "x = functional.pad(x, (0, n % 2)).unflatten(-1, (-1, 2)).sum(-1)",
    "x = functional.interpolate(x, size=K)",
    "x = functional.interpolate(x, size=LENGTH, mode='MODE')",
    "x = functional.interpolate(x, scale_factor=1 + F, mode='MODE')",
    "x = functional.interpolate(x, scale_factor=F, mode='MODE')",
)
# Valid on their own side alone.
GUARDED = (
    ("n % 3 == 0", "x = x.reshape(b, 3, n // 3, 3).amax(-1)"),
    ("n > 5", "x = x[..., 5:] * x[..., 4:5] + x[:, :, 5, None]"),
    ("n >= 4", "x = functional.avg_pool1d(x, 4, 2)"),
    ("n <= 12", "x = x + table[:, :n]"),
)


def _filled(text, rng):
    draws = {
        "LENGTH": lambda: rng.choice(LENGTHS),
        "MODE": lambda: rng.choice(["nearest", "nearest-exact", "linear"]),
        "SMALL": lambda: rng.choice([2, 3, 4, 5, 8]),
        "K": lambda: rng.randint(3, 20),
        "F": lambda: rng.choice([0.1, 0.3, 0.35, 0.58, 0.7, 0.9, 1.1, 1 / 3]),
    }
    for word, draw in draws.items():
        text = text.replace(word, str(draw()))
    return text


def _block(rng):
    step, other = (_filled(rng.choice(STEPS), rng) for _ in range(2))
    condition = _filled(rng.choice(CONDITIONS), rng)
    if rng.random() < 0.3:
        condition, step = rng.choice(GUARDED)
    otherwise = ["else:", f"    {other}"] if rng.random() < 0.6 else []
    return [f"if {condition}:", f"    {step}", *otherwise]


def random_model(seed):
    """A model of a [batch, 3, seq] tensor, its source, and the ranges of those sizes."""
    rng = random.Random(seed)
    blocks = [_block(rng) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
    blocks += [[_filled(rng.choice(STEPS), rng)] for _ in range(3 - len(blocks))]
    rng.shuffle(blocks)
    lines = [line for block in blocks for line in ("n = x.shape[-1]", *block)]
    body = "".join(f"    {line}\n" for line in ("b, _, s = x.shape", *lines, "return x"))
    source, file = f"def forward(x):\n{body}", f"random_model_{seed}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    weights = torch.Generator().manual_seed(seed)
    scope = {
        "math": math,
        "torch": torch,
        "functional": torch.nn.functional,
        "mix": torch.randn(3, 3, generator=weights),
        "table": torch.randn(3, 12, generator=weights),
    }
    exec(compile(source, file, "exec"), scope)
    low, high = rng.choice([1, 2, 4, 7]), rng.randint(24, 100)
    ranges = {"batch": (1, 2, 3), "seq": (low, rng.randint(12, 24), high)}
    return Lambda(scope["forward"]), source, ranges


@contextlib.contextmanager
def graph_of(model, example, dynamic_shapes, profiles):
    """The export, and its repaired graph as a function of tensors. No plan is built."""
    options = bridge.Options()
    exported = export(model.eval(), Request(example, None, dynamic_shapes, profiles))
    fixed = fix(exported, chosen_passes(options), options)
    with running(fixed.model, fixed.signature, exported.profiles) as run:
        yield exported, fixed.model, lambda *tensors: run(tensors)


def wrong_sizes(run, model, make_inputs, ranges, tolerance=2e-4):
    """Where `run` gives another result than the model, or only one of them raises."""
    wrong = []
    for point in itertools.product(*(range(low, high + 1) for low, _, high in ranges.values())):
        sizes = dict(zip(ranges, point, strict=True))
        inputs = make_inputs(**sizes)
        try:
            with torch.no_grad():
                expected = torch.utils._pytree.tree_leaves(model(*inputs))
        except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
            expected = None
        try:
            actual = torch.utils._pytree.tree_leaves(run(*inputs))
        except bridge.CallError:
            actual = None
        try:
            torch.testing.assert_close(
                actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
            )
        except (AssertionError, TypeError):
            wrong.append(sizes)
    return wrong


AXES = ({0: "batch", 2: "seq"},)


def inputs(batch, seq):
    return (torch.randn(batch, 3, seq),)
