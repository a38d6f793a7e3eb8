"""A Hugging Face name or folder as a model, with an example call and ranges that suit its kind."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.errors import BridgeError, UsageError, summary
from bridge.report.progress import quiet
from bridge.shapes import Range

_BATCH = (1, 1, 8)
_USUAL_TOKENS, _MOST_TOKENS = 128, 512
# Of raw audio at 16 kHz.
_SAMPLES = (8_000, 16_000, 160_000)
_WEIGHTS = (".safetensors", ".bin")
_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


def load(name: str) -> tuple[dict[str, Any], dict[str, Range]]:
    """Arguments of `export_and_build`, and the range of each size that no flag gives."""
    config = _config(name)
    import transformers

    most = min(getattr(config, "max_position_embeddings", None) or _MOST_TOKENS, _MOST_TOKENS)
    tokens = (1, min(_USUAL_TOKENS, most), most)
    own = next((getattr(transformers, n, None) for n in config.architectures or ()), None)
    try:
        if file := _only_onnx(name):
            return {"model": file}, {"batch_size": _BATCH, "sequence_length": tokens}
        with quiet():
            model = (own or transformers.AutoModel).from_pretrained(name, config=config)
    except Exception as error:
        raise BridgeError(f"{name} could not be loaded. {summary(error)}") from error
    return _example_call(model.eval(), name, tokens)


def for_generation(name: str, limits: dict[str, int]) -> Callable[..., Any]:
    """`export_causal_lm` or `export_seq2seq`, with the model, its tokenizer and its limits."""
    config = _config(name)
    import transformers

    import bridge.hf

    is_pair = config.is_encoder_decoder
    if not is_pair and "max_source_length" in limits:
        raise UsageError(f"{name} has no encoder, so --max-source-length does not apply.")
    # None leaves the length to the export, which knows the model's limit.
    sizes = {"max_length": None, **limits}
    classes = (getattr(transformers, n, None) for n in config.architectures or ())
    general = transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
    own = next((kind for kind in classes if kind and kind.can_generate()), None)
    if own is None and config.architectures:
        raise UsageError(
            f"{name} is a {config.architectures[0]}, which does not generate.",
            "Build it without --generate and its limits.",
        )
    try:
        with quiet():
            model = (own or general).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise BridgeError(f"{name} could not be loaded. {summary(error)}") from error
    export: Any = bridge.hf.export_seq2seq if is_pair else bridge.hf.export_causal_lm
    return functools.partial(
        export, model, tokenizer=_processor(name, model.main_input_name), **sizes
    )


def _processor(name: str, source: str) -> Any:
    """The processor, or the tokenizer where that is all there is. A folder may have neither."""
    import transformers

    try:
        with quiet():
            found = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            if source == "pixel_values" and not hasattr(found, "image_processor"):
                # Older models name no processor. This one is a tokenizer and an image processor.
                return transformers.TrOCRProcessor.from_pretrained(name, trust_remote_code=False)
        return found
    except Exception as error:
        print(f"onnx-bridge: the bundle gets no tokenizer. {summary(error, 200)}", file=sys.stderr)
        return None


def _config(name: str) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(
            f"{name} is not a model file, and Hugging Face models need: pip install transformers"
        )
    import transformers

    try:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        what = "neither a file nor a Hugging Face model that can be loaded"
        raise UsageError(f"{name} is {what}. {summary(error, 200)}") from error
    return config


def _only_onnx(name: str) -> Path | None:
    """The ONNX file of a repository that has no PyTorch weights."""
    import huggingface_hub as hub

    folder = Path(name)
    if folder.is_dir():
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    else:
        files = [] if hub.constants.HF_HUB_OFFLINE else hub.list_repo_files(name)
    file = next((file for file in _ONNX_FILES if file in files), None)
    if file is None or any(other.endswith(_WEIGHTS) for other in files):
        return None
    return folder / file if folder.is_dir() else Path(hub.hf_hub_download(name, file))


def _example_call(model: Any, name: str, tokens: Range) -> tuple[dict[str, Any], dict[str, Range]]:
    import torch

    config, kind = model.config, model.main_input_name
    takes = inspect.signature(model.forward).parameters
    random = torch.Generator().manual_seed(0)
    ranges = {"batch": _BATCH}
    axes = {0: "batch"}
    kwargs: dict[str, Any]
    if kind == "input_ids" and "pixel_values" not in takes:
        ranges["seq"], axes[1] = tokens, "seq"
        ids = torch.randint(config.vocab_size // 2, config.vocab_size, (2, 8), generator=random)
        kwargs = {kind: ids, "attention_mask": torch.ones_like(ids)}
        kwargs["attention_mask"][1, 6:] = 0
        if getattr(config, "type_vocab_size", 0) > 1 and "token_type_ids" in takes:
            # A pair of texts in each row.
            kwargs["token_type_ids"] = (torch.arange(8) >= torch.tensor([[5], [3]])).long()
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = [size] * 2 if isinstance(size, int) else size
        kwargs = {
            kind: torch.randn(2, getattr(config, "num_channels", 3), *sides, generator=random)
        }
    elif kind == "input_values":
        ranges["samples"], axes[1] = _SAMPLES, "samples"
        kwargs = {kind: torch.randn(2, _SAMPLES[1], generator=random)}
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        kwargs = {kind: torch.randn(shape, generator=random)}
    else:
        raise UsageError(
            f"No example call is known for {name}, which takes {kind}.",
            "Write a function that returns (model, args, kwargs), and name it as file.py:function.",
        )
    kwargs = {key: t.to(model.dtype) if t.is_floating_point() else t for key, t in kwargs.items()}
    dynamic = dict.fromkeys(kwargs, axes)
    if "decoder_input_ids" in takes:
        ranges["target"] = (1, 16, min(_USUAL_TOKENS, tokens[2]))
        kwargs["decoder_input_ids"] = torch.randint(4, 100, (2, 5), generator=random)
        dynamic["decoder_input_ids"] = {0: "batch", 1: "target"}
    if "use_cache" in takes:
        kwargs["use_cache"] = False
    return {"model": model, "kwargs": kwargs, "dynamic_shapes": dynamic}, ranges
