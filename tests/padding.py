"""Compares a graph's bucket with the graph itself, on onnxruntime."""

import itertools

import numpy as np
import torch

import bridge
from bridge import fix
from bridge.builder.buckets.graph import bucket_graph
from bridge.export import Request, export
from bridge.report.progress import quiet
from bridge.verify.graph_runner import running
from bridge.verify.padded_runs import FILLS, on_onnxruntime
from models import Lambda


def fixed_graph(model, example, axes, ranges):
    model = model if isinstance(model, torch.nn.Module) else Lambda(model)
    options = bridge.Options()
    with quiet():
        exported = export(model.eval(), Request(example, None, axes, ranges))
    return exported, fix.fix(exported, fix.chosen_passes(options), options)


def every_size(box):
    spans = (range(low, high + 1) for low, high in box.values())
    return [dict(zip(box, sizes, strict=True)) for sizes in itertools.product(*spans)]


def assert_padding_changes_nothing(exported, fixed, box, inputs_at, skipped=()):
    """At every size of the box, with NaN and with huge values. Returns the bucket's graph."""
    signature, profiles = fixed.signature, exported.profiles
    padded, padding = bucket_graph(fixed.model, box, fixed.target, skipped)
    with (
        running(fixed.model, signature, profiles) as exact,
        on_onnxruntime(padded, padding, signature, profiles) as with_fill,
    ):
        for sizes in every_size(box):
            inputs = [tensor.numpy() for tensor in inputs_at(**sizes)]
            try:
                expected = exact(inputs)
            except bridge.CallError:
                continue
            for fill in FILLS:
                for actual, right in zip(with_fill(fill)(inputs), expected, strict=True):
                    np.testing.assert_allclose(
                        actual, right, 1e-4, 1e-4, err_msg=sizes, strict=True
                    )
    return padded
