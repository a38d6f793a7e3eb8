"""Chooses the inputs of a comparison: those given, else valid examples, else random ones."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge import nesting, shapes
from bridge.diagnose import feeds, tensor_files
from bridge.diagnose.contender import Contender
from bridge.diagnose.contenders import Bundle, OnnxFile, Saved
from bridge.diagnose.graph import ONNXRUNTIME
from bridge.diagnose.tensor_files import Feed
from bridge.errors import RunError, UsageError
from bridge.options import Options
from bridge.runtime import arrays
from bridge.signature import Signature
from bridge.verify.inputs import resized


def declaring(contenders: Sequence[Contender]) -> OnnxFile | Bundle | None:
    """The side whose size names count: the first bundle, else the first ONNX file."""
    found = [contender for contender in contenders if isinstance(contender, Bundle | OnnxFile)]
    return min(found, key=lambda contender: isinstance(contender, OnnxFile), default=None)


def choose_calls(
    contenders: Sequence[Contender], inputs: Any, sizes: Mapping[str, Any] | None, notes: list[str]
) -> list[Feed]:
    """Also gives each ONNX file the profile that `sizes` asks for."""
    if all(isinstance(contender, Saved) for contender in contenders):
        return []
    given = None if inputs is None else _given(inputs)
    if given is None and any(isinstance(contender, Saved) for contender in contenders):
        notes.append("No inputs were given, so the saved outputs may be those of other inputs.")
    main = declaring(contenders)
    examples = given or next(filter(None, (contender.examples() for contender in contenders)), [])
    if main is None:
        if not examples or sizes:
            raise UsageError("No side declares its inputs or sizes; give the inputs.")
        return examples
    if examples and not sizes:
        return examples if given is None else [_named(call, main) for call in given]
    if examples:
        defaults = feeds.sizes_of(main.inputs, main.fitted(examples[-1]))
    else:
        defaults = main.profiles[0].opt if main.profiles else feeds.guesses(main.inputs)[0]
    profile = feeds.profile_for(main.inputs, sizes or {}, defaults)
    if isinstance(main, OnnxFile) and not examples and len(sizes or {}) < len(profile.ranges):
        profile = workable_profile(main, sizes or {})
    for contender in contenders:
        if isinstance(contender, OnnxFile) and feeds.size_names(contender.inputs) == [
            *profile.ranges
        ]:
            contender.profiles = [profile]
    if given:
        return [_named(call, main) for call in given]
    if examples:
        return [at_sizes(main, examples[-1], profile.opt)]
    notes.append(f"The inputs are random, at {shapes.describe(profile.opt)}.")
    return [feeds.random_feed(main.inputs, profile.opt)]


def workable_profile(file: OnnxFile, given: Mapping[str, Any]) -> shapes.Profile:
    """With the first guess for the other sizes that onnxruntime can run, if there is one."""
    profiles = [
        feeds.profile_for(file.inputs, given, guess) for guess in feeds.guesses(file.inputs)
    ]
    if all(profile == profiles[0] for profile in profiles):
        return profiles[0]
    if file.runtime != ONNXRUNTIME:
        file = OnnxFile(file.source, ONNXRUNTIME, Options())
    for profile in profiles:
        with contextlib.suppress(RunError):
            file.run([feeds.random_feed(file.inputs, profile.opt)])
            return profile
    return profiles[0]


def at_sizes(contender: OnnxFile | Bundle, example: Feed, sizes: shapes.Sizes) -> Feed:
    """The example cut or tiled, so that ids and masks stay valid."""
    example = contender.fitted(example)
    signature = Signature((), {}, {}, (*contender.inputs,), (), nesting.Tree("tuple"))
    return dict(zip(example, resized(signature, list(example.values()), sizes), strict=True))


def _given(inputs: Any) -> list[Feed]:
    if isinstance(inputs, str | os.PathLike):
        return tensor_files.read_inputs(inputs)
    is_several = type(inputs) is list and all(isinstance(c, tuple | Mapping) for c in inputs)
    calls = [_tensors(call) for call in (inputs if is_several else [inputs])]
    if not calls or not all(calls):
        raise UsageError("inputs holds no tensor.", "Give a tuple, a dict by name, or a file.")
    return calls


def _tensors(call: Any) -> Feed:
    flattener = nesting.Flattener(
        lambda v: "tensor" if arrays.is_torch(v) or isinstance(v, np.ndarray | np.generic) else None
    )
    flattener.tree(call, "" if isinstance(call, Mapping) else "input")
    return {name: arrays.to_numpy(value) for name, value in flattener.leaves.items()}


def _named(call: Feed, main: OnnxFile | Bundle) -> Feed:
    """So that saved inputs have the model's names. Tensors for another side are kept."""
    return call if {spec.name for spec in main.inputs} < set(call) else main.fitted(call)
