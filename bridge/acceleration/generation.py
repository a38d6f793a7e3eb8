"""transformers' `generate`, on the engines of `bridge.hf`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bridge import nesting
from bridge.acceleration.application import Draws
from bridge.acceleration.ranges import Ranges
from bridge.acceleration.variant import OutOfRange
from bridge.acceleration.watch import Call, Form
from bridge.errors import CallError, ExportError
from bridge.shapes import Sizes
from bridge.torch_backend.settings import Settings

_ROWS, _LENGTH = 8, 512
# What transformers makes where nothing says how many.
_NEW_TOKENS = 20
_ARGUMENTS = {"batch": "max_batch", "seq": "max_length", "source": "max_source_length"}
_NEEDS_LAYERS = ("output_attentions", "output_hidden_states", "past_key_values", "cache")
_NOT_COMPARED = (
    "Its logits were compared, but not its text: with sampling or in half precision, "
    "rounding may choose other tokens."
)


class Request:
    """One call of `generate`, read as transformers reads it."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._model, self._kwargs = model, kwargs
        self._config = args[1] if len(args) > 1 else kwargs.get("generation_config")
        given = [*args[:1], kwargs.get("inputs"), kwargs.get(model.main_input_name)]
        self.prompt: Any = next((v for v in given if isinstance(v, torch.Tensor)), None)
        if self.prompt is None or self.prompt.dim() < 2:
            raise CallError(f"generate() is given no batch of {model.main_input_name}.")
        self.copies = max(self.setting("num_beams") or 1, self.setting("num_return_sequences") or 1)

    def setting(self, name: str) -> Any:
        configs = (self._config, self._model.generation_config)
        values = [self._kwargs.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in values if value is not None), None)

    def sizes(self) -> Sizes:
        sizes, length = {"batch": len(self.prompt) * self.copies}, self.prompt.shape[1]
        if self._model.config.is_encoder_decoder:
            sizes |= {"source": length} if _reads_text(self._model) else {}
            own = self._kwargs.get("decoder_input_ids")
            length = own.shape[-1] if isinstance(own, torch.Tensor) else 1
        new = self.setting("max_new_tokens")
        total = length + new if new else self.setting("max_length") or length + _NEW_TOKENS
        return {**sizes, "seq": total}


