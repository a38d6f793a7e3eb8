"""config.pbtxt, and the choice of Triton's backend, from a bundle's manifest."""

from __future__ import annotations

import json
from collections.abc import Sequence

from bridge.bundle import Manifest
from bridge.deploy.batching import Batching, joined_batches_fit
from bridge.errors import UsageError
from bridge.shapes import Dim
from bridge.signature import Input, Output
from graph_fixes import quirks

HEADER = "# Written by onnx-bridge, which replaces this file as long as it starts with this line.\n"

_PLAN_TYPES = {
    **{name: name.upper() for name in ("bool", "uint8", "int8", "int32", "int64")},
    **{"float16": "FP16", "bfloat16": "BF16", "float32": "FP32"},
}
_PYTHON_TYPES = {
    **_PLAN_TYPES,
    **{name: name.upper() for name in ("int16", "uint16", "uint32", "uint64")},
    **{"bfloat16": "FP32", "float64": "FP64", "complex64": "FP32", "complex128": "FP64"},
}


def why_python_backend(manifest: Manifest, runtime: str, batching: Batching) -> str:
    """Empty if Triton's TensorRT backend can serve the plan as it is."""
    signature = manifest.signature
    specs: list[Input | Output] = [*signature.inputs, *signature.outputs]
    row = quirks.of(manifest.plans[0].library, manifest.plans[0].version)
    reasons = {
        "the runtime is onnxruntime": runtime == "onnxruntime",
        "Triton cannot load a TensorRT-RTX plan": not row or row.compiles_on_load,
        "the plan takes its weights as inputs": any(plan.weights for plan in manifest.plans),
        "the plan needs plugins": bool(manifest.plugins),
        "an output is trimmed to its true size": any(spec.trims for spec in signature.outputs),
        "a size that depends on the data must be checked": bool(signature.limits),
        "the model's checks of values must be reported": bool(signature.assertions),
        "each call needs a new seed": signature.seed is not None,
        "a type is converted": any(
            spec.dtype != spec.graph_dtype or spec.dtype not in _PLAN_TYPES for spec in specs
        ),
        "a tensor is a scalar": any(not _shape(manifest, spec) for spec in specs),
        "sizes must be checked against each other": bool(signature.ties),
        "the model raises at some sizes": bool(signature.rejections),
        "the profiles lie in several plans": len(manifest.plans) > 1,
        "a joined batch may fit no profile": not joined_batches_fit(manifest.profiles, batching),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def config_text(
    name: str, manifest: Manifest, batching: Batching, *, backend: str, on_gpu: bool, instances: int
) -> str:
    is_python = backend == "python"
    lines = [
        f"name: {_quoted(name)}",
        'backend: "python"' if is_python else 'platform: "tensorrt_plan"',
        f"max_batch_size: {batching.most}",
    ]
    signature, types = manifest.signature, _PYTHON_TYPES if is_python else _PLAN_TYPES
    sections: dict[str, Sequence[Input | Output]] = {
        "input": signature.own_inputs,
        "output": signature.outputs,
    }
    for section, specs in sections.items():
        entries = []
        for spec in specs:
            if spec.dtype not in types:
                raise UsageError(f"Triton has no type for {spec.name}, which is {spec.dtype}.")
            dims = _dims(manifest, spec, is_batched=batching.most > 0)
            entries.append(f"name: {_quoted(spec.name)} data_type: TYPE_{types[spec.dtype]} {dims}")
        lines += [f"{section} [", ",\n".join(f"  {{ {entry} }}" for entry in entries), "]"]
    if batching.most:
        lines.append("dynamic_batching { }")
    group = f"count: {instances} kind: {'KIND_GPU' if on_gpu else 'KIND_CPU'}"
    if not is_python:
        # Triton uses the first profile alone unless all are listed.
        group += f" profile: {json.dumps([str(i) for i in range(len(manifest.profiles))])}"
    lines.append(f"instance_group [ {{ {group} }} ]")
    return HEADER + "\n".join(lines) + "\n"


def _dims(manifest: Manifest, spec: Input | Output, *, is_batched: bool) -> str:
    # Triton takes no 0 here.
    dims = [dim if isinstance(dim, int) and dim > 0 else -1 for dim in _shape(manifest, spec)]
    dims = [*dims[is_batched:], *([2] if spec.dtype.startswith("complex") else [])]
    if dims:
        return f"dims: {dims}"
    return "dims: [1] reshape { shape: [] }" if is_batched else "dims: [1]"


def _shape(manifest: Manifest, spec: Input | Output) -> Sequence[Dim | None]:
    if spec.shape is None:
        if not manifest.cases:
            raise UsageError(
                f"Triton needs the rank of {spec.name}, which the bundle does not record.",
                "Build it again with verification on.",
            )
        return [None] * len(manifest.cases[0].shapes[spec.name])
    trimmed = dict(spec.trims) if isinstance(spec, Output) else {}
    return [None if axis in trimmed else dim for axis, dim in enumerate(spec.shape)]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
