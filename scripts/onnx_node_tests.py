"""Checks that `graph_fixes.fix` keeps the results of ONNX's own backend node tests.

    python scripts/onnx_node_tests.py [--match TEXT] [--constants]

Cases that onnxruntime itself does not pass are left out. With --constants, every input but the
first becomes an initializer, as it would be in a real model, which makes many more passes apply.
"""

from __future__ import annotations

import argparse
import collections
import sys
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graph_fixes


def require_results(model: onnx.ModelProto, case: Any, names: list[str]) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for inputs, expected in case.data_sets:
        feed = dict(zip(names, map(as_array, inputs), strict=False))
        actual = session.run(None, feed)
        Runner.assert_similar_outputs(list(map(as_array, expected)), actual, case.rtol, case.atol)


def as_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def with_constants(case: Any) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for declared, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[1:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), declared.name))
    del model.graph.input[1:]
    return model


def outcome(case: Any, *, constants: bool) -> str:
    try:
        model = with_constants(case) if constants else case.model
        names = [value.name for value in model.graph.input]
        require_results(model, case, names)
    except Exception:
        return "left out"
    try:
        require_results(graph_fixes.fix(model), case, names)
    except Exception as error:
        why = " ".join(f"{error!r} {error.__cause__ or ''}".split())
        print(f"{case.name}: {why[:400]}", flush=True)
        return "broken"
    return "kept"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="")
    parser.add_argument("--constants", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = [case for case in load_model_tests(kind="node") if args.match in case.name]
    counts = collections.Counter(outcome(case, constants=args.constants) for case in cases)
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}: {dict(counts)}")
    return 1 if counts["broken"] or not counts["kept"] else 0


if __name__ == "__main__":
    sys.exit(main())