class GenerationVariant:
    def __init__(self, lm: Any, model: Any) -> None:
        self._lm, self._model = lm, model
        self.engines = {"": lm.engine}
        self.limits = {"batch": lm.max_batch, "seq": lm.max_length}
        if model.config.is_encoder_decoder:
            self.engines = {"decoder": lm.engine, "encoder": lm.encoder.engine}
            self.limits |= {"source": lm.max_source_length} if _reads_text(model) else {}
        # While the application's result is checked.
        self.is_on_trial = False
        self.note = ""

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        request = Request(self._model, args, kwargs)
        if not self.is_on_trial or not self._may_take_another_turn(request):
            return self._generate(request, args, kwargs)
        self.note = _NOT_COMPARED
        draws = Draws()
        self._generate(request, args, _without_streamer(kwargs))
        draws.restore()
        return type(self._model).generate(self._model, *args, **kwargs)

    def describe(self) -> str:
        limits = ", ".join(f"{name} 1 to {most}" for name, most in self.limits.items())
        return f"{self._lm.report.precision}, {limits}; a larger batch is split"

    def close(self) -> None:
        self._lm.close()

    def _may_take_another_turn(self, request: Request) -> bool:
        """One token that rounding tips changes all the text after it, and shows no fault."""
        return bool(request.setting("do_sample")) or self._lm.report.precision != "fp32"

    def _generate(self, request: Request, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for name in _NEEDS_LAYERS:
            if request.setting(name) is not None and request.setting(name) is not False:
                raise CallError(f"generate() is given {name}, which needs the model's layers.")
        sizes, rows = request.sizes(), self._lm.max_batch // request.copies
        over = {name: (1, size, size) for name, size in sizes.items() if size > self.limits[name]}
        if over and not (set(over) == {"batch"} and rows and _can_split(request, args, kwargs)):
            is_possible = all(
                n <= (_positions(self._model, name) or n) for name, n in sizes.items()
            )
            raise OutOfRange(
                f"generate() needs more room than its engine has: {self.describe()}.",
                f"profiles={over} would cover that."
                if is_possible
                else "The model has no room either.",
            )
        self._lm.generation_config = self._model.generation_config
        if not over:
            return _without_cache(self._lm.generate(*args, **kwargs))

        def cut(value: Any, start: int) -> Any:
            has_rows = isinstance(value, torch.Tensor) and value.dim() > 1
            return value[start : start + rows] if has_rows else value

        pieces = [
            self._lm.generate(cut(args[0], start), *args[1:], **own)
            if args
            else self._lm.generate(**own)
            for start in range(0, len(request.prompt), rows)
            for own in [{name: cut(value, start) for name, value in kwargs.items()}]
        ]
        # A row that has ended is padded, as among the others it would have been.
        pad = request.setting("pad_token_id")
        pad = (
            torch.tensor(request.setting("eos_token_id") or 0).flatten()[0] if pad is None else pad
        )
        sequences = [row for piece in pieces for row in piece]
        return torch.nn.utils.rnn.pad_sequence(sequences, True, int(pad))


class GenerationJob:
    """Raises a BridgeError where the model can have no engines."""

    written = read = frozenset[str]()

    def __init__(self, form: Form, settings: Settings, given: Sequence[Ranges]) -> None:
        model: Any = form.site.module
        self._model = model
        self._settings = settings
        if "generate" in vars(model) or not model.generate.__module__.startswith("transformers."):
            raise ExportError("Its generate() is its own, and not transformers'.")
        seen = [Request(self._model, call.args, call.kwargs).sizes() for call in form.examples]
        most = {name: max(sizes[name] for sizes in seen) for name in seen[0]}
        room = {name: max(2 * size, _LENGTH) for name, size in most.items()}
        self._limits = {
            name: min(n, _positions(self._model, name) or n) for name, n in room.items()
        }
        self._limits["batch"] = max(most["batch"], _ROWS)
        self._limits |= {n: span[2] for own in given for n, span in own.items() if n in most}

    def identity(self) -> object:
        return None

    def load(self, folder: Path, decision: Mapping[str, Any]) -> GenerationVariant:
        from bridge import hf

        options = self._settings.options
        device = self._model.device.index or 0 if options.device is None else options.device
        load = hf.load_seq2seq if self._model.config.is_encoder_decoder else hf.load_causal_lm
        lm = load(folder, options.backend, device=device)
        return GenerationVariant(lm, self._model)

    def build(self, folder: Path | None) -> tuple[GenerationVariant, dict[str, Any]]:
        from bridge import hf

        is_pair = self._model.config.is_encoder_decoder
        export: Any = hf.export_seq2seq if is_pair else hf.export_causal_lm
        lm = export(
            self._model,
            **{_ARGUMENTS[name]: most for name, most in self._limits.items()},
            precision=self._settings.precision,
            output_dir=folder,
            options=self._settings.options,
        )
        return GenerationVariant(lm, self._model), {}

    def copied(self, call: Call) -> tuple[Any, dict[str, Any]]:
        return call.args, _without_streamer(call.kwargs)

    def serves(self, variant: GenerationVariant, call: Call) -> bool:
        sizes = Request(self._model, call.args, call.kwargs).sizes()
        return all(size <= variant.limits[name] for name, size in sizes.items() if name != "batch")

    def check(self, variant: GenerationVariant, calls: Sequence[Call]) -> None:
        """The export has compared the logits. This shows that the engines take the run's calls."""
        for call in [call for call in calls if self.serves(variant, call)][:1]:
            variant(*self.copied(call))


def _reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


def _positions(model: Any, size: str) -> int | None:
    from bridge.hf.limits import positions

    if size == "batch":
        return None
    if not model.config.is_encoder_decoder:
        return positions(model.config.get_text_config(decoder=True))
    return positions((model.get_encoder() if size == "source" else model.get_decoder()).config)


def _can_split(request: Request, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A streamer, a criterion or a list of languages is made for the whole batch."""
    wants_more = ("return_dict_in_generate", "return_segments", "max_time")
    return not any(map(request.setting, wants_more)) and all(
        nesting.is_constant(value) or isinstance(value, torch.Tensor) or hasattr(value, "num_beams")
        for value in (*args, *kwargs.values())
    )


def _without_streamer(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "streamer"}


def _without_cache(result: Any) -> Any:
    """The engine's cache means nothing to the original, which the next call may go to."""
    if not hasattr(result, "to_tuple"):
        return result
    return type(result)(
        **{name: value for name, value in result.items() if name not in _NEEDS_LAYERS}
    )
