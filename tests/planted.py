"""Helpers for tests of diagnosis: a long graph, faults to plant in it, and the command line."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx

import graphs
from bridge.cli import main


def chain(blocks=50, width=16):
    """Four nodes a block, with a residual. Node n, from 1, makes t{n} and has line n."""
    lines, weights, last = [], {}, "x"
    for block in range(blocks):
        n = 4 * block
        weights[f"w{block}"] = graphs.normal(width, width, seed=block) / width**0.5
        weights[f"b{block}"] = graphs.normal(width, seed=1000 + block)
        lines += [
            f"t{n + 1} = MatMul({last}, w{block})",
            f"t{n + 2} = Add(t{n + 1}, b{block})",
            f"t{n + 3} = Tanh(t{n + 2})",
            f"t{n + 4} = Add(t{n + 3}, {last})",
        ]
        last = f"t{n + 4}"
    head = f"chain (float[batch, {width}] x) => (float[batch, {width}] {last})"
    return graphs.parse(f"{head} {{ {' '.join(lines)} }}", **weights)


def with_op(model, line, op):
    faulty = onnx.ModelProto()
    faulty.CopyFrom(model)
    faulty.graph.node[line - 1].op_type = op
    return faulty


def with_weight(model, name, factor):
    faulty = onnx.ModelProto()
    faulty.CopyFrom(model)
    weight = next(tensor for tensor in faulty.graph.initializer if tensor.name == name)
    values = onnx.numpy_helper.to_array(weight) * np.float32(factor)
    weight.CopyFrom(onnx.numpy_helper.from_array(values, name))
    return faulty


def saved(model, path, **settings):
    onnx.save(model, path, **settings)
    return path


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def command(*words):
    """Runs onnx-bridge in this process."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = main([str(word) for word in words])
    return Ran(status, out.getvalue(), err.getvalue())


def run_alone(script):
    """Runs a script where this project cannot be imported."""
    code = (
        "import runpy, sys; sys.modules.update(bridge=None, graph_fixes=None);"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    ran = subprocess.run([sys.executable, "-c", code, script], capture_output=True, text=True)
    return Ran(ran.returncode, ran.stdout, ran.stderr)
